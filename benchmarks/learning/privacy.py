"""Accuracy on MNIST under a privacy budget, over 2,000 devices with 30 images each."""

from pathlib import Path

from benchmarks.learning import table
from benchmarks.learning.mnist import LINEAR, Mnist

DEVICES = 2000
JOB = {
    "rounds": 15,
    "round": {"devices": DEVICES},
    "train": {"learning_rate": 0.5},
    "aggregate": {"optimizer": "momentum", "learning_rate": 2.0},
}
CLIP = 1.0


def main(scratch: Path) -> None:
    mnist = Mnist(scratch)
    table.header("`epsilon`", "Spent", "Rounds", "Accuracy")
    for epsilon in 2.0, 8.0, None:
        budget = {"privacy": {"epsilon": epsilon, "clip": CLIP}} if epsilon else {}
        result = mnist.run(JOB | budget, layers=LINEAR, devices=DEVICES)
        spent, accuracy = result.history[-1].get("epsilon", ""), result.metrics["test_accuracy"]
        table.row(epsilon or "No `[privacy]`", spent, len(result.history), f"{accuracy:.1%}")
