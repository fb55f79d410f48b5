"""The demo's job, with some of its tables changed."""

import tomllib
from pathlib import Path
from typing import Any

import fedbus
from benchmarks.learning.mnist import REPEATABLE
from fedbus.demo.watches import write_demo
from fedbus.runner.results import RunResult

ROUNDS = 30


def run_demo(folder: Path, changes: dict[str, Any]) -> RunResult:
    file, data = write_demo(folder, ROUNDS)
    job = tomllib.loads(file.read_text(encoding="utf-8"))
    job["model"]["file"] = str(folder / job["model"]["file"])
    job["round"] |= REPEATABLE
    return fedbus.run(job | changes, data=data)
