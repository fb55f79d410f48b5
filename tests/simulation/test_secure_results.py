"""A secure job ends with the plain job's model and metrics."""

import msgpack
import numpy as np
import pytest

from fedbus import Result
from fedbus.client.status import describe
from fedbus.job.submission import prepare
from fedbus_core.settings.job import Job
from fedbus_edge_client.agent import Agent
from fedbus_edge_client.training.onnx_trainer import OnnxTrainer
from tests.networks import mlp
from tests.simulation import test_metrics as metrics
from tests.simulation.fleet import TOPICS, Fleet, number
from tests.simulation.test_learning import by_the_paper, private
from tests.simulation.test_method import INITIAL, uneven
from tests.simulation.world import Process

SECURE = {"secure": {}}


def both(*arguments, job=(), round=(), **options):
    """The plain fleet and the secure one, each after the same job."""
    fleets = [Fleet(**{"servers": 2, "devices": 5} | options) for _ in range(2)]
    for fleet, masks in zip(fleets, ({}, SECURE), strict=True):
        fleet.run(*arguments, job=dict(job) | masks, **dict(round))
    return fleets


def assert_same_model(plain, secure, size=1.0):
    """`size` is that of the updates."""
    for name, right in plain.weights().items():
        np.testing.assert_allclose(secure.weights()[name], right, rtol=0, atol=1e-6 * size)
    counts = [
        [(x["updates"], x["examples"], x["faults"]) for x in f.history()] for f in (plain, secure)
    ]
    assert counts[0] == counts[1]
    assert set(secure.trainings.values()) == {1}


def steps(size, examples=(1, 40, 700, 30_000, 500_000)):
    """Each device moves each tensor at random, by up to `size(round)`."""

    def train(weights, task):
        random = np.random.default_rng([number(task.device), task.round])
        moved = {
            name: w
            + size(task.round) * random.uniform(0.5, 1, w.shape) * random.choice([-1, 1], w.shape)
            for name, w in weights.items()
        }
        return Result(moved, examples[number(task.device)])

    return train


def test_the_model_is_the_plain_jobs_however_uneven_the_examples():
    weights, examples = {"w": np.zeros(1000, np.float32)}, (1, 2 * 10**6, 10**9)
    assert_same_model(*both(2, weights, devices=3, train=steps(lambda _: 1, examples)))


@pytest.mark.parametrize(
    "sizes", [(1e-12, 1e-12), (1e12, 1e12), (0, 0, 1), (1, 1e3, 1e6), (1, 1e-3, 0), (1e-24,)]
)
def test_updates_of_any_size_are_summed_and_no_device_trains_twice(sizes):
    train = steps(lambda round: sizes[round - 1])
    assert_same_model(*both(len(sizes), {"w": np.zeros(100)}, train=train), max(*sizes, 1e-20))


def test_a_small_update_after_a_large_one_is_as_exact_as_any():
    def train(weights, task):
        name, size = ("a", 1) if task.round == 1 else ("b", 1e-6)
        moved = steps(lambda _: size)({name: weights[name]}, task)
        return Result(weights | moved.weights, moved.examples)

    plain, secure = both(2, {"a": np.zeros(100), "b": np.zeros(100)}, train=train)
    np.testing.assert_allclose(secure.weights()["b"], plain.weights()["b"], rtol=0, atol=1e-12)


TENSORS = {
    "half": np.zeros(5, np.float16),
    "empty": np.zeros((0, 3), np.float32),
    "double": np.zeros((2, 3)),
    "scalar": np.zeros((), np.float32),
    "bn.running_mean": np.zeros(2),
    "bn.running_var": np.array([1e-4, 1e4], np.float32),
    "batches": np.array([2**60]),
    "flags": np.zeros(3, bool),
}


@pytest.mark.parametrize("names", [list(TENSORS), ["bn.running_var", "batches"]])
def test_every_kind_of_tensor_is_averaged_as_in_the_plain_job(names):
    def train(weights, task):
        device = number(task.device)
        moved = {name: w + (1 + device / 7) for name, w in weights.items()}
        moved["bn.running_var"] = weights["bn.running_var"] * (0.5 + device / 20)
        moved["batches"] = weights["batches"] + 100 + device
        return Result(moved, 10 + device)

    plain, secure = both(2, {name: TENSORS[name] for name in names}, train=train)
    for name, right in plain.weights().items():
        if right.dtype.kind == "f":
            np.testing.assert_allclose(secure.weights()[name], right, rtol=1e-6)
        else:
            assert secure.weights()[name].tolist() == right.tolist()
    assert secure.weights()["batches"].tolist() == [2**60 + 204]


