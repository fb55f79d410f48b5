"""Models so large that updates wait on disk and the sum is used up. Here that begins at 0 bytes."""

import mmap

import numpy as np
import pytest

from fedbus import Result
from fedbus_fl_server.aggregation import aggregate, update_sum
from fedbus_fl_server.aggregation.pages import release_pages
from fedbus_fl_server.round import uploads
from tests.simulation.fleet import Fleet, number
from tests.simulation.schedule import play

INITIAL = {"w": np.random.default_rng(0).normal(size=300_001).astype(np.float32)}


def treat_all_as_large(monkeypatch):
    monkeypatch.setattr(aggregate, "LARGEST_KEPT", 0)
    monkeypatch.setattr(uploads, "LARGEST_IN_MEMORY", 0)
    monkeypatch.setattr(update_sum, "FREED_AT_ONCE", 1)


@pytest.fixture
def large(monkeypatch):
    treat_all_as_large(monkeypatch)


def change(device):
    return np.random.default_rng(device + 1).normal(size=len(INITIAL["w"])).astype(np.float32)


def train(weights, task):
    return Result({"w": weights["w"] + change(number(task.device))}, 10 + number(task.device))


def assert_exact_average(fleet, rounds):
    assert [line["updates"] for line in fleet.finish()] == [4] * rounds
    mean = np.average([change(n) for n in range(4)], axis=0, weights=range(10, 14))
    np.testing.assert_allclose(fleet.weights()["w"], INITIAL["w"] + rounds * mean, atol=2e-6)
    assert set(fleet.trainings.values()) == {1}


def spools(server):
    return [name for name in server.disk.files if name.startswith("spool-")]


@pytest.mark.parametrize("servers", [1, 2, 3])
def test_the_average_is_exact_over_a_lossy_link_and_no_file_is_left(large, servers):
    fleet = Fleet(servers=servers, train=train)
    fleet.world.loss = fleet.world.repeat = fleet.world.late = 0.03
    fleet.start().submit(2, INITIAL, seconds=600, min_updates=4)
    fleet.wait(lambda: any(map(spools, fleet.servers)))
    assert_exact_average(fleet, 2)
    assert not any(map(spools, fleet.servers))


@pytest.mark.parametrize(
    "job",
    [
        {"aggregate": {"method": "median"}},
        {"aggregate": {"optimizer": "adam"}},
        {"round": {"max_staleness": 2}},
        {"compression": {"upload": "float16"}},
    ],
)
def test_the_model_is_that_of_a_server_with_memory_to_spare(monkeypatch, job):
    def final():
        fleet = Fleet(train=train)
        fleet.run(2, INITIAL, job=job)
        return fleet.weights()["w"]

    expected = final()
    treat_all_as_large(monkeypatch)
    np.testing.assert_allclose(final(), expected, atol=1e-6)


def test_a_new_attempt_after_the_sum_is_used_up_gets_the_updates_again(large):
    fleet = Fleet(servers=2, coordinators=2, train=train)
    fleet.start().submit(2, INITIAL)
    fleet.reach(1)
    primary = fleet[fleet.state.step.primary]
    primary.work_seconds = lambda work: 3 if "propose" in repr(work.run) else 0.001
    round = primary.machine.round
    fleet.wait(lambda: round.used_up)
    fleet[fleet.state.leader].kill()
    fleet.wait(lambda: primary.machine.round not in (round, None))
    assert primary.machine.round.number == 1
    assert_exact_average(fleet, 2)


def test_an_update_that_the_disk_refuses_is_taken_into_memory(large):
    fleet = Fleet(train=train)
    server = fleet["s0"]
    fleet.start().submit(1, INITIAL)
    fleet.wait(lambda: spools(server))
    server.disk.full = True
    fleet.wait(lambda: fleet.counted(server))
    server.disk.full = False
    assert_exact_average(fleet, 1)


def test_an_update_that_is_damaged_on_disk_is_refused(large):
    fleet = Fleet(train=train)
    server = fleet["s0"]
    fleet.start().submit(1, INITIAL, min_updates=1)
    fleet.wait(lambda: spools(server))
    name = spools(server)[0]
    server.disk.files[name] = bytes(4) + server.disk.files[name][4:]
    [line] = fleet.finish()
    assert (line["updates"], line["refused"]) == (3, {"wrong_checksum": 1})


def test_a_slow_disk_holds_back_the_upload(large):
    fleet, sent = Fleet(devices=2), []
    server = fleet["s0"]
    fleet.world.observers.append(lambda _, t, data: "/update/" in t and sent.append(len(data)))
    server.work_seconds = lambda work: 100 if work.lane == uploads.LANE else 0.001
    fleet.start().submit(1, INITIAL)
    fleet.wait(lambda: sent)
    fleet.world.run(1.5)
    assert 0 < sum(sent) < INITIAL["w"].nbytes / 2


@pytest.mark.parametrize("seed", range(30))
def test_the_promises_hold_under_random_faults(large, seed):
    play(seed)  # the referee raises if one does not


def test_released_pages_take_nothing_from_their_neighbours():
    array, start, end = np.ones(20 * mmap.PAGESIZE, np.uint8), 4097, 17 * mmap.PAGESIZE - 1
    release_pages(array[start:end])
    assert array[:start].all() and array[end:].all()
