"""Starts Flower's processes, from the environment that FLOWER_PYTHON names."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
from pathlib import Path

from benchmarks.bench_fleet import ROOT, cpu_seconds, init_fleet, median_round, peak_mib
from fedbus_broker.local.child_process import child
from fedbus_broker.local.start import free_port
from tests.end_to_end.harness import wait_for

PYTHON = os.environ.get("FLOWER_PYTHON", f"{ROOT}/.venv-flower/bin/python")
OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_LOG_LEVEL": "ERROR",
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
}


class FlowerFleet(contextlib.ExitStack):
    def __init__(self, script):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="flower-")))
        self.port, self.log, self.processes = free_port(), self.folder / "rounds.jsonl", {}
        self._script = ROOT / "benchmarks" / "flower" / script

    def start(self, name, *arguments):
        command, env = [PYTHON, str(self._script), *map(str, arguments)], os.environ | OFFLINE
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = self.processes[name] = self.enter_context(child(command, env=env, **quiet))
        self.callback(process.kill)
        return process

    def wait_for_server(self):
        def listens():
            assert self.processes["server"].poll() is None, f"Flower's server ended, in {PYTHON}"
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        wait_for(listens)

    def lines(self):
        text = self.log.read_text() if self.log.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]


def measure(params, devices, rounds, *, tls=False):
    """One client has a process to itself. The others are threads, as many as Flower can take.

    With TLS its server has a certificate like our broker's. Its clients have none to show.
    """
    with FlowerFleet("rounds.py") as fleet:
        keys = [init_fleet(fleet.folder, fleet.port).broker] if tls else []
        # It is given more rounds than are counted, so that it is still there to be measured.
        server = fleet.start(
            "server", "server", fleet.port, params, devices, 10**6, fleet.log, *keys
        )
        fleet.wait_for_server()
        solo = fleet.start("solo", "clients", fleet.port, 1, *keys)
        groups = 2 if devices < 1000 else 10
        for group in range(groups):
            fleet.start(group, "clients", fleet.port, len(range(group, devices - 1, groups)), *keys)
        first = len(wait_for(fleet.lines, 300))
        before = cpu_seconds(server.pid)
        wait_for(lambda: len(fleet.lines()) >= rounds, 900)
        cpu = (cpu_seconds(server.pid) - before) / (len(fleet.lines()) - first)
        history = fleet.lines()[:rounds]
        assert [line["updates"] for line in history] == [devices] * rounds, "updates were lost"
        assert abs(history[-1]["weight"] / rounds - 1) < 1e-3, "wrong final model"
        mib = {"server0": round(peak_mib(server.pid)), "d0": round(peak_mib(solo.pid))}
        return {"seconds": median_round(history), "cpu": {"server0": cpu}, "mib": mib}
