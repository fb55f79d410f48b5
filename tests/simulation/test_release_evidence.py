"""The gate compares like with like, and a device that was away is neither harmed nor forgotten."""

import numpy as np
import pytest

import fedbus
from fedbus_core.metrics.scored import Scored
from tests.simulation.fleet import number
from tests.simulation.test_releases import accuracy_is_the_weight, everywhere, fleet_of, held, offer


def by_device(accuracy):
    return lambda weights, task: {
        "accuracy": accuracy(round(float(weights["w"][0]), 2), task.device),
        "examples": 250,
    }


def is_new(weights):
    return weights["w"][0] > 0.8


def away(fleet, *devices):
    for device in devices:
        fleet[device].plugged = False
        fleet[device].kill()
    fleet.world.run(1)


def back(fleet, *devices):
    for device in devices:
        fleet[device].plugged = True
        fleet[device].start()
    fleet.world.run(100)


def error_of(fleet, device):
    return fleet["s0"].machine.roster.devices[device].error


def test_a_model_for_a_hard_tag_is_not_held_to_the_whole_fleets_scores():
    tags = {f"d{n}": ["pump"] for n in range(3)}
    general = by_device(lambda w, device: w if w != 0.1 else 0.6 if device in tags else 0.98)
    fleet = fleet_of(devices=12, tags=tags, evaluate=general)
    offer(fleet, 0.1), offer(fleet, 0.75, tags=["pump"]), offer(fleet, 0.8, tags=["pump"])
    assert held(fleet) == everywhere(fleet, 10) | dict.fromkeys(tags, 80)


def test_the_one_holder_of_a_release_speaks_for_it():
    easy, hard = {0.1: 0.95, 0.2: 0.97, 0.3: 0.99}, {0.1: 0.7, 0.2: 0.7, 0.3: 0.8}
    evaluate = by_device(lambda w, device: (easy if device == "d0" else hard)[w])
    fleet = fleet_of(devices=6, tags={"d0": ["lab"]}, evaluate=evaluate)
    offer(fleet, 0.1), offer(fleet, 0.2, tags=["lab"], min_devices=1), offer(fleet, 0.3)
    assert held(fleet) == everywhere(fleet, 30)


def test_a_device_that_was_away_keeps_the_model_of_its_other_tag():
    both, north = ["pump", "north"], ["north"]
    fleet = fleet_of(tags={"d0": both, "d1": both, "d2": north, "d3": north})
    offer(fleet, 0.5), offer(fleet, 0.95, tags=["pump"])
    away(fleet, "d0", "d1")
    offer(fleet, 0.6, tags=north)
    back(fleet, "d0", "d1")
    assert held(fleet) == {"d0": 95, "d1": 95, "d2": 60, "d3": 60}


def test_a_model_is_held_back_while_the_devices_that_have_a_class_are_away():
    def evaluate(weights, task):
        truth = np.arange(100) % (3 if task.device == "d3" else 2)
        return fedbus.score(truth, logits=np.eye(3)[truth % 2 if is_new(weights) else truth])

    fleet = fleet_of(evaluate=evaluate)
    offer(fleet, 0.5)
    away(fleet, "d3")
    assert "has the class '2'" in offer(fleet, 0.9).held_back
    back(fleet, "d3")
    assert held(fleet) == everywhere(fleet, 50)


def test_a_device_that_missed_an_operators_change_of_classes_gets_the_later_models():
    two, three = ({"data": {"target": "y", "classes": list(labels)}} for labels in ("ab", "abc"))
    fleet = fleet_of()
    offer(fleet, 0.5, job=two)
    away(fleet, "d3")
    assert fleet.release(offer(fleet, 0.8, job=three)) is None
    offer(fleet, 0.9, job=three), offer(fleet, 0.95, job=three)
    assert held(fleet)["d3"] == 50
    back(fleet, "d3")
    assert held(fleet) == everywhere(fleet, 95)


def test_a_release_whose_target_was_not_recorded_is_still_not_replaced_by_another_target():
    fleet = fleet_of()
    fleet.release(offer(fleet, 0.5, when="never", job={"data": {"target": "fault"}}), target="")
    assert "another target" in offer(fleet, 0.9, job={"data": {"target": "door"}}).held_back


