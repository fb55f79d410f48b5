from functools import cache

import numpy as np
import pytest

import fedbus
from fedbus_core.settings.job import Job
from fedbus_edge_client.training.custom_trainer import CustomTrainer

JOB = Job(rounds=1, model={"file": "w.npz"})


@pytest.mark.parametrize("keep", [lambda load: load, cache])
def test_scores_are_weighed_by_what_load_data_handed_out(tmp_path, keep):
    load = keep(lambda path: fedbus.load_data(path, JOB.data, held_out=True))
    trainer = CustomTrainer(None, lambda weights, task: {"mean": load(task.data).x.mean()})
    for held in 10, 90:
        np.savez(tmp_path / f"{held}.npz", x=np.zeros((500, 1)), x_holdout=np.ones((held, 1)))
    for held in 10, 90, 10:
        scored = trainer.score(None, {}, fedbus.Task(1, f"d{held}", tmp_path / f"{held}.npz", {}))
        assert (scored.examples, scored.scores) == (held, {"mean": (1, held)})


def test_each_form_of_a_classifiers_outputs_gives_the_same_scores():
    y, odds = np.array([0, 1, 1, 0, 1]), np.array([-2, 3, -1, 0.5, 0.2])
    p = 1 / (1 + np.exp(-odds))
    plain = fedbus.score(y, logits=odds, extra={"own": 2}).metrics(JOB)
    assert (plain["accuracy"], plain["auc"], plain["own"]) == pytest.approx((3 / 5, 4 / 6, 2))
    for form in (
        {"logits": np.c_[odds, 2 * odds]},
        {"probabilities": np.c_[1 - p, p]},
        {"probabilities": p},
    ):
        assert fedbus.score(y, **form, extra={"own": 2}).metrics(JOB) == pytest.approx(plain)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "one of logits="),
        ({"logits": [1, 2, 3]}, "shape"),
        ({"logits": [1, 2]}, "a class from 0 to 1"),
        ({"probabilities": [0.5, 2]}, "from 0 to 1. Give other"),
        ({"values": [[1, 2], [3, 4]]}, "2 numbers"),
        ({"values": [1, np.nan]}, "not finite"),
        ({"values": [1, 2], "extra": {"rmse": 1}}, "another name"),
    ],
)
def test_score_says_what_it_cannot_take(arguments, cause):
    with pytest.raises(fedbus.FedbusError, match=cause):
        fedbus.score([0, 2], **arguments)
