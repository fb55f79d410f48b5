"""A reported metric is what scikit-learn gives on all the held-out data together."""

import msgpack
import numpy as np
import pytest

import fedbus
from fedbus import Result
from fedbus.client.status import describe
from tests.simulation.fleet import Fleet, add_one, number
from tests.simulation.test_versions import rewrite

sklearn = pytest.importorskip("sklearn.metrics")


def classified(classes, sizes=(5, 40, 300, 90)):
    """Each device's labels and logits. Devices differ in size and in their classes."""
    random, data = np.random.default_rng(0), []
    for size in sizes:
        y = random.choice(classes, size, p=random.dirichlet(np.ones(classes)))
        data.append((y, random.normal(size=(size, classes)) + 2 * np.eye(classes)[y]))
    return data


def fleet_with(data, form="logits", **options):
    def evaluate(weights, task):
        y, outputs = data[number(task.device)]
        return fedbus.score(y, **{form: outputs})

    return Fleet(devices=len(data), evaluate=evaluate, **options)


def expected(data):
    y, logits = map(np.concatenate, zip(*data, strict=True))
    guess, odds = logits.argmax(1), np.exp(logits)
    labels = np.union1d(y, guess)
    parts = sklearn.precision_recall_fscore_support(y, guess, zero_division=0)
    metrics = {
        f"{name}_{label}": value
        for name, values in zip(("precision", "recall", "f1"), parts[:3], strict=True)
        for label, value in zip(labels, values, strict=True)
    }
    return metrics | {
        "accuracy": sklearn.accuracy_score(y, guess),
        "loss": -np.log(odds[np.arange(len(y)), y] / odds.sum(1)).mean(),
        "f1": parts[2].mean(),
        "imbalance_ratio": parts[3].max() / parts[3][parts[3] > 0].min(),
    }


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("sizes", [(5, 40, 300, 0, 90), range(10, 30)])
def test_metrics_of_classes_are_pooled_over_devices_and_servers(classes, sizes):
    data = classified(classes, sizes)
    y, logits = map(np.concatenate, zip(*data, strict=True))
    right = expected(data)
    if classes == 2:
        right["auc"] = pytest.approx(sklearn.roc_auc_score(y, logits @ [-1, 1]), abs=0.002)
    fleet = fleet_with(data, servers=2)
    [line] = fleet.run(1)
    for metrics in line["metrics"], fleet.job.scores:
        assert metrics == {n: v if n == "auc" else pytest.approx(v) for n, v in right.items()}
    assert describe(fleet.state)["confusion"] == {
        "classes": [str(label) for label in range(classes)],
        "matrix": sklearn.confusion_matrix(y, logits.argmax(1)).tolist(),
    }


def test_errors_of_values_are_pooled():
    random = np.random.default_rng(0)
    data = [random.normal(size=(2, size, 2)) * [size, 1] for size in (3, 50, 20)]
    y, values = np.concatenate(data, 1)
    [line] = fleet_with(data, "values", servers=2).run(1)
    assert line["metrics"] == pytest.approx(
        {
            "loss": sklearn.mean_squared_error(y, values),
            "mae": sklearn.mean_absolute_error(y, values),
            "rmse": sklearn.root_mean_squared_error(y, values),
        }
    )


def test_a_thousand_classes_are_exact_in_small_messages():
    data, sizes = classified(1000, (2000, 1000)), {"announcement": 0, "state": 0}

    def measure(topic, fields):
        if fields["type"] in sizes:
            sizes[fields["type"]] = max(sizes[fields["type"]], len(msgpack.packb(fields)))

    rewrite(fleet := fleet_with(data), measure)
    [line] = fleet.run(1, job={"stop": {"metric": "precision_777"}})
    right = expected(data)
    assert {"f1", "precision_777"} < line["metrics"].keys()
    assert line["metrics"] == pytest.approx({name: right[name] for name in line["metrics"]})
    assert sizes["announcement"] < 4096 and sizes["state"] < 20_000


def test_with_an_agent_that_sends_only_means_those_count_and_nothing_is_wrong():
    data = classified(2)
    y, logits = data[1]

    def as_of_old(topic, fields):
        if fields["type"] == "announcement" and topic.endswith("/d1"):
            del fields["tally"], fields["held_out"]
            for label in 0, 1:
                found = logits[y == label].argmax(1) == label
                fields["scores"][f"recall_{label}"] = float(found.mean()), len(found)

    rewrite(fleet := fleet_with(data, servers=2), as_of_old)
    [line] = fleet.run(1)
    means = "accuracy", "loss", "recall_0", "recall_1", "imbalance_ratio"
    assert line["metrics"] == pytest.approx({name: expected(data)[name] for name in means})
    assert fleet.job.confusion is None


