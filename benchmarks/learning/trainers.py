"""Slow and hostile devices. Each trains a network with one hidden layer, in numpy."""

import time
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbus import Result, Task
from fedbus_core.tensors.weights import Weights

LAYERS = 784, 32, 10
NAMES = "dense1.weight", "dense1.bias", "dense2.weight", "dense2.bias"


@cache
def _load(path: Path) -> tuple[NDArray[Any], NDArray[Any]]:
    with np.load(path) as file:
        return file["x"], file["y"]


def turn(images: NDArray[Any]) -> NDArray[Any]:
    """By a right angle, as from a camera that is mounted on its side."""
    return np.rot90(images.reshape(-1, 28, 28), axes=(1, 2)).reshape(images.shape)


def forward(weights: Weights, x: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    w1, b1, w2, b2 = (weights[name] for name in NAMES)
    hidden = np.maximum(x @ w1.T + b1, 0)
    return hidden, hidden @ w2.T + b2


def _train(start: Weights, task: Task) -> Result:
    x, y = _load(task.data)
    weights = {name: start[name].copy() for name in NAMES}
    w1, b1, w2, b2 = weights.values()
    order = np.random.default_rng(task.seed).permutation(len(x))
    for batch in np.array_split(order, len(x) // task.config["batch_size"]):
        images = x[batch]
        hidden, logits = forward(weights, images)
        outer = np.exp(logits - logits.max(axis=1, keepdims=True))
        outer /= outer.sum(axis=1, keepdims=True)
        outer[np.arange(len(batch)), y[batch]] -= 1
        outer *= task.config["learning_rate"] / len(batch)
        inner = (outer @ w2) * (hidden > 0)
        w2 -= outer.T @ hidden
        b2 -= outer.sum(axis=0)
        w1 -= inner.T @ images
        b1 -= inner.sum(axis=0)
    return Result(weights, len(x))


def paced(weights: Weights, task: Task) -> Result:
    """Takes the seconds that the job gives for its kind of device, however busy the machine is."""
    end = time.monotonic() + task.config[task.device.partition("-")[0]]
    result = _train(weights, task)
    time.sleep(max(0, end - time.monotonic()))
    return result


@np.errstate(all="ignore")  # a ruined model overflows
def fifth_hostile(weights: Weights, task: Task) -> Result:
    """Every fifth device multiplies its update by `scale`, and its examples by `inflate`."""
    result = _train(weights, task)
    if int(task.device.rpartition("-")[2]) % 5:
        return result
    scale = task.config["scale"]
    forged = {n: weights[n] + scale * (result.weights[n] - weights[n]) for n in NAMES}
    return Result(forged, result.examples * task.config["inflate"])


def tenth_faulty(weights: Weights, task: Task) -> Result:
    """Every tenth device multiplies its update by `scale`, where 0 stands for NaN."""
    result = _train(weights, task)
    if int(task.device.rpartition("-")[2]) % 10:
        return result
    scale = task.config["scale"] or np.nan
    return Result(
        {n: weights[n] + scale * (result.weights[n] - weights[n]) for n in NAMES}, result.examples
    )


@np.errstate(all="ignore")  # a ruined model overflows
def evaluate(weights: Weights, task: Task) -> dict[str, float]:
    if task.device != "test":
        return {}
    x, y = _load(task.data)
    images = {"accuracy": x} | ({"turned": turn(x)} if "slow" in task.config else {})
    return {name: np.mean(forward(weights, i)[1].argmax(1) == y) for name, i in images.items()}
