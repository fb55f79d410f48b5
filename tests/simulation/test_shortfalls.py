"""Losses that are each within the noise do not add up over a chain of releases."""

import numpy as np
import pytest

from fedbus_core.metrics.comparison import DEVIATIONS
from fedbus_fl_server.aggregation.comparisons import Margin, Worse
from fedbus_fl_server.kinds import shortfalls
from tests.simulation.test_releases import everywhere, fleet_of, held, offer


def released(fleet, accuracies, **options):
    return [not offer(fleet, accuracy, **options).held_back for accuracy in accuracies]


@pytest.mark.parametrize("job", [{}, {"secure": {}}])
def test_separate_jobs_lose_no_more_together_than_one_may(job):
    """On 1,000 examples at about 90%, the noise explains 2.4 to 2.6 points."""
    fleet = fleet_of(servers=2, devices=4)
    assert released(fleet, [0.9, 0.89, 0.88, 0.87], job=job) == [True, True, True, False]
    assert "itself lost" in fleet.job.held_back and held(fleet) == everywhere(fleet, 88)
    assert released(fleet, [0.88, 0.87, 0.89, 0.88], job=job) == [True, False, True, True]


def test_an_operators_release_starts_afresh_and_another_model_has_its_own_chain():
    fleet = fleet_of(devices=4)
    assert released(fleet, [0.9, 0.88, 0.86]) == [True, True, False]
    assert fleet.release(fleet.job) is None
    fleet.world.run(1)
    assert released(fleet, [0.84]) == [True]
    assert released(fleet, [0.9, 0.88], name="other") == [True, True]
    assert released(fleet, [0.82]) == [False]


def test_losses_by_recorded_scores_do_not_add_up():
    """The devices lose the weights of their release, so none can compare."""
    fleet, outcomes = fleet_of(devices=4), []
    for accuracy in 0.9, 0.88, 0.86:
        outcomes += released(fleet, [accuracy])
        for device in fleet.devices:
            device.disk.files.pop("held-model", None)
    assert outcomes == [True, True, False]


@pytest.mark.parametrize("job", [{}, {"secure": {}}])
def test_a_class_cannot_fade_away_in_small_steps(job):
    def evaluate(weights, task):
        return {"accuracy": 0.9, "recall_0": 0.9, "recall_1": float(weights["w"][0])}

    fleet = fleet_of(servers=2, devices=4, evaluate=evaluate)
    assert released(fleet, [0.95, 0.75, 0.55, 0.35], job=job) == [True, True, True, False]
    assert "recall_1" in fleet.job.held_back


def margin(loss, allowed):
    return [Margin(Worse("accuracy", 0.9, 0.9 - loss), loss, allowed)]


def test_equal_models_are_seldom_held_to_the_score_of_the_luckiest():
    """The scores of 200 chains of 50 models vary just as much as the gate takes them to."""
    allowed, held_back = DEVIATIONS * np.sqrt(2), 0
    for last, *scores in np.random.default_rng(0).normal(size=(200, 51)):
        carried, best = {}, last
        for score in scores:
            margins = margin(last - score, allowed)
            if margins[0].worse() or shortfalls.exceeded(carried, margins):
                held_back += 1
            else:
                carried, last, best = shortfalls.added(carried, margins), score, max(best, score)
                assert best - score <= 1.5 * allowed
    assert held_back / 10_000 < 0.015


def test_a_loss_that_a_small_scoring_let_through_does_not_block_later_models():
    carried = shortfalls.added({}, margin(0.08, 0.12))
    assert not shortfalls.exceeded(carried, margin(0.01, 0.02))
    assert shortfalls.exceeded(shortfalls.added(carried, margin(0.035, 0.04)), margin(0.01, 0.02))


def test_accuracy_that_was_traded_for_a_rare_class_is_no_shortfall():
    carried = shortfalls.added({}, margin(0.01, 0.02))
    assert not shortfalls.exceeded(carried, margin(0.08, 0.02))
    assert shortfalls.added(carried, margin(0.08, 0.02)) == {}
