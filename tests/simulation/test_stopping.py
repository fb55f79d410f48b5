"""No one device ends a job, chooses its best model or sets its anomaly threshold."""

import numpy as np
import pytest

import fedbus
from tests.simulation.fleet import Fleet, number

ROUNDS = 10


def run(others, odd, stop, metric="loss", examples=10):
    """d0 scores the model of round r as `odd(r)`, and four devices as `others(r)`."""

    def evaluate(weights, task):
        round = float(weights["w"][0])
        if task.device == "d0":
            return {metric: odd(round), "examples": examples}
        return {metric: others(round), "examples": 10}

    fleet = Fleet(servers=2, devices=5, evaluate=evaluate)
    history = fleet.run(ROUNDS, job={"stop": {"metric": metric} | stop})
    return fleet, history, fleet.weights()["w"][0]


def falling(round):
    return 1 / (1 + round)


def best_at_five(round):
    return 0.5 + abs(round - 5) / 10


@pytest.mark.parametrize(
    "broken",
    [
        lambda round: 1e4 * (1 + round),
        lambda round: 1e4 / (1 + round),
        lambda round: 1e6 if round > 2 else best_at_five(round),
        lambda round: -1e6 if round == 1 else best_at_five(round),
    ],
)
def test_a_far_off_device_is_named_and_reported_but_decides_nothing(broken):
    fleet, history, best = run(best_at_five, broken, {"patience": 2})
    assert (len(history), best) == (8, 5)
    assert {"d0": "far_off"} in [line["faults"] for line in history]
    pooled = [(4 * best_at_five(round) + broken(round)) / 5 for round in range(8)]
    assert [line["metrics"]["loss"] for line in history] == pytest.approx(pooled)
    assert ("loss of d0 is far" in fleet.job.notices[0]) == (broken(8) > 100)


def test_a_device_that_gets_worse_does_not_end_a_job_that_helps_the_others():
    _, history, _ = run(falling, lambda round: round / 2, {"patience": 2})
    assert len(history) == ROUNDS


def test_a_device_that_claims_a_billion_examples_does_not_choose_the_model():
    _, _, best = run(best_at_five, lambda round: 1 + round / 100, {}, examples=10**9)
    assert best == 5


@pytest.mark.parametrize(
    "rare",
    [
        lambda round: 3 - round / 5,  # it learns a new class, and is far off all along
        lambda round: 3 / (1 + round) ** 2,
        lambda round: 0.4 if round > 6 else 0.01,  # its class is forgotten
    ],
)
@pytest.mark.parametrize("drift", [0.001, -0.001])
def test_an_honest_rare_device_has_its_say(rare, drift):
    def others(round):
        return 0.05 + drift * round

    _, _, best = run(others, rare, {})
    assert best == min(range(ROUNDS + 1), key=lambda round: 4 * others(round) + rare(round))


@pytest.mark.parametrize(("odd", "examples"), [(1.0, 150), (95.0, 10), (1.0, 10**9)])
def test_a_target_is_not_met_by_one_device(odd, examples):
    _, history, _ = run(lambda r: r / 10, lambda r: odd, {"target": 0.65}, "accuracy", examples)
    assert len(history) == 8


def test_a_target_for_f1_is_not_met_by_one_device():
    def evaluate(weights, task):
        y = np.arange(1000 if task.device == "d0" else 10) % 2
        knows = task.device == "d0" or weights["w"][0] >= 3
        return fedbus.score(y, probabilities=y if knows else 1 - y)

    history = Fleet(evaluate=evaluate).run(ROUNDS, job={"stop": {"metric": "f1", "target": 0.9}})
    assert history[0]["metrics"]["f1"] > 0.9 and len(history) == 4


@pytest.mark.parametrize("stop", [{"patience": 2}, {"target": 0.55}])
def test_a_broken_device_does_not_decide_by_rmse(stop):
    def evaluate(weights, task):
        round = float(weights["w"][0])
        error = 1e4 * (1 + round) if task.device == "d0" else best_at_five(round)
        return fedbus.score([0, 0], values=[error, -error])

    fleet = Fleet(servers=2, evaluate=evaluate)
    history = fleet.run(ROUNDS, job={"stop": {"metric": "rmse"} | stop})
    assert (len(history), fleet.weights()["w"][0]) == (8 if "patience" in stop else 6, 5)


def test_the_result_has_the_confusion_matrix_of_the_best_model():
    def evaluate(weights, task):
        return fedbus.score([0, 1], probabilities=[0, 1] if weights["w"][0] == 2 else [1, 1])

    fleet = Fleet(servers=2, evaluate=evaluate)
    fleet.run(5, job={"stop": {"metric": "f1"}})
    assert (fleet.job.scores["f1"], fleet.job.confusion.matrix) == (1, ((4, 0), (0, 4)))


@pytest.mark.parametrize(
    ("thresholds", "sound"), [([0.2, 0.3, 0.5, 0.4], 4), ([0.2, 0.3, 0.5, 2e4], 3), ([0.3, 2e4], 1)]
)
def test_the_anomaly_threshold_is_that_of_the_sound_devices(thresholds, sound):
    def evaluate(weights, task):
        at = number(task.device)
        return {"anomaly_threshold": thresholds[at], "examples": 10 + at}

    fleet = Fleet(servers=2, devices=len(thresholds), evaluate=evaluate)
    [line] = fleet.run(1)
    right = np.average(thresholds[:sound], weights=10 + np.arange(sound))
    assert fleet.job.scores["anomaly_threshold"] == pytest.approx(right)
    assert line["faults"] == {f"d{at}": "far_off" for at in range(sound, len(thresholds))}
