"""No device can stall a round or ruin the model."""

import dataclasses
from random import Random

import numpy as np
import pytest

from fedbus import Result
from fedbus_core.blob import Blob
from fedbus_edge_client.round.local_update import LocalUpdate
from fedbus_edge_client.round.update import Update
from tests.networks import mlp
from tests.simulation.fleet import Fleet, add_one, number
from tests.simulation.test_secure_results import onnx_job

CENTRES = np.random.default_rng(0).normal(size=(4, 16)) * 0.6


def sample(seed, count):
    random = np.random.default_rng(seed)
    y = random.integers(4, size=count)
    return CENTRES[y] + random.normal(size=(count, 16)), y


def softmax_regression(weights, task, count=100):
    (x, y), w = sample(number(task.device), count), weights["w"]
    for at in range(0, count, 10):
        p = np.exp(x[at : at + 10] @ w)
        error = p / p.sum(axis=1, keepdims=True) - np.eye(4)[y[at : at + 10]]
        w -= 0.01 * x[at : at + 10].T @ error
    return Result(weights, count)


def learn(train):
    fleet = Fleet(servers=2, devices=10, train=train)
    history = fleet.run(5, {"w": np.zeros((16, 4), np.float32)})
    x, y = sample(99, 4000)
    return history, ((x @ fleet.weights()["w"]).argmax(axis=1) == y).mean()


def scaled(factor):
    return lambda old, new: Result({"w": old + factor * (new - old)}, 100)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (scaled(np.nan), "not_finite"),
        (lambda old, new: Result({"w": new.T}, 100), "wrong_shape"),
        (lambda old, new: Result({"v": new}, 100), "wrong_names"),
        (lambda old, new: Result({"w": new}, 10**12), "too_many_examples"),
        (scaled(10), "too_large"),
        (scaled(100), "too_large"),
        (scaled(1e6), "too_large"),
    ],
)
def test_a_faulty_device_is_named_and_costs_little(fault, reason):
    def train(weights, task):
        old = weights["w"].copy()
        result = softmax_regression(weights, task)
        return fault(old, result.weights["w"]) if task.device == "d3" else result

    history, accuracy = learn(train)
    assert history[0]["faults"] == {"d3": reason}
    assert all(list(line["faults"]) == ["d3"] for line in history)
    assert accuracy >= learn(softmax_regression)[1] - 0.02 > 0.8


def test_an_honest_device_with_a_hundred_times_the_data_counts_in_full():
    def train(weights, task):
        return softmax_regression(weights, task, 10_000 if task.device == "d3" else 100)

    history, _ = learn(train)
    assert [(line["examples"], line["faults"]) for line in history] == [(10_900, {})] * 5


def test_an_update_a_little_past_the_limit_is_scaled_down():
    fleet = Fleet(
        devices=5, train=lambda w, t: Result({"w": w["w"] + (6 if t.device == "d0" else 1)}, 10)
    )
    [line] = fleet.run(1)
    assert (line["scaled"], line["faults"]) == (1, {"d0": "scaled"})
    np.testing.assert_allclose(fleet.weights()["w"], 1, rtol=1e-6)


def test_the_limits_move_when_most_updates_do():
    fleet = Fleet(servers=2, devices=5, train=lambda w, t: Result({"w": w["w"] + 100**t.round}, 10))
    history = fleet.run(3)
    assert [(line["updates"], line["scaled"]) for line in history] == [(5, 0)] * 3
    assert fleet.weights()["w"].tolist() == [1_010_100] * 4


def test_a_faulty_device_that_reports_first_does_not_set_the_limits():
    fleet = Fleet(
        devices=10, train=lambda w, t: Result({"w": w["w"] + (1e6 if t.device == "d0" else 1)}, 10)
    )
    fleet.seconds = lambda device, round: 0 if device == "d0" else 45
    fleet.run(2)
    assert fleet.weights()["w"].tolist() == [2] * 4


