"""Rounds to 97% on MNIST, in the setting of the FedAvg paper (McMahan et al. 2017)."""

from pathlib import Path
from statistics import mean

from benchmarks.learning import table
from benchmarks.learning.mnist import Mnist

GOAL = 0.97
MOST_ROUNDS = 664  # the paper's figure for shards
# Split, the devices' learning rate, the servers' optimiser, seeds.
RUNS = (
    ("iid", 0.1, "avg", 1),
    ("shards", 0.2, "momentum", 3),
    ("shards", 0.1, "avg", 1),
    ("shards", 0.2, "avg", 3),
)


def rounds_to_goal(mnist: Mnist, split: str, rate: float, optimiser: str, seed: int) -> float:
    job = {
        "rounds": MOST_ROUNDS,
        "seed": seed,
        "train": {"learning_rate": rate},
        "aggregate": {"optimizer": optimiser},
        "stop": {"metric": "test_accuracy", "target": GOAL},
    }
    result = mnist.run(job, split=split)
    return len(result.history) if result.metrics["test_accuracy"] >= GOAL else float("inf")


def main(scratch: Path) -> None:
    mnist = Mnist(scratch)
    table.header("Split", "`learning_rate`", "`optimizer`", "Rounds, by seed", "Mean")
    for split, rate, optimiser, seeds in RUNS:
        rounds = [rounds_to_goal(mnist, split, rate, optimiser, seed) for seed in range(seeds)]
        table.row(split, rate, optimiser, ", ".join(map(str, rounds)), f"{mean(rounds):.0f}")