@pytest.mark.parametrize("fails", [lambda: {"loss": np.nan, "examples": 9}, lambda: 1 / 0])
def test_a_device_on_which_the_candidate_fails_keeps_its_model_and_is_named(fails):
    def evaluate(weights, task):
        failing = is_new(weights) and task.device == "d3"
        return fails() if failing else accuracy_is_the_weight(weights, task)

    fleet = fleet_of(evaluate=evaluate)
    offer(fleet, 0.5)
    job = offer(fleet, 0.9)
    assert "could not be scored on d3" in job.notices[0]
    away(fleet, "d3"), back(fleet, "d3")
    assert held(fleet) == everywhere(fleet, 90) | {"d3": 50}
    assert error_of(fleet, "d3") == "release_failed_here"
    fleet.release(job), fleet.world.run(1)
    assert held(fleet) == everywhere(fleet, 90) and error_of(fleet, "d3") is None


def test_a_device_that_can_score_no_model_takes_the_fleets_word():
    def evaluate(weights, task):
        return 1 / 0 if task.device == "d3" else accuracy_is_the_weight(weights, task)

    fleet = fleet_of(evaluate=evaluate)
    offer(fleet, 0.5), offer(fleet, 0.9)
    assert held(fleet) == everywhere(fleet, 90)


def test_a_device_that_alone_holds_a_model_back_is_named():
    def evaluate(weights, task):
        errors = (4000.0, 6000.0) if task.device == "d0" else (2.0, 1.0)
        return {"mae": errors[int(is_new(weights))], "examples": 100}

    fleet = fleet_of(evaluate=evaluate)
    offer(fleet, 0.5)
    assert offer(fleet, 0.9).held_back.endswith("The loss is greatest on device d0")


@pytest.mark.parametrize("name", ["r2", "val_accuracy", "mean_IoU", "acc"])
def test_the_usual_metrics_decide_under_any_name(name):
    fleet = fleet_of(evaluate=lambda weights, task: {name: float(weights["w"][0])})
    assert [bool(offer(fleet, a).held_back) for a in (0.5, 0.9, 0.6)] == [False, False, True]


def test_a_metric_of_unknown_direction_decides_once_the_job_gives_its_goal():
    fleet = fleet_of(evaluate=lambda weights, task: {"drift": float(weights["w"][0])})
    offer(fleet, 0.5)
    assert "whether a higher drift is better" in offer(fleet, 0.2).held_back
    assert not offer(fleet, 0.2, job={"stop": {"metric": "drift", "goal": "min"}}).held_back


def test_a_scoring_that_takes_longer_than_a_round_of_training_is_waited_for():
    fleet = fleet_of()
    offer(fleet, 0.7)
    for device in fleet.devices:

        def slow(work, quick=device.work_seconds):
            scores = any(getattr(a, "duty", "") == "score" for a in getattr(work.run, "args", ()))
            return quick(work) + 8 * scores

        device.work_seconds = slow
    fleet.run(5, {"w": np.array([0.85], np.float32)})
    assert fleet.job.held_back is None and fleet.job.scores["accuracy"] == pytest.approx(0.85)


def test_no_claim_of_examples_stops_the_primary():
    fleet = fleet_of(evaluate=lambda weights, task: Scored({"accuracy": (0.9, 1e19)}, None))
    assert offer(fleet, 0.9).held_back is None and held(fleet) == everywhere(fleet, 90)


def test_a_target_of_small_numbers_must_not_collapse_beside_one_of_large_numbers():
    def evaluate(weights, task):
        random = np.random.default_rng(number(task.device))
        y = random.normal(size=(200, 2)) * [1000, 1]
        predicted = y + random.normal(size=y.shape) * [100, 0.05]
        return fedbus.score(y, values=predicted * [1, not is_new(weights)])

    fleet, job = fleet_of(evaluate=evaluate), {"data": {"target": ["rpm", "wear"]}}
    offer(fleet, 0.5, job=job)
    assert offer(fleet, 0.9, job=job).held_back.startswith("its rmse_wear is")
