"""A viewer's kit reads jobs, history, scores and devices. It gets no model, and steers nothing."""

import asyncio

import pytest

import fedbus
from fedbus.client.client import Client
from fedbus.client.connection import ConnectionOptions
from fedbus.client.jobs import all_jobs
from fedbus.fleet.kit import Kit
from fedbus_core.errors import FedbusError
from tests.end_to_end import toy
from tests.end_to_end.harness import SECONDS, wait_for
from tests.fleet.secure import SecureFleet, devices


def test_a_viewer_reads_all_but_models_and_steers_nothing(tmp_path):
    with SecureFleet(tmp_path) as fleet:
        kit = fleet.hub.add("viewer", "tool")
        kits = [fleet.hub.add("device", id) for id in ("d1", "d2")]
        fleet.serve()
        fleet.member("server", "s1", fleet.hub.kit("s1"), "--coordinator")
        operator = fedbus.connect(kit=fleet.hub.kit("me"), timeout=SECONDS)
        viewer = fedbus.connect(kit=kit, timeout=SECONDS)
        with devices(kits):
            fleet.gathered(servers=1, devices=2)
            for rounds, name in enumerate(("first", "second", "third"), 2):
                operator.submit(toy.write_job(tmp_path, rounds, name=name), wait=True)
            wait_for(lambda: [device["id"] for device in viewer.devices()] == ["d1", "d2"])
            scores = [device["scores"] for device in viewer.devices("first")]
        assert all(scores) and scores == [device["scores"] for device in operator.devices("first")]
        assert viewer.jobs() == operator.jobs()
        for rounds, name in ((2, "first"), (4, "third")):  # in the archive, and in the record
            assert len(viewer.history(name)) == rounds
            assert viewer.history(name) == operator.history(name)
        for act in (viewer.stop, viewer.release, lambda: viewer.export(tmp_path / "model.npz")):
            with pytest.raises(FedbusError, match="for the role viewer"):
                act()

        async def ask_past_the_clients_own_check():
            async with Client(ConnectionOptions(kit=Kit.read(kit)), timeout=SECONDS) as client:
                jobs = [job async for job in all_jobs(client)]
                assert [(await client.settings(job))["rounds"] for job in jobs] == ["4", "3", "2"]
                blobs = [blob for job in jobs for blob in (job.weights, job.initial, job.brief)]
                return [await client.view(blob) for blob in blobs]

        assert asyncio.run(ask_past_the_clients_own_check()) == [None] * 9
