"""The demo's job in Flower with PyTorch: the same network, start, data and settings.

python watches.py server PORT FOLDER LOG
python watches.py clients PORT FOLDER
"""

import json
import sys
import threading
import time
from pathlib import Path

import numpy as np


def server(port, folder, log):
    from flwr.common import ndarrays_to_parameters
    from flwr.server import ServerConfig, start_server
    from flwr.server.strategy import FedAvg

    def note(results):
        scored = sum(metrics["scored"] for _, metrics in results)
        accuracy = sum(metrics["right"] for _, metrics in results) / scored
        with open(log, "a") as file:
            print(json.dumps({"time": time.time(), "metrics": {"accuracy": accuracy}}), file=file)
        return {}

    with np.load(Path(folder, "initial.npz")) as file:
        names = [f"{n}.{part}" for n in ("conv1", "conv2", "dense") for part in ("weight", "bias")]
        initial = ndarrays_to_parameters([file[name] for name in names])
    strategy = FedAvg(
        fraction_evaluate=0.0,
        min_fit_clients=10,
        min_available_clients=10,
        initial_parameters=initial,
        fit_metrics_aggregation_fn=note,
    )
    start_server(server_address=f"127.0.0.1:{port}", strategy=strategy, config=ServerConfig(500))


def clients(port, folder):
    import torch
    from flwr.client import NumPyClient, start_client
    from torch import nn

    torch.set_num_threads(1)

    class Watch(NumPyClient):
        def __init__(self, path):
            self.data = {name: torch.from_numpy(array) for name, array in np.load(path).items()}
            self.net = nn.Sequential(
                *(nn.Conv1d(6, 32, 5, padding=2), nn.ReLU(), nn.MaxPool1d(2)),
                *(nn.Conv1d(32, 64, 5, padding=2), nn.ReLU(), nn.AdaptiveAvgPool1d(1)),
                *(nn.Flatten(), nn.Linear(64, 7)),
            )

        def fit(self, parameters, config):
            """As Fedbus does, it scores the global model and trains in one exchange."""
            net, data = self.net, self.data
            with torch.no_grad():
                for own, new in zip(net.parameters(), parameters, strict=True):
                    own.copy_(torch.from_numpy(new))
                right = int((net(data["x_holdout"]).argmax(1) == data["y_holdout"]).sum())
            optimiser = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
            for batch in torch.randperm(len(data["x"])).split(16):
                optimiser.zero_grad()
                nn.functional.cross_entropy(
                    net(data["x"][batch]), data["y"][batch].long()
                ).backward()
                optimiser.step()
            metrics = {"right": right, "scored": len(data["y_holdout"])}
            return [own.detach().numpy() for own in net.parameters()], len(data["x"]), metrics

    def run(path):
        watch = Watch(path).to_client()
        while True:  # as a service manager would, should a cut end the client
            try:
                start_client(server_address=f"127.0.0.1:{port}", client=watch, insecure=True)
            except Exception:
                time.sleep(0.1)

    for path in sorted(Path(folder, "watches").glob("*.npz")):
        threading.Thread(target=run, args=[path]).start()


if __name__ == "__main__":
    {"server": server, "clients": clients}[sys.argv[1]](*sys.argv[2:])
