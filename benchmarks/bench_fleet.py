"""A fleet of real processes for a benchmark, and what each of them uses."""

import asyncio
import contextlib
import statistics
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil

from fedbus.client.client import Client
from fedbus.client.connection import ConnectionOptions
from fedbus.daemon import logs
from fedbus.fleet.folder import FleetFolder
from fedbus.fleet.kit import Kit
from fedbus.fleet.serve import await_reload
from fedbus_broker.local.child_process import child
from fedbus_broker.local.start import HOST, free_port, local_broker
from fedbus_core.brief import Brief
from fedbus_core.settings.job import Job
from fedbus_core.tensors.weights import Manifest
from tests.end_to_end.harness import Fleet, environment, fedbus, wait_for

ROOT = Path(__file__).parent.parent
NOOP = f"{ROOT}/benchmarks/noop.py:train"
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}

logs.configure("error")


def cpu_seconds(pid):
    """Of all its threads, to the nanosecond."""
    tasks = Path(f"/proc/{pid}/task").glob("*/schedstat")
    alive = sum(int(task.read_text().split()[0]) for task in tasks) / 1e9
    return max(alive, sum(psutil.Process(pid).cpu_times()[:2]) - 0.01)


def peak_mib(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) / 1024 for line in lines if line.startswith("VmHWM"))


def median_round(history):
    """From the end of one round to the end of the next, so the first is never counted."""
    return statistics.median(b["time"] - a["time"] for a, b in pairwise(history))


def table(rows):
    print("| " + " | ".join(rows[0]) + " |\n|" + "---|" * len(rows[0]))
    for row in rows:
        print("| " + " | ".join(map(str, row.values())) + " |")
    print(flush=True)


def init_fleet(folder, port):
    """A new fleet folder in `folder`, for a broker on loopback."""
    fedbus(folder, "fleet", "init", "fleet", "--host", HOST, "--port", port)
    return FleetFolder(Path(folder, "fleet"))


class BenchFleet(Fleet):
    def __init__(self, folder, url, broker_pid=None, **variables):
        super().__init__(folder, url, **variables)
        self.pids = {"broker": broker_pid} if broker_pid else {}

    def daemon(self, role, id, *options):
        process = super().daemon(role, id, *options)
        self.pids[id] = process.process.pid
        return process

    def operator(self):
        return ConnectionOptions(self.url)

    def swarm(self, first, end, *, url=None, state=True, trainer=NOOP, tags="", **variables):
        command = [sys.executable, "-m", "benchmarks.swarm", trainer, str(first), str(end)]
        command += [str(self.folder / "state")] if state else []
        env = environment(self.folder, FEDBUS_BROKER=url or self.url, SWARM_TAGS=tags, **ONE_THREAD)
        env |= variables
        with (self.folder / f"swarm{first}.log").open("ab") as log:
            process = self.running.enter_context(child(command, cwd=ROOT, env=env, stderr=log))
        self.pids[f"swarm{first}"] = process.pid

    def cpu(self):
        return {name: cpu_seconds(pid) for name, pid in self.pids.items()}

    def run_job(self, params, rounds, devices, /, *, tensors=10, job=None, on_state=None, **round):
        """Runs no-op rounds and checks them. Returns the history, and CPU seconds for a round."""
        weights = {f"t{n}": np.zeros(params // tensors, np.float32) for n in range(tensors)}
        settings = {"rounds": rounds, "model": {"file": "w.npz"}, "round": round} | (job or {})
        job, manifest = Job.model_validate(settings), Manifest.of(weights)
        brief, link, marks = Brief(job=job, manifest=manifest), self.operator(), []

        async def submit():
            async with Client(link, patience=None, timeout=120) as client:
                assert await client.until(lambda: online(client.state), 120), client.waiting
                awaited = None if job.round.tags else devices
                return await client.submit(brief, manifest.pack(weights), awaited)

        def online(state):
            return state and state.devices_online == devices

        async def finish():
            async with Client(link, patience=None, timeout=120) as client:
                client.on_state += [on_state] if on_state else []
                assert await client.until(lambda: finished(client.state), 900), client.waiting
                return await client.fetch((await client.job()).weights)

        def finished(state):
            return state and (state.job, state.phase) == (id, "finished")

        def done():
            """As for Flower, rounds are followed in a file, so that watching costs them nothing."""
            file = self["server0"].state / f"history-{id}.jsonl"
            return file.read_bytes().count(b"\n") if file.exists() else 0

        id = asyncio.run(submit())
        for count in (2, rounds - 1) if rounds > 3 and not on_state else ():
            wait_for(lambda count=count: done() >= count, 900)
            marks.append((done(), self.cpu()))
        final = np.frombuffer(asyncio.run(finish()), np.float32)
        assert np.allclose(final, rounds, rtol=0.02 if job.compression.upload != "none" else 0)
        history = self.history()
        if not marks or marks[0][0] == marks[1][0]:
            return history, {}
        (first, before), (last, after) = marks
        return history, {name: (after[name] - before[name]) / (last - first) for name in before}


class TlsFleet(BenchFleet):
    """A fleet as `fleet init` and `fleet serve` make it: mutual TLS, and access rules."""

    def serve(self):
        self._members = init_fleet(self.folder, free_port())
        self.url = self._members.settings.url
        self.variables.pop("FEDBUS_BROKER")
        serving = self.start("serve", "fleet", "serve", self._members.path)
        wait_for(lambda: "serving" in serving.log)
        children = psutil.Process(serving.process.pid).children()
        self.pids["broker"] = next(own.pid for own in children if own.name() == "mosquitto")
        self.variables["FEDBUS_KIT"] = str(self._members.kit("operator"))

    def daemon(self, role, id, *options):
        kit = self._members.add("device" if role == "agent" else role, id)
        assert await_reload(self._members)
        return super().daemon(role, id, "--kit", kit, *options)

    def operator(self):
        return ConnectionOptions(kit=Kit.read(self._members.kit("operator")))

    def swarm(self, first, end, **options):
        for number in range(first, end):
            self._members.add("device", f"d{number}")
        super().swarm(first, end, SWARM_KITS=str(self._members.path / "kits"), **options)


@contextlib.contextmanager
def bench_fleet(servers=1, *, url=None, embedded=False, tls=False, **variables):
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="fedbus-bench-"))
        broker = None if url or tls else stack.enter_context(local_broker(embedded=embedded))
        url, pid = (broker.url, broker.pid) if broker else (url, None)
        kind = TlsFleet if tls else BenchFleet
        fleet = stack.enter_context(kind(folder, url, pid, **variables))
        if tls:
            fleet.serve()
        fleet.coordinator("coordinator")
        for number in range(servers):
            fleet.server(f"server{number}")
        try:
            yield fleet
        except BaseException:
            print(fleet.logs()[:6000], file=sys.stderr)
            raise