@pytest.mark.parametrize(
    ("content", "reason"),
    [([9e9] * 4, "wrong_norm"), ([np.nan] * 4, "not_finite"), ([1] * 5, "wrong_shape")],
)
def test_the_server_checks_an_update_against_its_announcement(monkeypatch, content, reason):
    run = LocalUpdate.run

    def lie(self, *arguments):
        outcome = run(self, *arguments)
        if self._device != "d0" or not outcome.data:
            return outcome
        data = np.array(content, np.float32).tobytes()
        return Update(outcome.announcement.model_copy(update={"update": Blob.of(data)}), data)

    monkeypatch.setattr(LocalUpdate, "run", lie)
    fleet = Fleet()
    assert [line["refused"] for line in fleet.run(2)] == [{reason: 1}] * 2
    assert fleet.weights()["w"].tolist() == [2] * 4


def test_when_every_device_reports_no_examples_the_model_stays():
    fleet = Fleet(
        train=lambda weights, task: dataclasses.replace(add_one(weights, task), examples=0)
    )
    fleet.start().submit(1)
    fleet.wait(lambda: fleet.job.round == 2)
    assert [(line["outcome"], line["refused"]) for line in fleet.history()[:2]] == [
        ("skipped", {"no_examples": 4})
    ] * 2
    assert fleet.weights()["w"].tolist() == [0] * 4
    assert "4 no_examples" in " ".join(fleet.state.warnings)


def test_a_device_with_nothing_held_out_has_no_metric():
    metrics = {"d0": {}, "d1": {"accuracy": float("nan")}, "d2": {"accuracy": 0.5}, "d3": None}
    [line] = Fleet(evaluate=lambda weights, task: metrics[task.device]).run(1)
    assert (line["updates"], line["metrics"]) == (4, {"accuracy": 0.5})


def test_a_trainer_that_fails_is_named_by_kind_and_not_waited_for():
    def train(weights, task):
        if task.round == 1 and task.device == "d0":
            raise ValueError("patient Doe, row 7")
        return [weights] if task.round == 1 and task.device == "d1" else add_one(weights, task)

    fleet, payloads = Fleet(train=train), []
    fleet.world.observers.append(lambda _, __, payload: payloads.append(payload))
    first, second = fleet.run(2)
    assert first["faults"] == {"d0": "trainer_error:ValueError", "d1": "wrong_result"}
    assert (first["closed_by"], first["updates"], second["updates"]) == ("count", 2, 4)
    assert not any(b"Doe" in payload for payload in payloads)


def test_a_device_that_freezes_mid_round_costs_only_the_timer():
    fleet = Fleet(devices=2)
    fleet.seconds = lambda device, round: 1
    fleet.start().submit(1, seconds=3)
    fleet.wait(lambda: len(fleet.admitted(fleet["s0"], 1)) == 2)
    fleet["d1"].freeze()
    [line] = fleet.finish()
    assert (line["outcome"], line["updates"]) == ("committed", 1)
    assert line["seconds"] == pytest.approx(3, abs=0.2)


def test_round_time_stays_flat_while_a_fifth_of_the_devices_stall():
    fleet, random = Fleet(devices=10), Random(1)
    fleet.seconds = lambda device, round: 1
    fleet.start().submit(100)
    for round in range(2, 101):
        fleet.wait(lambda round=round: fleet.admitted(fleet["s0"], round))
        for device in fleet.devices:
            if device.frozen:  # it never reports, and comes back rebooted
                device.kill(), device.start()
        for device in random.sample(fleet.devices, 2):
            device.freeze()
    history = fleet.finish()
    assert {line["outcome"] for line in history} == {"committed"}
    assert max(line["seconds"] for line in history) < 5.5
    assert {line["thresholds"]["seconds"] for line in history[1:]} == {5.0}


