"""The method: requests, aggregates, the counter, the timer and the two triggers."""

import numpy as np
import pytest

from fedbus import Result
from fedbus_core import sampling
from tests.simulation.fleet import Fleet, number

INITIAL = {"w": np.linspace(-1, 1, 7, dtype=np.float32)}


def local_model(w, device, round):
    noise = np.random.default_rng([device, round]).normal(size=w.shape)
    return (0.9 * w + noise).astype(np.float32)


def uneven(weights, task):
    device = number(task.device)
    return Result({"w": local_model(weights["w"], device, task.round)}, 20 + 13 * device)


def fedavg(devices, rounds):
    w = INITIAL["w"]
    for round in range(1, rounds + 1):
        models = [local_model(w, device, round) for device in range(devices)]
        w = np.average(models, axis=0, weights=[20 + 13 * d for d in range(devices)])
    return w


def trained_in(fleet, round):
    return {device for device, _, seen in fleet.trainings if seen == round}


def test_a_request_brings_the_model_and_the_training_settings():
    seen = []

    def train(weights, task):
        seen.append((weights["w"].copy(), task.config["learning_rate"], task.config["depth"]))
        return Result(weights, 1)

    settings = {"train": {"learning_rate": 0.25, "extra": {"depth": 3}}}
    [line] = Fleet(devices=2, train=train).run(1, INITIAL, job=settings)
    assert line["requests"] == 2
    assert [(w.tolist(), *rest) for w, *rest in seen] == [(INITIAL["w"].tolist(), 0.25, 3)] * 2


@pytest.mark.parametrize("servers", [1, 2, 5])
def test_any_number_of_servers_gives_the_weighted_average(servers):
    fleet = Fleet(servers=servers, devices=12, train=uneven)
    history = fleet.run(3, INITIAL)
    np.testing.assert_allclose(fleet.weights()["w"], fedavg(12, 3), atol=1e-6)
    assert sum(count > 0 for count in history[0]["servers"].values()) >= min(servers, 4)
    assert {
        server.machine.replica.vote.committed.job.weights.digest for server in fleet.servers
    } == {history[-1]["digest"]}


def test_the_first_trigger_sends_the_aggregates_to_the_primary():
    fleet, offers = Fleet(servers=3, devices=9), []
    fleet.world.observers.append(
        lambda _, topic, __: "/1/aggregate/" in topic and offers.append((fleet.world.now, topic))
    )
    [line] = fleet.run(1)
    [(time, trigger)] = fleet.triggers("first", 1)
    assert trigger["primary"] == line["primary"] == "s0"
    assert sorted(topic.split("aggregate/")[1] for _, topic in offers) == ["s0/s1", "s0/s2"]
    assert all(sent > time for sent, _ in offers)


def test_a_coordinator_inside_a_server_makes_it_the_primary():
    fleet = Fleet(servers=3, coordinators=0, hosted=True)
    fleet.operator.start(), fleet["s2"].start()
    fleet.wait(lambda: fleet.state)
    assert {line["primary"] for line in fleet.run(2)} == {"s2"}


def test_the_first_trigger_goes_out_when_all_servers_requests_meet_the_threshold():
    fleet = Fleet(servers=3, devices=20)
    fleet.seconds = lambda device, round: 2.0
    [line] = fleet.run(1, devices=8, over_select=1.0)
    [(time, trigger)] = fleet.triggers("first", 1)
    assert (trigger["requests"], trigger["thresholds"]["devices"], trigger["now"]) == (8, 8, False)
    assert max(line["servers"].values()) < 8 == line["updates"]
    assert fleet.triggers("second", 1)[0][0] > time + 1.9  # those admitted may finish


def test_the_first_threshold_follows_the_devices_connected_in_the_previous_round():
    fleet = Fleet(devices=240)
    fleet.start().submit(3, fraction=0.5, over_select=1.0, min_seconds=1)
    fleet.reach(1)
    for device in fleet.devices[210:]:
        device.stop()
    assert [line["thresholds"]["devices"] for line in fleet.finish()] == [120, 120, 105]


def test_the_timer_starts_at_the_first_request_and_ends_the_round():
    fleet = Fleet(devices=2)
    fleet.seconds = lambda device, round: 50 if (device, round) == ("d1", 1) else 0
    fleet.world.filters.append(
        lambda _, topic, __: "/1/request/" not in topic or fleet.world.now > 4
    )
    fleet.start().submit(2, seconds=3)
    fleet.reach(1)
    first_request = fleet.world.now
    line = fleet.finish()[0]
    assert first_request > 4
    assert fleet.triggers("second", 1)[0][0] == pytest.approx(first_request + 3, abs=0.15)
    assert (line["outcome"], line["closed_by"], line["updates"]) == ("committed", "timer", 1)
    assert line["faults"] == {"d1": "late"}


