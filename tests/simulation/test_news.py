"""Limits on updates stop accidents, and let a device with new data through."""

import copy

import numpy as np
import pytest

from fedbus import Result
from tests.simulation.fleet import Fleet, number
from tests.simulation.test_failures import kill_daemons

CENTRES = 3 * np.eye(3, 6)


def data(device, classes, count=200):
    random = np.random.default_rng(number(device))
    y = random.choice(classes, count)
    return CENTRES[y] + 0.5 * random.normal(size=(count, 6)), y


def probabilities(w, x):
    logits = x @ w.astype(float)
    p = np.exp(logits - logits.max(axis=1, keepdims=True))
    return p / p.sum(axis=1, keepdims=True)


def trained(w, x, y):
    for at in range(0, len(y), 10):
        error = probabilities(w, x[at : at + 10]) - np.eye(3)[y[at : at + 10]]
        w = w - 0.005 * x[at : at + 10].T @ error
    return w


def fleet_of(classes_of, change=lambda device, old, new: new, devices=5):
    def train(weights, task):
        new = trained(weights["w"], *data(task.device, classes_of(task.device)))
        return Result({"w": change(task.device, weights["w"], new)}, 200)

    def evaluate(weights, task):
        x, y = data(task.device, classes_of(task.device))
        right = probabilities(weights["w"], x)[np.arange(len(y)), y]
        return {"loss": -np.log(right + 1e-300).mean(), "examples": len(y)}

    return Fleet(servers=2, devices=devices, train=train, evaluate=evaluate)


def well_trained():
    w = np.zeros((6, 3))
    for _ in range(100):
        w = trained(w, *data("d0", [0, 1]))
    return w.astype(np.float32)


def test_the_one_device_that_sees_a_new_class_is_learned_from_as_by_plain_averaging():
    def classes_of(device):
        return [0, 1, 2] if device == "d3" else [0, 1]

    fleet, w = fleet_of(classes_of), well_trained()
    history = fleet.run(10, {"w": w})
    for _ in range(10):
        w = np.mean([trained(w, *data(d.name, classes_of(d.name))) for d in fleet.devices], axis=0)
    assert not any(line["refused"] or line["scaled"] for line in history)
    np.testing.assert_allclose(fleet.weights()["w"], w, atol=1e-5)
    assert (probabilities(w, data("d9", [2])[0]).argmax(axis=1) == 2).mean() > 0.95


@pytest.mark.parametrize("factor", [10, 1000, 1e6])
@pytest.mark.parametrize("uneven", [False, True])
def test_a_slip_is_no_news_even_if_it_lowers_its_devices_loss(factor, uneven):
    def slip(device, old, new):
        return old + factor * (new - old) if device == "d3" else new

    fleet = fleet_of(lambda d: [number(d) % 3] if uneven else [0, 1, 2], slip, devices=10)
    history = fleet.run(5, {"w": np.zeros((6, 3), np.float32)})
    assert all(list(line["faults"]) == ["d3"] for line in history[: 1 if factor == 10 else 5])
    x, y = data("d99", [0, 1, 2], 2000)
    assert (probabilities(fleet.weights()["w"], x).argmax(axis=1) == y).mean() > 0.98


def test_no_claim_of_news_moves_the_model_by_more_than_its_own_size():
    def train(weights, task):
        return Result({"w": weights["w"] + (50 if task.device == "d0" else 0.01)}, 10)

    def evaluate(weights, task):
        return {"loss": 1e9 / weights["w"][0] if task.device == "d0" else 0.1}

    fleet = Fleet(train=train, evaluate=evaluate)
    [line] = fleet.run(1, {"w": np.ones(4, np.float32)})
    assert line["faults"] == {"d0": "too_large"}


def test_a_device_keeps_to_its_privacy_budget_through_a_restore():
    fleet = Fleet(devices=4)
    job = {"privacy": {"epsilon": 4.0, "clip": 0.5}}
    fleet.start().submit(10, job=job, min_seconds=1)
    fleet.wait(lambda: fleet.job.round == 2)
    fleet.world.run(0.5)
    backup = copy.deepcopy(fleet["s0"].disk)
    fleet.wait(lambda: fleet.job.round == 8)
    kill_daemons(fleet), fleet.operator.kill()
    fleet["d0"].kill()
    fleet["s0"].disk, fleet["c0"].disk.files = backup, {}
    fleet.start().wait(lambda: fleet.state)
    history = fleet.finish()
    models = {f["digest"] for _, topic, f in fleet.watched if f.get("outcome") == "committed"}
    assert 9 <= len(models) <= 10 and len(history) < 10
    assert history[-1]["epsilon"] == 4 and "privacy budget" in fleet.job.notice
