"""`make bench-simulation`: `fedbus run` beside Flower's simulation engine, on MNIST.

Both train the same MLP from the same weights, on the same partition, and score each round's model
on the test images. Each is timed as a command, from its start to its end. The sides take turns,
and a side's figure is its middle run. Flower is handed the partition, which `fedbus run` makes.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.bench_fleet import ROOT, table
from benchmarks.flower_fleet import OFFLINE, PYTHON
from benchmarks.learning.mnist import MLP, Mnist
from fedbus.job.file import read_job
from fedbus.job.submission import prepare
from fedbus.runner.partition.devices import deal
from fedbus_broker.local.child_process import child
from tests.end_to_end import harness
from tests.networks import mlp

TRAINING = {"epochs": 1, "batch_size": 10, "learning_rate": 0.1}
JOB = """
rounds = {rounds}
model.file = "model.onnx"
data.holdout = 0
round = {{ devices = {per_round}, over_select = 1.0, seconds = 600 }}
train = {{ epochs = {epochs}, batch_size = {batch_size}, learning_rate = {learning_rate} }}
"""
RAY_OFFLINE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps its address 127.0.0.1
}
# Ray has code that asks a cloud's metadata service, so it gets a network with only loopback.
ONLY_LOOPBACK = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]
harness.SECONDS = 600


def write_inputs(folder, devices, per_round, rounds):
    mnist, settings = Mnist(folder), TRAINING | {"per_round": per_round, "rounds": rounds}
    (folder / "model.onnx").write_bytes(mlp(MLP))
    (folder / "job.toml").write_text(JOB.format(**settings))
    job = read_job(folder / "job.toml")
    submission = prepare(job, folder)
    np.savez(folder / "initial.npz", **submission.brief.manifest.unpack(submission.weights))
    parts = deal(mnist.train, job.data, "iid", devices, job.seed, folder / "parts").paths
    settings["parts"] = [str(path) for path in parts.values()]
    (folder / "settings.json").write_text(json.dumps(settings))


def fedbus_run(folder, devices):
    data = "--data", "train.npz", "--test", "test.npz", "--devices", devices
    harness.fedbus(folder, "run", "job.toml", *data)
    return folder / "fedbus-out" / "history.jsonl"


def flower_run(folder, devices):
    command = [*ONLY_LOOPBACK, PYTHON, str(ROOT / "benchmarks/flower/mnist.py"), str(folder)]
    env, log = os.environ | OFFLINE | RAY_OFFLINE | {"RAY_TMPDIR": str(folder)}, folder / "log"
    with (
        log.open("wb") as out,
        child(command, env=env, stdout=out, stderr=subprocess.STDOUT) as run,
    ):
        assert run.wait(harness.SECONDS) == 0, log.read_text()
    return folder / "rounds.jsonl"


def measure(side, folder, options):
    """The seconds of one run, and its final accuracy."""
    began = time.monotonic()
    history = side(folder, options.devices)
    seconds, lines = time.monotonic() - began, harness.json_lines(history.read_text())
    history.unlink()
    updates = [line["updates"] for line in lines]
    assert updates == [options.per_round] * options.rounds, f"updates were lost: {updates}"
    return seconds, lines[-1]["metrics"]["test_accuracy"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"devices": 1000, "per-round": 100, "rounds": 10, "runs": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"by default {default}")
    parser.add_argument("--alone", action="store_true", help="leave Flower out")
    options = parser.parse_args()
    sides = {"`fedbus run`": fedbus_run} | ({} if options.alone else {"Flower": flower_run})
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(folder := Path(scratch), options.devices, options.per_round, options.rounds)
        runs = [[measure(s, folder, options) for s in sides.values()] for _ in range(options.runs)]
    middles = [sorted(own)[options.runs // 2] for own in zip(*runs, strict=True)]
    title = f"{options.rounds} rounds of {options.per_round} among {options.devices:,} devices"
    table(
        [
            {title: name, "Seconds": f"{seconds:.1f}", "Test accuracy": f"{accuracy:.1%}"}
            for name, (seconds, accuracy) in zip(sides, middles, strict=True)
        ]
    )
    if not options.alone:
        print(f"Faster: {middles[1][0] / middles[0][0]:.1f}x")


if __name__ == "__main__":
    main()
