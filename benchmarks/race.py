"""Time to 85% on the demo's job, start-up included: `fedbus run` beside Flower with PyTorch."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.bench_fleet import table
from benchmarks.flower_fleet import PYTHON, FlowerFleet
from fedbus.demo.watches import write_demo
from fedbus.job.file import read_job
from fedbus.job.submission import prepare
from tests.end_to_end.harness import Fleet, json_lines, wait_for

GOAL = 0.85
REPEATS = 5


def write_job(folder):
    if subprocess.run([PYTHON, "-c", "import torch"], capture_output=True).returncode:
        sys.exit(f"Flower's side needs PyTorch: {PYTHON} -m pip install torch")
    job, data = write_demo(folder, 500)
    submission = prepare(read_job(job), folder)
    np.savez(folder / "initial.npz", **submission.brief.manifest.unpack(submission.weights))
    return job, data


def reach_goal(lines, seconds=600):
    """The Unix time and the number of the first line at the goal."""

    def first():
        reached = [line["metrics"].get("accuracy", 0) >= GOAL for line in lines()]
        return True in reached and reached.index(True) + 1

    number = wait_for(first, seconds)
    return lines()[number - 1]["time"], number


def whole_lines(process):
    return json_lines(process.output.rpartition("\n")[0])


def fedbus_run(folder, job, data):
    with tempfile.TemporaryDirectory() as scratch, Fleet(scratch, None) as fleet:
        fleet.variables.clear()
        began = time.time()
        run = fleet.start("run", "run", job, "--data", data, "--json")
        ended, rounds = reach_goal(lambda: whole_lines(run))
        run.stop()
    return ended - began, rounds


def flower_run(folder, job, data):
    with FlowerFleet("watches.py") as fleet:
        began = time.time()
        fleet.start("server", "server", fleet.port, folder, fleet.log)
        fleet.start("clients", "clients", fleet.port, folder)
        ended, rounds = reach_goal(fleet.lines)
    return ended - began, rounds


def main():
    with tempfile.TemporaryDirectory() as folder:
        arguments = Path(folder), *write_job(Path(folder))
        runs = [(fedbus_run(*arguments), flower_run(*arguments)) for _ in range(REPEATS)]
    rows = []
    for name, own in zip(("Fedbus", "Flower with PyTorch"), zip(*runs, strict=True), strict=True):
        seconds, rounds = map(statistics.median, zip(*own, strict=True))
        rows.append({"To 85%": name, "Seconds": f"{seconds:.2f}", "Rounds": rounds})
    table(rows)


if __name__ == "__main__":
    main()
