"""Bytes and accuracy under each kind of compression, at the same number of rounds."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.learning import table
from benchmarks.learning.demo import run_demo
from benchmarks.learning.mnist import Mnist
from fedbus.runner.results import RunResult

# Upload and download. The first is the measure for the others.
CODECS = ("none", "none"), ("float16", "float16"), ("int8", "int8"), ("topk", "int8")


def compare(name: str, run: Callable[[dict[str, Any]], RunResult], metric: str) -> None:
    exact: list[int] = []
    for upload, download in CODECS:
        result = run({"compression": {"upload": upload, "download": download}})
        sizes = [sum(line[way] for line in result.history) for way in ("bytes_up", "bytes_down")]
        exact = exact or sizes
        cells = (f"{n / 1e6:.1f} MB, {e / n:.2f}x" for n, e in zip(sizes, exact, strict=True))
        table.row(name, upload, download, *cells, f"{result.metrics[metric]:.1%}")


def main(scratch: Path) -> None:
    mnist = Mnist(scratch)
    table.header("Job", "`upload`", "`download`", "Up", "Down", "Accuracy")
    compare("Demo", partial(run_demo, scratch / "demo"), "accuracy")
    compare("MNIST", lambda changes: mnist.run({"rounds": 60} | changes), "test_accuracy")
