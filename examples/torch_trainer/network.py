"""The network. Run this file to write the weights that round 1 starts from."""

import numpy as np
import torch
from torch import nn


class Network(nn.Module):
    """Takes raw flow, pressure, current and temperature."""

    def __init__(self):
        super().__init__()
        self.mean = torch.tensor([40, 4.3, 8.4, 57])
        self.scale = torch.tensor([12, 0.8, 1.3, 6])
        self.layers = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 3))

    def forward(self, x):
        return self.layers((x - self.mean) / self.scale)


def network_with(weights):
    network = Network()
    network.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    return network


if __name__ == "__main__":
    torch.manual_seed(0)
    np.savez("weights.npz", **{name: t.numpy() for name, t in Network().state_dict().items()})
