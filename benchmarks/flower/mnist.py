"""An MLP on MNIST in Flower's simulation engine, with PyTorch. It runs in Flower's own environment.

python mnist.py FOLDER

FOLDER has settings.json, initial.npz, test.npz and parts/ with each device's examples. A line for
each round goes to rounds.jsonl there. `flwr run` starts the same engine, and a SuperLink besides.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from torch.nn import functional

FOLDER = Path(sys.argv[1])
SETTINGS = json.loads((FOLDER / "settings.json").read_text())
LAYERS = "dense1", "dense2", "dense3"
BACKEND = {
    "client_resources": {"num_cpus": 1, "num_gpus": 0},  # by default a client takes two cores
    "init_args": {"include_dashboard": False, "_node_ip_address": "127.0.0.1"},
}
client, server = ClientApp(), ServerApp()


def read(file):
    with np.load(FOLDER / file) as arrays:
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


def logits(weights, x):
    for layer in LAYERS:
        x = x if layer == LAYERS[0] else x.relu()
        x = functional.linear(x, weights[f"{layer}.weight"], weights[f"{layer}.bias"])
    return x


@client.train()
def train(message, context):
    data = read(SETTINGS["parts"][context.node_config["partition-id"]])
    weights = message.content["arrays"].to_torch_state_dict()
    trained = [tensor.requires_grad_() for tensor in weights.values()]
    optimiser = torch.optim.SGD(trained, lr=SETTINGS["learning_rate"])
    for _ in range(SETTINGS["epochs"]):
        for batch in torch.randperm(len(data["x"])).split(SETTINGS["batch_size"]):
            optimiser.zero_grad()
            functional.cross_entropy(logits(weights, data["x"][batch]), data["y"][batch]).backward()
            optimiser.step()
    metrics = MetricRecord({"num-examples": len(data["x"])})
    return Message(
        RecordDict({"arrays": ArrayRecord(weights), "metrics": metrics}), reply_to=message
    )


@server.main()
def coordinate(grid, context):
    test = read("test.npz")

    def count(replies, weighted_by):
        updates.append(len(replies))
        return MetricRecord()

    def evaluate(round, arrays):
        if round:  # Flower also offers the initial model, which Fedbus does not score
            right = logits(arrays.to_torch_state_dict(), test["x"]).argmax(1) == test["y"]
            metrics = {"test_accuracy": right.double().mean().item()}
            with (FOLDER / "rounds.jsonl").open("a") as file:
                print(json.dumps({"updates": updates.pop(), "metrics": metrics}), file=file)

    devices, updates = len(SETTINGS["parts"]), []
    strategy = FedAvg(
        fraction_train=SETTINGS["per_round"] / devices,
        min_train_nodes=SETTINGS["per_round"],
        min_available_nodes=devices,
        fraction_evaluate=0.0,
        train_metrics_aggr_fn=count,
    )
    strategy.start(grid, ArrayRecord(read("initial.npz")), SETTINGS["rounds"], evaluate_fn=evaluate)


if __name__ == "__main__":
    run_simulation(server, client, len(SETTINGS["parts"]), backend_config=BACKEND)
