"""Compression, late updates, privacy, momentum, a site, TLS and a failover, in one job."""

import asyncio

import numpy as np
import pytest

from fedbus.client.client import Client
from fedbus.client.connection import ConnectionOptions
from fedbus.fleet.folder import FleetFolder
from fedbus.fleet.kit import Kit
from fedbus_broker.local import start
from fedbus_core import sampling
from fedbus_fl_server.aggregation.participation_counts import entries
from tests.end_to_end.harness import SECONDS
from tests.fleet import blocks
from tests.fleet.secure import SecureFleet, devices

DEVICES, WIDTH, ROUNDS, STALENESS, MOMENTUM = 5, 2500, 16, 8, 0.5
IDS = ["north.d0", "d1", "north.d2", "d3", "north.d4"]
JOB = f"""
rounds = {ROUNDS}
model.file = "w.npz"
round.min_devices = {DEVICES}
round.min_seconds = 0.15
round.max_staleness = {STALENESS}
compression = {{ upload = "int8", download = "int8" }}
aggregate = {{ optimizer = "momentum", momentum = {MOMENTUM} }}
privacy = {{ epsilon = 1000.0, clip = 1.0, participations = {ROUNDS} }}
"""


async def job_record(kit):
    async with Client(ConnectionOptions(kit=Kit.read(kit)), patience=SECONDS) as client:
        return (await client.staffed()).committed.job


def test_every_feature_in_one_job_whose_primary_is_killed(tmp_path):
    np.savez(tmp_path / "w.npz", w=np.zeros((DEVICES + 1, WIDTH), np.float32))
    (tmp_path / "job.toml").write_text(JOB)
    with SecureFleet(tmp_path) as fleet:
        hub = fleet.hub
        site = FleetFolder(hub.add_site("north", (start.HOST,), start.free_port()))
        kits = {"a": hub.add("server", "a"), "s1": hub.kit("s1"), "north-1": site.kit("north-1")}
        fleet.member("coordinator", "c", hub.add("coordinator", "c"))
        servers = [fleet.member("server", id, kit) for id, kit in kits.items()]
        slow, *quick = ((site if "." in id else hub).add("device", id) for id in IDS)
        fleet.start("slow", "agent", "--kit", slow, "--trainer", blocks.TRAINER)
        fleet.serve()
        fleet.serve(site)
        with devices(quick, blocks.TRAINER):
            fleet.gathered(servers=3, devices=DEVICES)
            fleet.command("submit", "job.toml")
            victim = fleet[fleet.until(lambda s: s["round"] > 3 and s["primary"])["primary"]]
            victim.kill()
            victim.start()
            fleet.finished()
        fleet.until(lambda s: [v["digest"] for v in s["servers"].values()] == [s["digest"]] * 3)
        history = [line for line in fleet.history() if line["outcome"] == "committed"]
        job = asyncio.run(job_record(hub.kit("me")))
        fleet.command("export", "model.npz")

    assert len(history) == ROUNDS and len({line["primary"] for line in history}) > 1
    assert any(line["late"] for line in history)
    (stored,) = {
        (server.state / f"blob-{job.sections['participations'].digest}").read_bytes()
        for server in servers
    }
    by_key = {int(entry["key"]): int(entry["count"]) for entry in entries(stored)}
    counts = np.array([by_key[sampling.key(id)] for id in IDS])
    assert counts.sum() == sum(line["updates"] for line in history)
    assert counts[0] < counts[1:].min() and counts.max() <= ROUNDS
    assert history[-1]["epsilon"] <= 1000

    # Momentum carries each round's step on into the later ones.
    carried = (1 - MOMENTUM ** np.arange(ROUNDS, 0, -1)) / (1 - MOMENTUM) / job.budget.divisor
    with np.load(tmp_path / "model.npz") as saved:
        *own, untouched = saved["w"]
    noise = job.budget.noise * np.linalg.norm(carried)
    assert untouched.std() == pytest.approx(noise, rel=0.08)
    moved = np.sum(own, axis=1) / np.sqrt(WIDTH)  # in clipped updates, each with that noise
    late, updates = (np.array([line[key] for line in history]) for key in ("late", "updates"))
    least, most = (carried @ (updates - late + late / np.sqrt(1 + s)) for s in (STALENESS, 1))
    slack = 5 * noise * np.sqrt(DEVICES)
    assert least - slack < moved.sum() < most + slack
    assert (moved < counts * carried.max() + 5 * noise).all()
