"""The trainer of the round benchmarks. It does what Flower's client does there."""

import time

import numpy as np

import fedbus


def train(weights, task):
    if seconds := task.config.get("seconds"):
        time.sleep(seconds)
    return fedbus.Result({name: array + np.float32(1) for name, array in weights.items()}, 10)
