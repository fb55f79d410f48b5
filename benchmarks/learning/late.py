"""Seconds to an accuracy on MNIST when a tenth of the devices are ten times slower."""

from pathlib import Path

import numpy as np

from benchmarks.learning import table, trainers
from benchmarks.learning.mnist import Mnist

FAST, SLOW = 18, 2  # devices
SECONDS = {"fast": 0.2, "slow": 2.0}  # that one takes to train
IMAGES = 600  # on each
# The settings to compare, each with about as many rounds as fit in the same time.
POLICIES = {
    "Wait for all": (40, {}),
    "`max_staleness = 20`": (200, {"max_staleness": 20}),
    "and `fair_share = false`": (200, {"max_staleness": 20, "fair_share": False}),
}
# What the slow devices hold, whether their images are turned, and the metric to reach.
CASES = ("Upright digits", False, "accuracy", 0.92), ("Turned digits", True, "turned", 0.4)


def deal(mnist: Mnist, folder: Path, turned: bool) -> Path:
    folder.mkdir()
    rows = np.random.default_rng(0).permutation(len(mnist.y))[: IMAGES * (FAST + SLOW)]
    for number, own in enumerate(np.split(rows, FAST + SLOW)):
        kind = "slow" if number < SLOW else "fast"
        x = trainers.turn(mnist.x[own]) if turned and kind == "slow" else mnist.x[own]
        np.savez(folder / f"{kind}-{number}.npz", x=x, y=mnist.y[own])
    return folder


def race(
    mnist: Mnist, data: Path, metric: str, goal: float, rounds: int, settings: dict[str, int]
) -> list[object]:
    job = {
        "rounds": rounds,
        "train": {"batch_size": 20, "extra": SECONDS},
        "round": {"devices": FAST + SLOW} | settings,
        "stop": {"metric": f"test_{metric}", "target": goal},
    }
    trainer = f"{trainers.__file__}:paced"
    result = mnist.run(job, layers=trainers.LAYERS, data=data, devices=None, trainer=trainer)
    first, last = result.history[0], result.history[-1]
    seconds = last["time"] - first["time"] + first["seconds"]
    reached = result.metrics[f"test_{metric}"] >= goal
    scores = (f"{result.metrics[name]:.1%}" for name in ("test_accuracy", "test_turned"))
    return [f"{seconds:.1f}" if reached else f"not in {seconds:.0f}", len(result.history), *scores]


def main(scratch: Path) -> None:
    mnist = Mnist(scratch)
    table.header("Slow devices hold", "Goal", "Setting", "Seconds", "Rounds", "Upright", "Turned")
    for held, turned, metric, goal in CASES:
        data = deal(mnist, scratch / metric, turned)
        for name, policy in POLICIES.items():
            table.row(held, f"{goal:.0%}", name, *race(mnist, data, metric, goal, *policy))
