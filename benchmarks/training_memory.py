"""The peak memory of a whole agent, on Linux: `python -m benchmarks.training_memory`.

A real `fedbus agent` trains a 784-200-200-10 MLP on 600 examples for 30 rounds, and installs the
released model.
"""

import re
import tempfile
from pathlib import Path

import numpy as np

from fedbus_broker.local.start import local_broker
from fedbus_model.networks import mlp
from tests.deploy.trial import secure_fleet
from tests.end_to_end.harness import Fleet, wait_for

JOB = 'rounds = 30\nmodel.file = "model.onnx"\nround.min_devices = 1\n'


def measure(case, fleet, agent_options=(), operator_options=()):
    random = np.random.default_rng(0)
    x, y = random.random((600, 784), np.float32), random.integers(10, size=600)
    np.savez(fleet.folder / "data.npz", x=x, y=y)
    (fleet.folder / "model.onnx").write_bytes(mlp([784, 200, 200, 10]))
    (fleet.folder / "job.toml").write_text(JOB)

    fleet.variables["PYTHONPROFILEIMPORTTIME"] = "1"
    agent = fleet.agent("device", "--data", "data.npz", *agent_options)
    del fleet.variables["PYTHONPROFILEIMPORTTIME"]
    releases = agent.log.count("model released")
    wait_for(lambda: '"connected"' in agent.log)
    fleet.command("submit", "job.toml", "--wait", *operator_options)
    wait_for(lambda: agent.log.count("model released") > releases)
    status = Path(f"/proc/{agent.process.pid}/status").read_text()
    agent.stop()

    peak, files = (int(re.search(rf"{key}:\s*(\d+)", status)[1]) for key in ("VmHWM", "RssFile"))
    imported = set(re.findall(r"^import time:.*\| +(onnx|torch)$", agent.log, re.MULTILINE))
    print(f"| {case} | {peak / 1024:.1f} | {files / 1024:.0f} | {', '.join(imported) or 'no'} |")


def main():
    print("| Agent | Peak, MiB | Of that, library files | Imports onnx or torch |")
    print("|---|--:|--:|---|")
    with (
        tempfile.TemporaryDirectory() as scratch,
        local_broker() as broker,
        Fleet(scratch, broker.url) as fleet,
    ):
        fleet.server("server", "--coordinator")
        measure("Plain MQTT", fleet)
    with tempfile.TemporaryDirectory() as scratch, secure_fleet(Path(scratch)) as fleet:
        kits = ("--kit", "fleet/kits/enrolment"), ("--kit", "fleet/kits/operator")
        measure("TLS, in the process that enrols", fleet, *kits)
        measure("TLS, after a restart", fleet, *kits)


if __name__ == "__main__":
    main()