@pytest.mark.parametrize("name", ["momentum", "adam"])
def test_an_optimiser_follows_its_formula(name):
    fleet = Fleet(servers=2, devices=6, train=uneven)
    fleet.run(3, INITIAL, job=SECURE | {"aggregate": {"optimizer": name}})
    np.testing.assert_allclose(fleet.weights()["w"], by_the_paper(name, 3), atol=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"job": {"compression": {"download": "int8"}}},
        {"job": {"aggregate": {"clip": 1.5}}},
        {"job": {"aggregate": {"clip": "auto"}}},
        {"round": {"devices": 3, "over_select": 1.0}},
        {"round": {"min_seconds": 20}},
    ],
)
def test_other_settings_mean_what_they_do_in_the_plain_job(settings):
    assert_same_model(*both(3, INITIAL, train=uneven, **settings))


def test_under_privacy_the_device_clips_and_shows_neither_its_norm_nor_its_examples():
    def train(weights, task):
        return Result({"w": weights["w"] + 1000 + number(task.device)}, 777, {"loss": 1.0})

    def note(process, topic, payload):
        if "/update/" in topic and (fields := msgpack.unpackb(payload)).get("examples"):
            masked = fields["masked"]
            shown = [fields.get(name) for name in ("examples", "norms", "held_out", "scores")]
            said.add(repr([*shown, masked.get("bounds"), masked.get("scales")]))

    fleet, said = Fleet(servers=2, devices=5, train=train), set()
    fleet.world.observers.append(note)
    history = fleet.run(2, {"w": np.zeros(40_000, np.float32)}, job=SECURE | private(epsilon=200.0))
    clip = 0.5 * (1 - 1e-4)
    assert said == {repr([1, [clip, 0.0, 0.0], None, {}, {"update/trained": clip}, [1.0] * 3])}
    w, budget = fleet.weights()["w"], fleet.job.budget
    assert w.std() == pytest.approx(2**0.5 * budget.noise * 0.5 / 5, rel=0.02)
    assert w.mean() == pytest.approx(2 * 0.5 / 200, rel=0.15)
    # Each device masks twice in round 1. If that counted twice, none could take part in round 2.
    assert budget.participations == 2 and [line["updates"] for line in history] == [5, 5]
    assert history[-1]["epsilon"] == 200 and fleet.job.scores == {}


@pytest.mark.parametrize("classes", [2, 5, 60])
def test_metrics_of_classes_are_those_of_scikit_learn(classes):
    data = metrics.classified(classes, (5, 40, 300, 0, 90))
    y, logits = map(np.concatenate, zip(*data, strict=True))
    fleet, right = metrics.fleet_with(data, servers=2), metrics.expected(data)
    [line] = fleet.run(1, job=SECURE)
    assert line["metrics"] == pytest.approx({name: right[name] for name in ("accuracy", "loss")})
    scores = dict(fleet.job.scores)
    if classes == 2:
        auc = metrics.sklearn.roc_auc_score(y, logits @ [-1, 1])
        assert scores.pop("auc") == pytest.approx(auc, abs=0.002)
    if classes == 60:
        assert "f1" in scores and scores == pytest.approx({name: right[name] for name in scores})
    else:
        assert scores == pytest.approx(right)
        matrix = metrics.sklearn.confusion_matrix(y, logits.argmax(1)).tolist()
        assert describe(fleet.state)["confusion"]["matrix"] == matrix


@pytest.mark.parametrize(("spread", "known"), [(0.3, True), (0.01, False), (0, True)])
def test_the_auc_is_right_or_left_out_where_scores_crowd(spread, known):
    data = [(y, [0, -4] + spread * logits) for y, logits in metrics.classified(2, [200] * 3)]
    y, logits = map(np.concatenate, zip(*data, strict=True))
    fleet = metrics.fleet_with(data, servers=2)
    fleet.run(1, job=SECURE)
    right = pytest.approx(metrics.sklearn.roc_auc_score(y, logits @ [-1, 1]), abs=0.002)
    assert fleet.job.scores.get("auc") == (right if known else None)
    assert ("AUC is left out" in " ".join(fleet.job.notices)) != known


