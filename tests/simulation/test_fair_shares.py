"""Every honest device gets its share of the model, however slow, and one that does not is named."""

from random import Random

import numpy as np
import pytest

from fedbus import Result
from fedbus_core.machine.machine import Publish
from fedbus_core.protocol.wire import pack
from fedbus_edge_client.limits import DeviceLimits
from tests.simulation.fleet import TOPICS, Fleet, number


def own_weight(weights, task):
    """Each device moves a weight of its own, so the model shows who counted, and how much."""
    weights["w"][number(task.device)] += 1
    return Result(weights, 10)


def fleet_of(seconds, **options):
    fleet = Fleet(devices=len(seconds), train=own_weight, **options)
    fleet.seconds = lambda device, round: seconds[number(device)]
    return fleet


def shares(fleet, rounds=30, **settings):
    """Each device's part of the model, as a multiple of an equal part."""
    count = len(fleet.devices)
    assert fleet.start().submit(rounds, {"w": np.zeros(count, np.float32)}, **settings) is None
    fleet.finish(100_000)
    w = fleet.weights()["w"]
    return w / w.sum() * count


def named(fleet):
    return {short.device: short.cause for short in fleet.job.shares.short}


@pytest.mark.parametrize(
    "seconds",
    [[1] * 4 + [3, 3, 10, 10, 20, 20], [30] * 7 + [600] * 3, [3, 3, 200], [0.01] * 9 + [40]],
)
def test_slow_devices_have_their_whole_share(seconds):
    fleet = fleet_of(seconds, servers=2)
    np.testing.assert_allclose(shares(fleet, 3), 1, rtol=1e-5)
    assert not named(fleet)


def test_sampling_and_over_selection_favour_no_speed():
    slowness = np.repeat([1, 3, 10, 20], [105, 15, 15, 15])
    fleet = fleet_of(slowness.tolist(), servers=2)
    parts = shares(fleet, devices=20)
    for times in (3, 10, 20):
        assert parts[slowness == times].mean() > 0.8
    assert {line["updates"] for line in fleet.history()} == {26}


def test_a_device_with_a_round_trip_of_six_seconds_has_its_share():
    fleet = fleet_of([0.1] * 4)
    fleet["d3"].latency = 3
    fleet.start().world.run(10)
    np.testing.assert_allclose(shares(fleet, 10), 1, rtol=1e-5)


def test_slow_devices_keep_their_share_when_their_server_dies():
    fleet = fleet_of([1] * 6 + [20] * 4, servers=3)
    fleet.world.after(100, fleet["s1"].kill)
    np.testing.assert_allclose(shares(fleet, 10), 1, rtol=1e-5)


def test_a_device_that_becomes_slow_is_waited_for_after_two_misses():
    fleet = fleet_of([2] * 4)
    fleet.seconds = lambda device, round: 9 if device == "d3" and round > 4 else 2
    shares(fleet, 20)
    trained = sum(device == "d3" for device, _, _ in fleet.trainings)
    assert round(float(fleet.weights()["w"][3]) * 4) == trained - 2
    assert [line["updates"] for line in fleet.history()][-5:] == [4] * 5


def test_rounds_stay_short_while_a_fifth_of_the_trainers_stall_and_then_report():
    def stalls(device, round):  # the same, in whatever order the devices train
        return round > 1 and Random(f"{device}/{round}").random() < 0.2

    fleet = fleet_of([1] * 10)
    fleet.seconds = lambda device, round: 30 if stalls(device, round) else 1
    shares(fleet, 60, min_updates=1)
    seconds = [line["seconds"] for line in fleet.history()]
    # Nine rounds in ten have a stall, so waiting for each would take 27 s on average.
    assert np.median(seconds) < 6 and np.mean(seconds) < 7


def test_a_hung_trainer_costs_the_cap_once_and_is_named():
    fleet = fleet_of([0.1] * 3 + [1e6])
    shares(fleet, 10)
    first, *later = (line["seconds"] for line in fleet.history())
    assert first == pytest.approx(60, abs=0.5) and max(later) < 1
    assert named(fleet) == {"d3": "busy"}
    assert fleet["s0"].machine.roster.devices["d3"].fault == "stalled"
    assert "Device d3 counted far less than its share: it missed 10 of about 10" in " ".join(
        fleet.state.warnings
    )


def test_the_cap_is_a_hundred_times_the_median_device():
    fleet = fleet_of([5, 5, 5, 1e6])
    shares(fleet, 2)
    assert fleet.history()[0]["seconds"] == pytest.approx(500, rel=0.05)


def test_a_preset_timer_is_not_stretched():
    fleet = fleet_of([1, 1, 1, 20])
    shares(fleet, 6, seconds=3)
    assert max(line["seconds"] for line in fleet.history()) < 3.2
    assert list(named(fleet)) == ["d3"]


