"""Kills and freezes real processes all through one job, and measures how long each stalls it.

python -m benchmarks.chaos [faults] [busy] [secure] [jobs]

Device n adds one to the weight (n, round), so the final model shows who counted, and how often.
"""

import asyncio
import json
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from itertools import pairwise, product

import numpy as np

import fedbus
from benchmarks.bench_fleet import bench_fleet, table
from fedbus.client.client import Client
from fedbus.client.connection import ConnectionOptions
from fedbus_broker.local.child_process import child
from tests.brokers import Mosquitto
from tests.end_to_end import toy
from tests.end_to_end.secure import kills

DEVICES, ROUNDS = 30, 4096
PACE = 0.15
BROKER_FREEZE = 3.0
KILLS = {"primary": 18, "other server": 18, "leader": 18, "standby": 6, "device": 4, "broker": 10}
FREEZES = {"primary": 6, "other server": 6, "leader": 6, "standby": 3, "device": 3, "broker": 4}


def train(weights, task):
    with open(task.data / "trained", "a") as file:
        print(task.device, os.getpid(), task.round, file=file)
    time.sleep(0.05)
    weights["w"][int(task.device[1:]), task.round] += 1
    return fedbus.Result(weights, 10)


class Chaos:
    def __init__(self, fleet, broker, client):
        self.fleet, self.broker, self.client = fleet, broker, client
        self.lines, self.seen = {}, []  # as they were announced, and when
        self.random = random.Random(0)
        client.on_state.append(self.note)

    def note(self, state):
        if state.committed and state.committed.job.line:
            line = json.loads(state.committed.job.line)
            if line["round"] not in self.lines and line["outcome"] == "committed":
                self.seen.append(time.monotonic())
            assert self.lines.setdefault(line["round"], line) == line, "a round has two outcomes"

    async def until(self, condition):
        assert await self.client.until(condition, 90), self.client.waiting

    async def whole(self):
        before = len(self.seen)

        def is_whole():
            state, last = self.client.state, self.lines and self.lines[max(self.lines)]
            there = state and len(state.coordinators) == 2 and not state.warnings
            full = last and (len(last["servers"]), last["updates"]) == (3, DEVICES)
            return there and full and len(self.seen) > before + 1

        await self.until(is_whole)

    def pick(self, role):
        state = self.client.state
        names = {
            "primary": ["server0"],
            "other server": ["server1", "server2"],
            "leader": [state.leader],
            "standby": [id for id in state.coordinators if id != state.leader],
            "device": [f"d{number}" for number in range(DEVICES)],
        }
        return self.fleet[self.random.choice(names[role])]

    async def strike(self, how, role):
        """Returns the longest time between two commits, less the job's own pace."""
        await self.whole()
        await asyncio.sleep(self.random.uniform(0, PACE))
        first, victim = len(self.seen) - 1, None if role == "broker" else self.pick(role)
        if victim:
            victim.kill() if how == "kill -9" else victim.send(signal.SIGSTOP)
        elif how == "kill -9":
            self.broker.restart()
        else:
            with self.broker.frozen():
                await asyncio.sleep(BROKER_FREEZE)
        await self.until(lambda: len(self.seen) > first + 3)
        stall = max(b - a for a, b in pairwise(self.seen[first:])) - PACE
        if victim:
            victim.start() if how == "kill -9" else victim.send(signal.SIGCONT)
        return stall

    async def run(self):
        plan = [("kill -9", role) for role, count in KILLS.items() for _ in range(count)]
        plan += [("SIGSTOP", role) for role, count in FREEZES.items() for _ in range(count)]
        stalls = {fault: [] for fault in plan}
        for fault in self.random.sample(plan, len(plan)):
            stalls[fault].append(await self.strike(*fault))
        await self.whole()
        await self.client.command("stop")
        state = lambda: self.client.state  # noqa: E731
        await self.until(
            lambda: [s.digest for s in state().servers.values()] == [state().digest] * 3
        )
        return stalls


def check(fleet, announced):
    history = fleet.history()
    for round, line in announced.items():
        assert history[round - 1].items() <= line.items(), f"round {round} is lost"
    fleet.command("export", "final.npz")
    w = np.load(fleet.folder / "final.npz")["w"]
    for line in history:
        counts = w[:, line["round"]] * line["updates"]
        assert np.allclose(counts[counts != 0], 1), f"a device counted twice in {line}"
        assert np.count_nonzero(counts) == line["updates"] * (line["outcome"] == "committed")
    trainings = (fleet.folder / "trained").read_text().splitlines()
    twice = len(trainings) - len(set(trainings))
    skipped = sum(line["outcome"] == "skipped" for line in history)
    print(f"{len(history)} rounds, {skipped} skipped, none lost. No device counted twice.")
    print(f"{twice} of {len(trainings)} trainings were repeats. All servers end on one digest.\n")


