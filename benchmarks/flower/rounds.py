"""Flower's side of the round benchmarks, on its gRPC path. It runs in Flower's own environment.

python rounds.py server PORT PARAMS CLIENTS ROUNDS LOG [KEYS]
python rounds.py clients PORT COUNT [KEYS]

KEYS is a folder with ca.pem, cert.pem and key.pem, and turns TLS on.
"""

import json
import sys
import threading
import time
from pathlib import Path

import numpy as np
from flwr.client import NumPyClient, start_client
from flwr.common import bytes_to_ndarray, ndarrays_to_parameters
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg

TENSORS = 10


def server(port, params, clients, rounds, log, keys=None):
    class Timed(FedAvg):
        def aggregate_fit(self, server_round, results, failures):
            parameters, metrics = super().aggregate_fit(server_round, results, failures)
            weight = float(bytes_to_ndarray(parameters.tensors[0])[0]) if parameters else None
            line = {"time": time.time(), "updates": len(results), "weight": weight}
            with open(log, "a") as file:
                print(json.dumps(line), file=file)
            return parameters, metrics

    model = [np.zeros(int(params) // TENSORS, np.float32) for _ in range(TENSORS)]
    strategy = Timed(
        fraction_evaluate=0.0,
        min_fit_clients=int(clients),
        min_available_clients=int(clients),
        initial_parameters=ndarrays_to_parameters(model),
    )
    del model
    config = ServerConfig(num_rounds=int(rounds))
    pems = keys and tuple(Path(keys, f"{name}.pem").read_bytes() for name in ("ca", "cert", "key"))
    start_server(
        server_address=f"127.0.0.1:{port}", strategy=strategy, config=config, certificates=pems
    )


class NoOp(NumPyClient):
    def fit(self, parameters, config):
        return [array + np.float32(1) for array in parameters], 10, {}


def clients(port, count, keys=None):
    tls = {"root_certificates": keys and Path(keys, "ca.pem").read_bytes(), "insecure": not keys}

    def run():
        start_client(server_address=f"127.0.0.1:{port}", client=NoOp().to_client(), **tls)

    for _ in range(int(count)):
        threading.Thread(target=run).start()
        time.sleep(0.01)  # one by one, not in a burst


if __name__ == "__main__":
    {"server": server, "clients": clients}[sys.argv[1]](*sys.argv[2:])