@pytest.mark.parametrize(
    "tally",
    [
        b"\xc1",
        {"matrix": [[40, 1], [0, 0]]},
        {"matrix": [[41, -1], [0, 0]]},
        {"matrix": [[39, 1], [0]]},
        {"classes": [[20, 20], [20, 20], [21, 0]]},
        {"matrix": [[39, 0], [0, 1]], "histograms": [[b"\1" * 8, [39]], [b"\1" * 7, [1]]]},
        {"squares": [float("nan")]},
    ],
)
def test_a_malformed_tally_is_named_and_costs_no_update(tally):
    def damage(topic, fields):
        if fields["type"] == "announcement" and topic.endswith("/d1"):
            is_raw = isinstance(tally, bytes)
            fields["tally"] = tally if is_raw else msgpack.packb({"examples": 40} | tally)

    data = classified(2)
    rewrite(fleet := fleet_with(data), damage)
    [line] = fleet.run(1)
    assert (line["updates"], line["faults"]) == (4, {"d1": "wrong_tally"})
    right = expected(data)
    assert line["metrics"] == pytest.approx({name: right[name] for name in ("accuracy", "loss")})
    assert "tally of d1 is malformed" in fleet.job.notices[0]


@pytest.mark.parametrize("step", [5, 1e6, np.nan, None])
def test_scores_count_once_whatever_becomes_of_the_update(step):
    def train(weights, task):
        return Result({"w": weights["w"] + (step if task.device == "d2" else 1)}, 10)

    data = classified(3)
    [line] = fleet_with(data, train=train, servers=2).run(1)
    assert "d2" in line["faults"]
    assert line["metrics"] == pytest.approx(expected(data))


def test_a_device_that_announces_a_second_update_is_scored_once():
    announced = []

    def forge(topic, fields):
        """Its first update cannot be fetched, so the server sees the repeat as another."""
        if fields["type"] == "announcement" and topic.endswith("/d2") and "update" in fields:
            if not announced:
                fields.pop("data", None)
                fields["update"]["digest"] = "0" * 32
            announced.append(fields["update"]["digest"])

    data = classified(3)
    rewrite(fleet := fleet_with(data), forge)
    [line] = fleet.run(1)
    assert len(set(announced)) == 2
    assert (line["updates"], line["metrics"]) == (4, pytest.approx(expected(data)))


def test_the_test_file_gets_the_same_metrics():
    [(y, logits)] = data = classified(3, [200])
    fleet = Fleet(servers=0)
    fleet.servers = [fleet.add_server("s0", evaluate=lambda *_: fedbus.score(y, logits=logits))]
    [line] = fleet.run(1)
    assert line["metrics"] == pytest.approx({f"test_{n}": v for n, v in expected(data).items()})
    matrix = sklearn.confusion_matrix(y, logits.argmax(1)).tolist()
    assert describe(fleet.state)["test_confusion"]["matrix"] == matrix


def test_own_numbers_are_weighed_by_the_examples_that_evaluate_states():
    stated = {"d0": {"accuracy": 1, "examples": 10}, "d1": {"accuracy": 0, "examples": 90}}
    [line] = Fleet(devices=2, evaluate=lambda weights, task: stated[task.device]).run(1)
    assert line["metrics"] == {"accuracy": 0.1}


def test_a_device_that_has_not_trained_weighs_as_the_others_do():
    def evaluate(weights, task):
        return {"level": number(task.device)}

    fleet = Fleet(devices=5, servers=2, evaluate=evaluate)
    fleet.run(1, devices=2, over_select=1.0)
    assert len(fleet.trainings) == 2 and fleet.job.scores == {"level": 2}


def test_a_training_metric_does_not_pass_for_a_held_out_one():
    def train(weights, task):
        return Result(add_one(weights, task).weights, 10, {"loss": number(task.device)})

    def evaluate(weights, task):
        return {"loss": 7} if task.device == "d0" else {}

    [line] = Fleet(train=train, evaluate=evaluate).run(1)
    assert line["metrics"] == {"loss": 7, "train_loss": 1.5}


@pytest.mark.parametrize("job", [{}, {"secure": {}}], ids=["plain", "secure"])
@pytest.mark.parametrize("held_out", [None, {}, {"loss": 7}])
def test_history_says_which_metrics_come_from_training(held_out, job):
    def train(weights, task):
        return Result(add_one(weights, task).weights, 10, {"accuracy": 0.5, "train_steps": 3})

    evaluate = None if held_out is None else lambda *_: held_out
    [line] = Fleet(devices=5, servers=2, train=train, evaluate=evaluate).run(1, job=job)
    assert line["metrics"] == pytest.approx({"accuracy": 0.5, "train_steps": 3} | (held_out or {}))
    assert list(line["of_training"]) == ["accuracy"]


def own_names(weights, task):
    return {"loss": number(task.device)} | {f"{task.device}_{n}": n for n in range(50)}


@pytest.mark.parametrize(
    ("evaluate", "job", "said", "kept"),
    [
        (own_names, {}, "more than 128 metrics", 128),
        (lambda weights, task: {}, {}, "no device that took part holds out", 0),
        (lambda weights, task: {"loss": 1}, {"stop": {"metric": "recall_3"}}, "'recall_3'", 1),
    ],
)
def test_missing_metrics_are_said_while_the_job_runs_and_at_its_end(evaluate, job, said, kept):
    fleet = Fleet(servers=2, evaluate=evaluate)
    fleet.start().submit(3, job=job)
    fleet.wait(lambda: fleet.job.round == 1)
    assert said in " ".join(fleet.state.warnings)
    fleet.finish()
    [notice] = fleet.job.notices
    assert said in notice and len(fleet.job.scores) == kept
    assert not kept or "loss" in fleet.job.scores