def faults():
    with Mosquitto() as broker, bench_fleet(3, url=broker.url) as fleet:
        fleet.coordinator("standby")
        for number in range(DEVICES):
            fleet.agent(f"d{number}", "--trainer", f"{__file__}:train", "--data", fleet.folder)
        np.savez(fleet.folder / "w.npz", w=np.zeros((DEVICES, ROUNDS), np.float32))
        job = f'rounds = {ROUNDS - 100}\nmodel.file = "w.npz"\nround.min_seconds = {PACE}\n'
        (fleet.folder / "job.toml").write_text(job)
        fleet.gathered(3, DEVICES)
        fleet.command("submit", "job.toml")

        async def run():
            async with Client(ConnectionOptions(fleet.url), patience=None) as client:
                chaos = Chaos(fleet, broker, client)
                return await chaos.run(), chaos.lines

        stalls, announced = asyncio.run(run())
        check(fleet, announced)
    rows = defaultdict(dict)
    for (how, role), seconds in stalls.items():
        shown = f"{statistics.median(seconds):.2f}, {max(seconds):.2f} ({len(seconds)})"
        rows[role] |= {"Stall, s: median, longest (faults)": role, how: shown}
    table(list(rows.values()))


def busy():
    """A 100 MB model on three servers, beside four processes that only spin."""
    with bench_fleet(3) as fleet:
        fleet.coordinator("standby")
        fleet.swarm(0, 6)
        fleet.until(lambda status: (len(status["servers"]), status["devices_online"]) == (3, 6))
        spin = "import time\nend = time.time() + 600\nwhile time.time() < end: pass"
        for _ in range(4):
            fleet.running.enter_context(child([sys.executable, "-c", spin]))
        ballots = set()
        history, _ = fleet.run_job(25_000_000, 6, 6, on_state=lambda s: ballots.add(s.ballot))
    updates = [line["updates"] for line in history]
    print(f"Busy machine, 100 MB: {len(ballots) - 1} failovers. Updates in each round: {updates}\n")


def jobs(rounds=60, kills=30):
    """Three jobs at once, one of them secure, while daemons and the broker are killed."""
    devices, chance = [f"d{number}" for number in range(6)], random.Random(0)
    with Mosquitto() as broker, bench_fleet(3, url=broker.url) as fleet:
        fleet.coordinator("standby")
        for device in devices:
            fleet.agent(device, "--trainer", toy.TRAINER, "--data", fleet.folder)
        fleet.gathered(3, len(devices))
        client, sizes = fedbus.connect(fleet.url, timeout=60), {"a": 8, "b": 1000, "c": 50_000}
        for name, size in sizes.items():
            options = {
                "extra": {"seconds": 0.2},
                "secure": name == "b",
                "min_updates": len(devices),
            }
            client.submit(
                toy.write_job(fleet.folder, rounds, size, name=name, model=name, **options)
            )
        victims = ["server0", "server1", "server2", "coordinator", "standby", "broker"]
        for victim in chance.choices(victims, k=kills):
            time.sleep(chance.uniform(0.5, 1.5))
            if victim == "broker":
                broker.restart()
            else:
                fleet[victim].kill()
                fleet[victim].start()
        assert client.status()["jobs"], "the jobs ended before the faults did"
        lines = 0
        for name, size in sizes.items():
            assert client.wait(name)["phase"] == "finished"
            history = client.history(name)
            counted = [line["round"] for line in history if line["outcome"] == "committed"]
            assert counted == list(range(1, rounds + 1)), f"{name} skipped a round"
            client.export(fleet.folder / "final.npz", name)
            toy.check_model(fleet.folder / "final.npz", devices, counted, size)
            lines += len(history)
        twice = len(toy.trainings(fleet.folder)) - lines * len(devices)
    print(f"Through {kills} kills, each of 3 jobs ended at the model that it would have alone.")
    print(f"{lines} rounds, none skipped. {twice} trainings were repeats.\n")


def secure():
    """A secure job for each key holder, each stage of a round, and each fate of the holder."""
    rows = defaultdict(dict)
    with (
        Mosquitto() as broker,
        tempfile.TemporaryDirectory(prefix="fedbus-bench-") as folder,
        kills.tapped_fleet(folder, broker.url) as fleet,
    ):
        for stage, holder, restarts in product(kills.STAGES, kills.HOLDERS, (True, False)):
            error = kills.survive(fleet, [kills.Kill(holder, stage, restarts)])
            column = f"{holder} {'restarts' if restarts else 'stays dead'}"
            rows[stage] |= {
                "Model's largest error, after kill -9 at": stage,
                column: f"{error:.0e}",
            }
    print("No round was lost, no device trained twice, and the final scores were right.\n")
    table(list(rows.values()))


if __name__ == "__main__":
    for name in sys.argv[1:] or ("faults", "busy", "secure", "jobs"):
        {"faults": faults, "busy": busy, "secure": secure, "jobs": jobs}[name]()
