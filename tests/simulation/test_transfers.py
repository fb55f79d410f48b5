"""Large models over links that lose, limit, dawdle and break."""

import gc
import tracemalloc
from random import Random

import msgpack
import numpy as np
import pytest

from fedbus import Result
from fedbus_edge_client.limits import DeviceLimits
from tests.simulation.fleet import Fleet, number

MB = 1_000_000


def model(size):
    return {"w": np.random.default_rng(0).integers(100, size=size // 4).astype(np.float32)}


def count_chunks(fleet, part):
    sizes = []
    fleet.world.observers.append(lambda _, topic, data: part in topic and sizes.append(len(data)))
    return sizes


def test_lost_repeated_and_late_chunks_are_fetched_again():
    fleet = Fleet(servers=2, devices=3)
    fleet.world.loss = fleet.world.repeat = fleet.world.late = 0.05
    fleet.run(2, model(2 * MB), seconds=600, min_updates=3)
    assert (fleet.weights()["w"] == model(2 * MB)["w"] + 2).all()


def test_chunks_fit_the_brokers_packet_limit():
    fleet = Fleet(servers=2, devices=2)
    fleet.world.packet_limit = 128_000
    assert [line["updates"] for line in fleet.run(2, model(5 * MB))] == [2, 2]
    assert (fleet.weights()["w"] == model(5 * MB)["w"] + 2).all()


def test_an_upload_that_is_cut_goes_on_from_where_it_was():
    fleet = Fleet(devices=2)
    fleet["d0"].rate = MB
    sent = count_chunks(fleet, "/update/s0/d0")
    fleet.start().submit(1, model(5 * MB))
    fleet.wait(lambda: sum(sent) > 3 * MB)
    fleet["d0"].cut()
    [line] = fleet.finish()
    assert (line["updates"], line["examples"]) == (2, 20)
    assert sum(sent) < 6.5 * MB
    assert (fleet.weights()["w"] == model(5 * MB)["w"] + 1).all()


def test_devices_on_fast_links_share_one_copy_of_the_model():
    fleet = Fleet(devices=8)
    shared = count_chunks(fleet, "/4/model/")
    fleet.start().submit(4, model(MB))
    fleet.wait(lambda: fleet.triggers("second", 3))
    alone = count_chunks(fleet, "/to/device/")
    fleet.wait(lambda: fleet.triggers("second", 4))
    assert sum(shared) == pytest.approx(MB, rel=0.01)
    assert sum(alone) < MB / 10


def test_slow_devices_fill_their_links_and_hold_up_no_fast_one():
    fleet = Fleet(devices=8)
    for device in fleet.devices[:6]:
        device.rate = 125_000
    fleet.seconds = lambda device, round: 50 if number(device) >= 6 else 0  # mid-way through theirs
    fleet.start().submit(1, model(5 * MB), seconds=600)
    fleet.reach(1)
    began = fleet.world.now
    fleet.wait(lambda: {"d6", "d7"} <= fleet.counted(fleet["s0"]))
    assert fleet.world.now - began < 53
    [line] = fleet.finish()
    assert line["updates"] == 8
    assert line["seconds"] < 2 * 5 * MB / 125_000 / 0.9


def test_a_slow_download_stretches_the_timer_until_it_fits():
    fleet = Fleet(devices=3)
    fleet.seconds = lambda device, round: 1
    fleet["d2"].rate, fleet["d2"].plugged = 50_000, False
    fleet.start().submit(12, model(MB))
    fleet.reach(2)
    fleet["d2"].plugged = True
    assert fleet.finish()[-1]["updates"] == 3


def test_names_dtypes_and_shapes_come_back_unchanged():
    initial = {
        "half": np.ones((2, 3), np.float16),
        "file": np.ones(3, np.float32),
        "mask": np.array([True, False, False]),
        "double": np.full((1, 2), 1 + 2**-40),
        "steps": np.array(2**60 + 1, np.int64),
        "none": np.zeros((0, 2), np.float32),
    }

    def train(weights, task):
        assert [(n, w.dtype, w.shape) for n, w in weights.items()] == [
            (n, w.dtype, w.shape) for n, w in initial.items()
        ]
        changed = {name: array + 3 for name, array in weights.items() if name != "mask"}
        return Result(changed | {"mask": np.array([False, True, task.device == "d0"])}, 5)

    fleet = Fleet(servers=2, train=train)
    fleet.run(2, initial)
    fleet.world.run(1)
    for final in (fleet.weights(), fleet.released("d0")):
        assert list(final) == list(initial)
        for name, array in initial.items():
            expected = np.array([False, True, False]) if name == "mask" else array + 6
            np.testing.assert_array_equal(final[name], expected, strict=True)


def test_batch_norm_means_are_weighted_by_examples():
    def train(weights, task):
        mean, examples = (0.0, 1) if task.device == "d0" else (4.0, 3)
        return Result({"bn.running_mean": np.full(2, mean, np.float32)}, examples)

    fleet = Fleet(devices=2, train=train)
    fleet.run(1, {"bn.running_mean": np.zeros(2, np.float32)})
    assert fleet.weights()["bn.running_mean"].tolist() == [3, 3]


def test_abandoned_uploads_leave_nothing_behind():
    fleet, random = Fleet(devices=4, keep=1), Random(0)
    server, marks = fleet["s0"], []
    fleet["d0"].rate = 100_000

    def footprint():
        server.machine.replica.store.prune()  # which may be half a second behind
        files = {n: data for n, data in server.disk.files.items() if not n.startswith("history")}
        return len(files), len(server.machine.replica.blobs), len(server.machine.roster.devices)

    def abandon(process, topic, payload):
        if "/update/s0/d0" in topic and len(payload) > 1000 and random.random() < 0.5:
            fleet.world.after(0, process.kill)
            fleet.world.after(0.3, process.start)

    fleet.world.observers.append(abandon)
    fleet.start().submit(500, model(40_000), seconds=1.5)
    for round in (50, 499):
        fleet.wait(lambda round=round: fleet.triggers("second", round), 3600)
        fleet.world.run(0.03)
        marks.append(footprint())
    assert fleet["d0"].lives > 100
    assert marks[1] == pytest.approx(marks[0], abs=2)
    assert sum(name.startswith("spool-") for name in server.disk.files) <= 1


@pytest.mark.parametrize("servers", [1, 2])
def test_a_rounds_buffers_are_freed_without_the_collector(servers):
    fleet, used = Fleet(servers=servers, devices=3, keep=1), []
    fleet.start().submit(25, model(MB), min_seconds=1)
    gc.disable()
    tracemalloc.start()
    try:
        for round in (8, 24):
            fleet.wait(lambda round=round: fleet.triggers("second", round))
            used.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
        gc.enable()
    assert used[1] - used[0] < 5 * MB  # one buffer kept in each round would be 16


def quick_rounds(fleet, rounds=6):
    """Returns the history, and the devices that had to pull the model of round 4."""
    pulling = set()

    def watch(_, topic, data):
        if "/round/4/request/" in topic and msgpack.unpackb(data).get("pulls"):
            pulling.add(topic.rpartition("/")[2])

    fleet.world.observers.append(watch)
    history = fleet.run(rounds, model(20_000), fraction=1.0)
    assert (fleet.weights()["w"] == model(20_000)["w"] + rounds).all()
    return history, pulling


def test_in_quick_rounds_the_model_comes_before_the_invitation():
    fleet = Fleet(devices=5)
    shared, alone = count_chunks(fleet, "/4/model/"), count_chunks(fleet, "/to/device/")
    history, pulling = quick_rounds(fleet)
    assert not pulling and sum(shared) == pytest.approx(20_000, rel=0.01)
    assert (history[3]["requests"], history[3]["bytes_down"]) == (5, 5 * 20_000)
    assert sum(size > 5000 for size in alone) <= 5  # the release


def test_in_slow_rounds_the_model_waits_for_the_requests():
    fleet = Fleet(devices=5)
    fleet.seconds = lambda device, round: 3
    assert len(quick_rounds(fleet)[1]) == 5


def test_a_device_that_counts_its_bytes_gets_no_model_unasked():
    fleet = Fleet(devices=5)
    fleet.device_limits = lambda id, disk: DeviceLimits(daily_bytes=MB) if id == "d0" else None
    assert len(quick_rounds(fleet)[1]) == 5


def test_an_early_model_that_is_lost_is_pulled():
    fleet = Fleet(devices=5)
    fleet.world.filters.append(lambda _, topic, data: "/4/model/" not in topic)
    history, pulling = quick_rounds(fleet)
    assert len(pulling) == history[3]["updates"] == 5 and history[3]["seconds"] < 1
