"""Accuracy on MNIST when every tenth device has a slip in its trainer, under the default limits."""

from pathlib import Path

from benchmarks.learning import table, trainers
from benchmarks.learning.mnist import Mnist, final_accuracy

SPLITS = "iid", "shards"
SLIPS = {"None": 1, "NaN": 0, "10 times": 10, "1,000 times": 1e3, "A million times": 1e6}


def accuracy(mnist: Mnist, split: str, scale: float) -> str:
    job = {
        "rounds": 100,
        "train": {"batch_size": 20, "extra": {"scale": scale}},
        "round": {"devices": 20},
    }
    trainer = f"{trainers.__file__}:tenth_faulty"
    result = mnist.run(job, layers=trainers.LAYERS, split=split, trainer=trainer)
    return f"{final_accuracy(result):.1%}"


def main(scratch: Path) -> None:
    mnist = Mnist(scratch)
    table.header("Update", *SPLITS)
    for name, scale in SLIPS.items():
        table.row(name, *(accuracy(mnist, split, scale) for split in SPLITS))
