"""Each server optimiser at its defaults, on MNIST's shards and on the demo."""

from pathlib import Path

from benchmarks.learning import table
from benchmarks.learning.demo import run_demo
from benchmarks.learning.mnist import Mnist, accuracies, final_accuracy

GOAL = 0.95


def main(scratch: Path) -> None:
    mnist = Mnist(scratch)
    table.header("`optimizer`", f"Shards: rounds to {GOAL:.0%}", "Shards: accuracy", "Demo")
    for name in "avg", "momentum", "adam", "yogi":
        changes = {"aggregate": {"optimizer": name}}
        shards = mnist.run({"rounds": 120} | changes, split="shards")
        reached = (at for at, accuracy in enumerate(accuracies(shards), 1) if accuracy >= GOAL)
        demo = run_demo(scratch / "demo", changes).metrics["accuracy"]
        table.row(name, next(reached, "more"), f"{final_accuracy(shards):.1%}", f"{demo:.1%}")
