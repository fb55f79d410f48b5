"""Classifies the readings in new.csv, as an application on a device would."""

import tomllib
from pathlib import Path

import numpy as np
import torch
from network import network_with

names = tomllib.loads(Path("job.toml").read_text())["data"]
network = network_with(np.load("out/weights.npz")).eval()

table = np.genfromtxt("new.csv", delimiter=",", names=True, dtype=None)
x = np.stack([table[name] for name in names["features"]], axis=1).astype(np.float32)
predicted = np.array(names["classes"])[network(torch.from_numpy(x)).argmax(dim=1).numpy()]

for state in names["classes"]:
    print(f"{state}: {np.mean(predicted[table['state'] == state] == state):.1%} right")