def test_errors_of_values_are_those_of_scikit_learn():
    random = np.random.default_rng(0)
    data = [random.normal(size=(2, size, 2)) * [size, 1] for size in (3, 50, 20)]
    y, values = np.concatenate(data, 1)
    fleet = metrics.fleet_with(data, "values", servers=2)
    [line] = fleet.run(1, job=SECURE)
    right = {
        "loss": metrics.sklearn.mean_squared_error(y, values),
        "mae": metrics.sklearn.mean_absolute_error(y, values),
        "rmse": metrics.sklearn.root_mean_squared_error(y, values),
    }
    assert line["metrics"] == pytest.approx(right) and fleet.job.scores == pytest.approx(right)


def test_own_metrics_are_the_plain_jobs_unless_too_few_devices_have_them():
    def train(weights, task):
        return Result(
            {"w": weights["w"] + 1}, 10 + number(task.device), {"loss": number(task.device)}
        )

    def evaluate(weights, task):
        device = number(task.device)
        own = {"loss": 1e-9 * device, "size": 1e25 * device} | ({"rare": 1} if device < 2 else {})
        return own | {"examples": 5 + device} if device < 3 else own if device < 6 else {}

    plain, secure = both(2, devices=9, train=train, evaluate=evaluate)
    pairs = zip(plain.history(), secure.history(), strict=True)
    for right, found in [
        *((a["metrics"], b["metrics"]) for a, b in pairs),
        (plain.job.scores, secure.job.scores),
    ]:
        assert right["rare"] == 1
        assert found == pytest.approx(
            {n: v for n, v in right.items() if n != "rare"}, rel=1e-9, abs=0
        )


def test_the_rows_that_training_skipped_are_summed_once_at_the_end():
    def train(weights, task):
        skipped = {"skipped_rows": 7} if task.device in ("d0", "d1") else {}
        return Result({"w": weights["w"] + 1}, 10, skipped)

    fleet = Fleet(servers=2, train=train, evaluate=lambda weights, task: {"loss": 1})
    assert [line["metrics"] for line in fleet.run(2, job=SECURE)] == [{"loss": 1}] * 2
    assert fleet.job.scores == {"loss": 1, "skipped_rows": 14}


def onnx_job(folder, settings, devices=3):
    """Each device has its own file in the folder."""
    fleet, made = Fleet(servers=2, devices=0), prepare(Job.model_validate(settings), folder)

    def device(id):
        def build(disk, random):
            options = {"data": folder / f"{id}.npz", "folder": disk, "random": random}
            return [Agent(id, TOPICS, OnnxTrainer(), **options)]

        return Process(fleet.world, id, build)

    fleet.devices, fleet.manifest = [device(f"d{n}") for n in range(devices)], made.brief.manifest
    fleet.start()
    holders = fleet.choose_holders() if made.brief.job.secure else ()
    brief = made.brief.model_copy(update={"holders": holders})
    fleet.ask(lambda operator, done: operator.submit(brief, made.weights, done))
    fleet.wait(lambda: fleet.state.committed and fleet.state.committed.job)
    fleet.finish()
    return fleet


@pytest.mark.parametrize(
    ("target", "outputs", "model", "metric"),
    [
        (lambda x: {"y": (x[:, 0] > x[:, 1]).astype(int)}, 2, {}, "auc"),
        (lambda x: {"y": x[:, :2] * 2}, 2, {"loss": "mse"}, "rmse"),
        (lambda x: {}, 4, {"autoencoder": True}, "anomaly_threshold"),
    ],
)
def test_an_onnx_job_ends_as_the_plain_one_does(tmp_path, target, outputs, model, metric):
    (tmp_path / "model.onnx").write_bytes(mlp([4, 8, outputs]))
    for device, size in enumerate((100, 200, 400)):
        x = np.random.default_rng(device).normal(size=(size, 4)).astype(np.float32)
        np.savez(tmp_path / f"d{device}.npz", x=x, **target(x))
    settings = {"rounds": 2, "seed": 0, "model": {"file": "model.onnx", **model}}
    plain, secure = (onnx_job(tmp_path, settings | masks) for masks in ({}, SECURE))
    for name, right in plain.weights().items():
        np.testing.assert_allclose(secure.weights()[name], right, rtol=0, atol=1e-6)
    right = {
        n: pytest.approx(v, abs=0.002 if n == "auc" else 1e-5) for n, v in plain.job.scores.items()
    }
    assert metric in right and secure.job.scores == right
    assert (secure.job.confusion, secure.job.held_back) == (plain.job.confusion, None)
