"""The memory of an enrolled agent, on Linux: `python -m benchmarks.agent_memory`.

Each job gets a new fleet from `fedbus fleet init`, with three real agents that enrol as they
start. The figures are the kernel's, for the largest of the three, library files included.
"""

import compileall
import re
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.bench_fleet import ROOT, table
from tests.deploy.trial import secure_fleet
from tests.end_to_end.harness import wait_for
from tests.networks import mlp
from tests.simulation.statistics import csv_text
from tests.trees.jobs import pumps

DEVICES = "d0", "d1", "d2"
SETTLE_SECONDS = 3


def network_job(fleet):
    """A 784-200-200-10 MLP, with 600 examples on each device, for 30 rounds."""
    random = np.random.default_rng(0)
    for id in DEVICES:
        x, y = random.random((600, 784), np.float32), random.integers(10, size=600)
        np.savez(fleet.folder / "data" / f"{id}.npz", x=x, y=y)
    (fleet.folder / "model.onnx").write_bytes(mlp([784, 200, 200, 10]))
    job = 'rounds = 30\nmodel.file = "model.onnx"\nrelease.when = "always"\n'
    (fleet.folder / "job.toml").write_text(job)
    return "job.toml"


def trees_job(fleet):
    """As `fedbus init` writes it, with 2,000 rows on each device: 200 rounds under masks."""
    for seed, id in enumerate(DEVICES):
        (fleet.folder / "data" / f"{id}.csv").write_text(csv_text(pumps(2000, seed)))
    columns = "--target", "state", "--features", "pressure,flow,mode,steps"
    fleet.command("init", "job", "--template", "trees", "--data", "data", *columns)
    fleet.start("server-2", "server", "--kit", "fleet/kits/server-2")
    fleet.start("coordinator", "coordinator", "--kit", "fleet/kits/coordinator-1")
    return "job/job.toml"


def memory(case, agents):
    time.sleep(SETTLE_SECONDS)
    statuses = [Path(f"/proc/{agent.process.pid}/status").read_text() for agent in agents]
    columns = {"Resident, MiB": "VmRSS", "Of that, library files": "RssFile", "Peak": "VmHWM"}
    return {"Agent": case} | {
        name: f"{max(int(re.search(rf'{key}:(.*)kB', text)[1]) for text in statuses) / 1024:.1f}"
        for name, key in columns.items()
    }


def measure(name, write_job):
    with tempfile.TemporaryDirectory() as scratch, secure_fleet(Path(scratch)) as fleet:
        (fleet.folder / "data").mkdir()
        job, kit = write_job(fleet), ("--kit", "fleet/kits/enrolment")
        files = sorted((fleet.folder / "data").iterdir())
        agents = [fleet.agent(file.stem, "--data", file, *kit) for file in files]
        wait_for(lambda: all('"connected"' in a.log.partition('"enrolled"')[2] for a in agents))
        yield memory(f"Idle, before {name}", agents)

        submit = fleet.start("submit", "submit", job, "--wait", "--kit", "fleet/kits/operator")
        assert submit.process.wait(900) == 0, fleet.logs()
        wait_for(lambda: all("model released" in agent.log for agent in agents))
        yield memory(f"After {name}", agents)

        for agent in agents:
            agent.stop()
            connections = agent.log.count('"connected"')
            agent.start()
            wait_for(lambda a=agent, n=connections: a.log.count('"connected"') > n)
        yield memory(f"Idle, restarted after {name}", agents)


def main():
    for package in ("fedbus", "broker", "coordinator", "core", "edge_client", "fl_server"):
        compileall.compile_dir(ROOT / package, quiet=1)  # as pip and the device's installer do
    table([*measure("the MLP", network_job), *measure("trees", trees_job)])


if __name__ == "__main__":
    main()
