"""A job with `repeat`. A model's `w` is its accuracy, and training adds `fleet.step` to it."""

import numpy as np
import pytest

import fedbus
from fedbus.job.file import job_from
from fedbus_core.errors import FedbusError
from fedbus_core.job_state import JobState
from tests.simulation.faults import Faults
from tests.simulation.fleet import Fleet
from tests.trees.jobs import dealt, final_forest, pumps, same_trees, start_job, tree_job

INTERVAL = 20


def evaluate(weights, task):
    return {"accuracy": float(weights["w"][0]), "examples": 25}


def repeating(interval=INTERVAL, tables=(), **options):
    def train(weights, task):
        fleet.seeds.append(task.seed)
        return fedbus.Result({"w": weights["w"] + np.float32(fleet.step)}, 10)

    fleet = Fleet(**{"servers": 2, "devices": 4} | options, train=train, evaluate=evaluate).start()
    fleet.step, fleet.seeds = 0.01, []
    job = {"repeat": f"{interval}s", **dict(tables)}
    assert fleet.submit(1, {"w": np.array([0.6], np.float32)}, job=job) is None
    return fleet


def ended(fleet, run, seconds=600):
    fleet.wait(lambda: fleet.job.run == run and fleet.job.over and fleet.state.settled, seconds)
    fleet.world.run(1)
    return fleet.job


def held(fleet):
    (accuracy,) = {round(100 * float(fleet.released(d.name)["w"][0])) for d in fleet.devices}
    return accuracy


@pytest.mark.parametrize("tables", [{}, {"secure": {}}])
def test_each_run_starts_from_the_release_and_a_worse_one_is_held_back(tables):
    fleet = repeating(tables=tables)
    first = ended(fleet, 1)
    assert held(fleet) == 61
    ended(fleet, 2)
    assert held(fleet) == 62
    fleet.step = -0.4
    assert "against" in ended(fleet, 3).held_back and held(fleet) == 62
    fleet.step = 0.05
    assert not ended(fleet, 4).held_back and held(fleet) == 67
    assert fleet.release(first) is None
    assert ended(fleet, 5).repeat.due == pytest.approx(first.repeat.due + 4 * INTERVAL)
    assert held(fleet) == 66
    assert len(set(fleet.seeds)) == len(fleet.seeds) == 5 * 4


@pytest.mark.parametrize("tables", [{}, {"secure": {}}])
def test_losses_within_the_noise_do_not_add_up(tables):
    fleet = repeating(5, tables)
    ended(fleet, 1)
    fleet.step = -0.02
    assert not ended(fleet, 2).held_back
    assert "earlier one" in ended(fleet, 12).held_back and held(fleet) > 47
    lowest, fleet.step = held(fleet), 0.01
    assert not ended(fleet, 13).held_back and held(fleet) == lowest + 1


def test_it_outlasts_a_blackout_and_makes_up_for_no_run():
    fleet = repeating(coordinators=2)
    due = ended(fleet, 1).repeat.due
    for daemon in fleet.servers + fleet.coordinators:
        daemon.kill(will=False)
    fleet.world.run(3.2 * INTERVAL)
    fleet.start()
    assert ended(fleet, 2).repeat.due == pytest.approx(due + 3 * INTERVAL)
    fleet[fleet.state.leader].kill()
    ended(fleet, 3)
    assert held(fleet) == 63


@pytest.mark.parametrize("jump", [-1.7e9, 400 * 86_400])
def test_a_wrong_clock_costs_early_runs_and_no_long_wait(monkeypatch, jump):
    monkeypatch.setattr(Fleet, "clock", lambda fleet: 1.7e9 + fleet.world.now)
    fleet = repeating(200)
    ended(fleet, 1)
    leader = fleet.coordinators[0]
    for offset in jump, 0:
        fleet.clock = lambda offset=offset: 1.7e9 + fleet.world.now + offset
        leader.kill(), leader.start()
        fleet.world.run(30)
    assert fleet.job.run == 3
    ended(fleet, 4, 220)


def test_it_holds_its_model_and_can_be_paused_and_stopped_between_runs():
    fleet = repeating()
    ended(fleet, 1)
    assert "repeats in this fleet" in fleet.submit(1)
    assert fleet.command("pause") is None
    fleet.world.run(2 * INTERVAL)
    assert fleet.job.run == 1 and fleet.command("resume") is None
    ended(fleet, 2)
    assert fleet.command("stop") is None
    fleet.world.run(2 * INTERVAL)
    assert (fleet.job.run, fleet.job.phase) == (2, "finished") and fleet.submit(1) is None


def test_other_jobs_come_and_go_while_it_waits():
    fleet = repeating(100)
    id = ended(fleet, 1).id
    for name in "abc":
        assert fleet.submit(1, job={"model": {"file": "w.npz", "name": name}}) is None
        fleet.finish()
    assert fleet.state.committed.default_job().id == id
    fleet.wait(lambda: fleet.job.run == 2)


def test_the_archive_keeps_the_last_runs_and_the_disks_do_not_fill():
    fleet, counts = repeating(3), []
    for run in 18, 24:
        ended(fleet, run)
        counts.append([sum(name[:4] == "run-" for name in s.disk.files) for s in fleet.servers])
    record = fleet.state.committed
    states = [JobState.decode(fleet.fetch(run.state)) for run in record.runs]
    assert [job.run for job in states] == list(range(23, 9, -1)) and record.archive is None
    assert fleet.fetch(states[-1].weights) and fleet.fetch(states[-1].history)
    assert counts[0] == counts[1] and max(len(s.disk.files) for s in fleet.servers) < 110


def test_trees_start_afresh_with_other_rows_in_each_round(tmp_path):
    job = tree_job(rounds=9).model_copy(update={"repeat": "20s"})
    fleet = start_job(tmp_path, job, dealt(pumps(), 3))
    first = final_forest(fleet)
    ended(fleet, 2)
    second = final_forest(fleet)
    assert len(second) == 4 and not same_trees(first, second)
    assert {line["outcome"] for line in fleet.history()} == {"committed"}


@pytest.mark.parametrize("seed", range(6))
def test_no_fault_ends_the_series_or_doubles_a_run(seed):
    storm(seed)


def storm(seed):
    fleet = repeating(4, {"secure": {}} if seed % 2 else {}, coordinators=2, seed=seed)
    faults = Faults(fleet, print)
    faults.strike_later(7)
    fleet.world.run(40, lambda: not faults.left and not faults.open)
    faults.mend_all()
    fleet.world.run(5)
    run = ended(fleet, fleet.job.run + 1).run
    assert fleet.command("stop") is None
    fleet.world.run(70)
    record = fleet.state.committed
    earlier = [JobState.decode(fleet.fetch(own.state)).run for own in record.runs]
    assert record.job.run >= run and earlier == list(range(record.job.run - 1, 0, -1))[:14]
    assert held(fleet) == round(100 * record.releases[0].scores["accuracy"]) > 60


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"repeat": "daily"}, 'as in "24h"'),
        ({"repeat": 24}, "repeat is 24"),
        ({"repeat": "0h"}, 'from "1s"'),
        ({"repeat": "1d", "privacy": {"epsilon": 1, "clip": 1}}, "new budget"),
    ],
)
def test_what_cannot_repeat_is_refused(keys, cause):
    with pytest.raises(FedbusError, match=cause):
        job_from({"rounds": 1, "model": {"file": "w.npz"}} | keys)
