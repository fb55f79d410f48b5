"""Bytes and accuracy under each kind of compression, at the same number of rounds."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.learning import table
from benchmarks.learning.demo import run_demo
from benchmarks.learning.mnist import Mnist
from fedbus.runner.results import RunResult

PRESET = {"upload": "topk", "topk_share": 0.08, "download": "int8"}
CODECS = {name: {"upload": name, "download": name} for name in ("none", "float16", "int8")}


def compare(name: str, run: Callable[[dict[str, Any]], RunResult], metric: str, seeds: int) -> None:
    exact: list[float] = []
    for codec, settings in (CODECS | {"The preset": PRESET}).items():
        results = [run({"seed": seed, "compression": settings}) for seed in range(seeds)]
        lines = [line for result in results for line in result.history]
        sizes = [sum(line[way] for line in lines) / seeds for way in ("bytes_up", "bytes_down")]
        exact = exact or sizes
        cells = (f"{n / 1e6:.1f} MB, {e / n:.1f}x" for n, e in zip(sizes, exact, strict=True))
        table.row(name, codec, *cells, f"{mean(r.metrics[metric] for r in results):.1%}")


def main(scratch: Path) -> None:
    mnist = Mnist(scratch)
    table.header("Job", "Compression", "Up", "Down", "Accuracy")
    # The demo scores on few examples, so one run's accuracy is uncertain by about a point.
    compare("Demo", partial(run_demo, scratch / "demo"), "accuracy", seeds=5)
    compare("MNIST", lambda changes: mnist.run({"rounds": 60} | changes), "test_accuracy", seeds=1)
