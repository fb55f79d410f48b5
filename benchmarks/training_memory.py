"""The peak memory of a whole agent, on Linux: `python -m benchmarks.training_memory`.

A real `fedbus agent` trains a 784-200-200-10 MLP on 600 examples, and installs the released model.
"""

import re
import tempfile
from pathlib import Path

import numpy as np

from fedbus_broker.local import local_broker
from fedbus_model.networks import mlp
from tests.end_to_end.harness import Fleet, wait_for

ROUNDS = 30
JOB = f'rounds = {ROUNDS}\nmodel.file = "model.onnx"\nround.min_devices = 1\n'


def main():
    with (
        tempfile.TemporaryDirectory() as scratch,
        local_broker() as broker,
        Fleet(scratch, broker.url, PYTHONPROFILEIMPORTTIME="1") as fleet,
    ):
        random = np.random.default_rng(0)
        x, y = random.random((600, 784), np.float32), random.integers(10, size=600)
        np.savez(fleet.folder / "data.npz", x=x, y=y)
        (fleet.folder / "model.onnx").write_bytes(mlp([784, 200, 200, 10]))
        (fleet.folder / "job.toml").write_text(JOB)
        fleet.server("server", "--coordinator")
        agent = fleet.agent("device", "--data", "data.npz")
        fleet.command("submit", "job.toml", "--wait")
        wait_for((agent.state / "model.onnx").exists)
        status = Path(f"/proc/{agent.process.pid}/status").read_text()
        imported = set(re.findall(r"^import time:.*\| +(onnx|torch)$", agent.log, re.MULTILINE))
        rounds = sum(line["updates"] for line in fleet.history())
    peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024
    print(f"After training in {rounds} rounds, the agent's peak resident memory is {peak:.0f} MiB.")
    print(f"Of onnx and torch it imports: {', '.join(sorted(imported)) or 'neither'}.")


if __name__ == "__main__":
    main()