def test_the_second_threshold_follows_the_previous_round():
    fleet = Fleet(devices=4)
    fleet.seconds = lambda device, round: 10 if round < 3 else 4
    timers = [line["thresholds"]["seconds"] for line in fleet.run(7)]
    assert timers[:2] + timers[-1:] == pytest.approx([60, 20, 8], abs=0.5)


def test_a_skipped_round_stretches_the_timer_and_does_not_count():
    fleet = Fleet(devices=2)
    fleet.seconds = lambda device, round: 1
    fleet.start().submit(2)
    fleet.wait(lambda: len(fleet.admitted(fleet["s0"], 1)) == 2)
    for device in fleet.devices:
        device.freeze()
        fleet.world.after(100, device.thaw)
    history = fleet.finish()
    assert [line["outcome"] for line in history] == ["skipped", "committed", "committed"]
    assert history[1]["thresholds"]["seconds"] >= 2 * history[0]["thresholds"]["seconds"]
    assert history[0]["digest"] == fleet.job.initial.digest
    assert fleet.weights()["w"].tolist() == [2] * 4


@pytest.mark.parametrize("servers", [1, 3])
def test_the_sample_is_the_lowest_ranks_for_any_number_of_servers(servers):
    fleet = Fleet(servers=servers, devices=30)
    fleet.run(3, seed=5, devices=6, over_select=1.0)
    keys = np.array([sampling.key(f"d{n}") for n in range(30)], np.uint64)
    for round in (1, 2, 3):
        lowest = np.argsort(sampling.ranks(keys, 5, round))[:6]
        assert trained_in(fleet, round) == {f"d{n}" for n in lowest}
    assert trained_in(fleet, 1) != trained_in(fleet, 2)


def test_a_silent_device_is_replaced_by_the_next_rank():
    fleet = Fleet(servers=2, devices=12).start()
    keys = np.array([sampling.key(f"d{n}") for n in range(12)], np.uint64)
    order = [f"d{n}" for n in np.argsort(sampling.ranks(keys, 0, 1))]
    fleet.world.run(3)
    fleet[order[1]].freeze()
    fleet.submit(1, devices=4, over_select=1.0)
    [line] = fleet.finish()
    assert trained_in(fleet, 1) == {order[0], *order[2:5]}
    assert (line["updates"], line["closed_by"]) == (4, "count")


def test_over_selection_does_not_wait_for_devices_that_stall():
    fleet = Fleet(servers=2, devices=13)
    fleet.seconds = lambda device, round: 50 if number(device) < 3 and round == 2 else 1
    line = fleet.run(2, devices=10, seconds=60)[1]
    assert (line["requests"], line["updates"], line["closed_by"]) == (13, 10, "count")
    assert line["seconds"] < 5.5
    assert [trigger["now"] for _, trigger in fleet.triggers("first", 2)] == [False, True]


def test_devices_that_are_not_invited_receive_nothing_of_the_round():
    fleet = Fleet(devices=10).start()
    fleet.world.run(5)
    before = {device.name: device.received_bytes for device in fleet.devices}
    fleet.submit(3, devices=2, over_select=1.0)
    fleet.wait(lambda: fleet.triggers("second", 2))
    invited = trained_in(fleet, 1) | trained_in(fleet, 2)
    others = [device for device in fleet.devices if device.name not in invited]
    assert others
    assert all(device.received_bytes == before[device.name] for device in others)


def test_min_seconds_paces_the_rounds():
    fleet = Fleet()
    fleet.run(3, min_seconds=7)
    first, second = (fleet.triggers("second", round)[0][0] for round in (1, 2))
    assert second - first == pytest.approx(7, abs=0.3)


def test_devices_score_each_model_and_get_the_last_even_if_they_were_away():
    fleet = Fleet(devices=3, evaluate=lambda weights, task: {"level": weights["w"][0]})
    fleet.start().submit(2, min_seconds=1)
    fleet.reach(2)
    assert not any("model.npz" in device.disk.files for device in fleet.devices)
    fleet["d2"].stop()
    assert [line["metrics"] for line in fleet.finish()] == [{"level": 0}, {"level": 1}]
    assert fleet.job.scores == {"level": 2}
    fleet["d2"].start()
    fleet.wait(lambda: all("model.npz" in device.disk.files for device in fleet.devices), 5)
    assert fleet.released("d2")["w"].tolist() == [2] * 4


def test_metrics_are_weighted_by_examples_and_skipped_rows_are_summed():
    def train(weights, task):
        device = number(task.device)
        return Result(weights, 1 + 2 * device, {"loss": 4.0 * device, "skipped_rows": 5 + device})

    assert Fleet(devices=2, train=train).run(1)[0]["metrics"] == {"loss": 3, "skipped_rows": 11}