def test_a_device_that_dies_each_time_it_trains_is_named_and_holds_up_no_round():
    fleet = fleet_of([1, 1, 1, 5])

    def kill_for_memory(process, topic, payload):
        if process.name == "d3" and "/request/" in topic:
            fleet.world.after(0.5, process.kill)
            fleet.world.after(1, process.start)

    fleet.world.observers.append(kill_for_memory)
    shares(fleet, 8)
    assert max(line["seconds"] for line in fleet.history()) < 4
    assert named(fleet) == {"d3": "restarts"}
    assert fleet["s0"].machine.roster.devices["d3"].fault == "restarts"


def test_devices_that_sit_out_or_leave_are_named_with_the_cause_through_a_failover():
    fleet = fleet_of([1] * 6, servers=3)
    fleet.device_limits = lambda id, disk: DeviceLimits(lambda: id != "d0")
    fleet.world.after(6, fleet["d1"].stop)
    fleet.world.after(20, fleet["s0"].kill)
    shares(fleet, 20)
    assert named(fleet) == {"d0": "not_now", "d1": "offline"}
    assert fleet.job.shares.short[0].missed == fleet.job.shares.turns == 20


def test_one_missed_round_names_nobody():
    fleet = fleet_of([1] * 4)
    fleet.device_limits = lambda id, disk: DeviceLimits(lambda: id != "d0" or fleet.job.round)
    assert shares(fleet, 10)[0] == pytest.approx(0.9)
    assert not named(fleet)


@pytest.mark.parametrize("staleness", [3, 20])
def test_late_updates_keep_shares_fair_and_rounds_short(staleness):
    fleet = fleet_of([1] * 6 + [3, 3, 10, 10], servers=2)
    parts = shares(fleet, 60, max_staleness=staleness)
    assert parts.min() > 0.8 and not named(fleet)
    assert sum(line["seconds"] for line in fleet.history()) < 60 * 10 / 2.5


def test_late_updates_leave_no_slow_link_out():
    fleet = Fleet(devices=4, train=own_weight)
    fleet["d3"].rate = 100_000
    fleet.run(30, {"w": np.zeros(25_000, np.float32)}, max_staleness=5)
    w = fleet.weights()["w"]
    assert w[3] > 0.7 * w[0] or named(fleet)
    assert w[3] > 0.3 * w[0]


def test_a_device_with_over_half_of_the_weight_is_named_while_the_job_runs_and_at_its_end():
    fleet = Fleet(
        train=lambda w, task: Result({"w": w["w"] + 1}, 9000 if task.device == "d2" else 10)
    )
    fleet.start().submit(5, min_seconds=1)
    fleet.reach(3)
    for _ in ("running", "finished"):
        assert "Device d2 had 100% of a round's weight, with 9,000" in " ".join(
            fleet.state.warnings
        )
        fleet.finish()


def test_what_a_device_says_of_its_own_time_does_not_move_the_timer():
    fleet = fleet_of([1] * 4)
    fleet.start().submit(5, {"w": np.zeros(4, np.float32)})
    for round, job in (2, "other"), (3, None):
        fleet.reach(round)
        fields = {"v": 1, "type": "announcement", "job": job or fleet.job.id, "round": 1}
        topic = TOPICS.round(1, "update", "s0", "d0")
        fleet.world.publish(None, Publish(topic, pack(fields | {"seconds": 1e7})))
    assert max(line["thresholds"]["seconds"] for line in fleet.finish()[1:]) < 5.5


@pytest.mark.parametrize(("flapping", "seconds"), [(1, 1.8), (60, 5)])
def test_round_one_opens_though_devices_keep_coming_and_going(flapping, seconds):
    fleet = Fleet(devices=flapping + 3)

    def flap(device):
        device.cut()
        fleet.world.after(seconds, lambda: flap(device))

    for device in fleet.devices[:flapping]:
        fleet.world.after(seconds * fleet.world.random.random(), lambda device=device: flap(device))
    fleet.start().submit(1)
    began = fleet.world.now
    fleet.reach(1)
    assert 2.5 < fleet.world.now - began < 10.5


def test_a_new_attempt_does_not_wait_again_for_a_device_that_was_given_up():
    fleet = fleet_of([50, 12, 0, 0, 0], coordinators=2)
    fleet.start().submit(1, {"w": np.zeros(5, np.float32)}, min_updates=1, seconds=100)
    fleet.reach(1)
    began = fleet.world.now
    fleet.world.after(0.5, fleet["d0"].kill)
    fleet.world.after(10.5, fleet[fleet.state.leader].kill)
    fleet.wait(lambda: fleet.triggers("second", 1))
    assert fleet.world.now - began == pytest.approx(12, abs=1)
