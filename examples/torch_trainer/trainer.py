"""What each device runs on its own data."""

import torch
from network import network_with
from torch.nn.functional import cross_entropy

import fedbus

torch.set_num_threads(1)  # more only slow down a network this small


def train(weights, task):
    x, y = map(torch.from_numpy, fedbus.load_data(task.data, task.data_settings))
    network, config = network_with(weights), task.config
    optimizer = torch.optim.SGD(network.parameters(), lr=config["learning_rate"])
    random = torch.Generator().manual_seed(task.seed)
    for _ in range(config["epochs"]):
        for batch in torch.randperm(len(x), generator=random).split(config["batch_size"]):
            optimizer.zero_grad()
            output = network(x[batch])
            cross_entropy(output, y[batch], label_smoothing=config["smoothing"]).backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), config["max_norm"])
            optimizer.step()
    trained = {name: tensor.numpy() for name, tensor in network.state_dict().items()}
    return fedbus.Result(weights=trained, examples=len(x))


@torch.no_grad()
def evaluate(weights, task):
    x, y = map(torch.from_numpy, fedbus.load_data(task.data, task.data_settings, held_out=True))
    return fedbus.score(y, logits=network_with(weights).eval()(x))