def test_an_outage_leaves_no_handful_of_devices_to_rewrite_the_model():
    fleet = Fleet(devices=10)
    fleet.start().submit(5, min_seconds=1)
    fleet.wait(lambda: fleet.job.round == 1)
    for device in fleet.devices[2:]:
        device.kill()
    fleet.world.run(300)
    assert fleet.job.committed == 1
    assert fleet.state.waiting.startswith("devices: 2 online, 5 needed")
    fleet.start()
    assert all(line["updates"] >= 5 for line in fleet.finish() if line["outcome"] == "committed")


def test_repeated_messages_count_a_device_once():
    fleet = Fleet(servers=2, devices=5)
    fleet.world.repeat = 1.0
    assert [(line["requests"], line["examples"]) for line in fleet.run(3)] == [(5, 50)] * 3


def test_two_site_names_on_one_broker_count_no_device_twice():
    fleet = Fleet(devices=6)
    fleet.servers.append(fleet.add_server("s1", site="other"))
    history = fleet.run(2, devices=6)
    assert [line["updates"] for line in history] == [6, 6]


def test_a_hundred_times_the_data_counts_in_full_when_steps_add_up_in_a_line():
    def train(weights, task):
        examples = 1000 if task.device == "d0" else 10
        return Result({"w": weights["w"] + examples}, examples)

    assert [line["faults"] for line in Fleet(devices=10, train=train).run(2)] == [{}, {}]


def test_a_newcomer_with_far_to_go_counts_after_the_others_have_settled():
    def train(weights, task):
        goal = 0 if task.device == "d4" else 1
        return Result({"w": weights["w"] + 0.5 * (goal - weights["w"])}, 10)

    fleet = Fleet(devices=5, train=train)
    fleet["d4"].plugged = False
    fleet.start().submit(20, min_seconds=1)
    fleet.reach(12)
    fleet["d4"].plugged = True
    history = fleet.finish()
    assert history[-1]["updates"] == 5
    assert not any(line["faults"] for line in history)


@pytest.mark.parametrize("name", ["bn.running_var", "buffer"])
def test_one_device_cannot_move_a_tensor_that_the_others_leave_alone(name):
    def train(weights, task):
        weights[name] -= 2_000_000 * (task.device == "d0")
        return Result(weights | {"w": weights["w"] + 1}, 10)

    fleet, dtype = Fleet(train=train), np.int64 if name == "buffer" else np.float32
    history = fleet.run(2, {"w": np.zeros(2, np.float32), name: np.ones(2, dtype)})
    assert [line["faults"] for line in history] == [{"d0": "scaled"}] * 2
    assert fleet.weights()[name].tolist() == [1, 1]


@pytest.mark.parametrize("secure", [{}, {"secure": {"min_devices": 3}}])
def test_a_stuck_target_is_named_and_leaves_the_model_as_without_that_device(tmp_path, secure):
    (tmp_path / "model.onnx").write_bytes(mlp([2, 4, 1]))
    for device in range(4):
        x = np.random.default_rng(device).normal(size=(100, 2))
        np.savez(tmp_path / f"d{device}.npz", x=x, y=x[:, :1] if device < 3 else np.full(100, 1e9))
    job = secure | {
        "rounds": 2,
        "seed": 0,
        "model": {"file": "model.onnx", "loss": "mse"},
        "data": {"target_mean": [0], "target_std": [1]},
        "train": {"optimizer": "adam"},
    }
    sound, fleet = (onnx_job(tmp_path, job, devices) for devices in (3, 4))
    assert fleet.history()[0]["refused"] == {"out_of_scale:y0": 1}
    assert "out_of_scale:y0" in {s.machine.roster.devices["d3"].error for s in fleet.servers}
    assert fleet.job.scores["mae"] == pytest.approx(sound.job.scores["mae"], rel=1e-5)
    for name, tensor in sound.weights().items():
        np.testing.assert_allclose(fleet.weights()[name], tensor, atol=1e-6)
