"""Accuracy on MNIST when a fifth of the devices flip and scale their updates."""

from pathlib import Path

from benchmarks.learning import table, trainers
from benchmarks.learning.mnist import Mnist, final_accuracy
from fedbus import FedbusError

SPLITS, METHODS = ("iid", "shards"), ("mean", "median")
# What a hostile device multiplies its update and its examples by. The default limits scale an
# update down past 4 times the typical norm, a bound that grows with the examples claimed.
ATTACKS = {
    "None": (1, 1),
    "Flipped": (-1, 1),
    "Flipped, 4x": (-4, 1),
    "Flipped, 4x, claiming 900x the examples": (-4, 900),
    "Flipped, 600x, claiming 900x the examples": (-600, 900),
}


def accuracy(mnist: Mnist, split: str, method: str, scale: float, inflate: int) -> str:
    job = {
        "rounds": 100,
        "train": {"batch_size": 20, "extra": {"scale": scale, "inflate": inflate}},
        "round": {"devices": 20},
        "aggregate": {"method": method},
    }
    trainer = f"{trainers.__file__}:fifth_hostile"
    try:
        result = mnist.run(job, layers=trainers.LAYERS, split=split, trainer=trainer, servers=2)
    except FedbusError as error:
        if "rounds in a row were skipped" not in str(error):
            raise
        return "diverges"
    return f"{final_accuracy(result):.1%}"


def main(scratch: Path) -> None:
    mnist, columns = Mnist(scratch), [(split, method) for split in SPLITS for method in METHODS]
    table.header("Attack", *(f"{split}, {method}" for split, method in columns))
    for name, attack in ATTACKS.items():
        table.row(name, *(accuracy(mnist, *column, *attack) for column in columns))
