import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest

from fedbus import FedbusError, Task
from fedbus.init.options import InitOptions
from fedbus.init.scaffold import init
from fedbus.job.file import read_job
from fedbus.job.submission import prepare
from fedbus_edge_client.training.onnx_trainer import OnnxTrainer


def learn(told):
    """Trains as one device on the files that the suggested command names, and gives its scores."""
    _, _, job_file, *options = shlex.split(told.splitlines()[-1])
    options = dict(zip(options[::2], options[1::2], strict=True))
    job = read_job(Path(job_file))
    submission = prepare(job, Path(job_file).parent)
    brief, weights = (
        submission.brief,
        submission.brief.manifest.unpack(bytearray(submission.weights)),
    )
    config = job.train.model_dump(exclude={"extra"}) | job.train.extra
    task = Task(1, "device", Path(options["--data"]), config, data_settings=job.data)
    if "--trainer" not in options:
        trainer = OnnxTrainer()
        trainer.train(brief, weights, task)
        return trainer.score(brief, weights, task).metrics(brief.job)
    module = runpy.run_path(options["--trainer"].removesuffix(":train"))
    return module["evaluate"](module["train"](weights, task).weights, task).metrics(job)


@pytest.fixture(params=["onnx", "numpy", "torch"])
def template(request):
    if request.param == "torch":
        pytest.importorskip("torch")
    return request.param


def table(path, header, rows):
    path.write_text(header + "\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))
    return path


def test_a_job_that_is_given_more_rounds_keeps_its_last_learning_rate(tmp_path):
    init(tmp_path, data=None, options=InitOptions(target=None), template="onnx")
    job = read_job(tmp_path / "job.toml")
    first, last, later = (job.train.config(n)["learning_rate"] for n in (1, job.rounds, 500))
    assert first > last == later > first / 5


def test_without_data_there_is_a_sample_that_trains(tmp_path, template):
    told = init(tmp_path / "my job", data=None, options=InitOptions(target=None), template=template)
    assert learn(told)["accuracy"] > 0.9


@pytest.mark.parametrize("unit", [1e-6, 1e5])
def test_quantity_is_learnt_in_any_unit(tmp_path, template, unit):
    x = np.random.default_rng(0).normal(size=(600, 2))
    y = (50 + 3 * x[:, 0] - x[:, 1]) * unit
    data = table(tmp_path / "a.csv", "a,b,power", np.c_[x * [1000, 0.01] + 7, y])
    told = init(tmp_path / "job", data=data, options=InitOptions(target="Power"), template=template)
    assert learn(told)["mae"] < 0.2 * y.std()


def test_a_target_of_small_numbers_is_learnt_beside_one_of_large_numbers(tmp_path):
    x = np.random.default_rng(0).normal(size=(2000, 2))
    data = table(tmp_path / "a.csv", "a,b,rpm,wear", np.c_[x, x * [1000, 0.01]])
    told = init(tmp_path / "job", data=data, options=InitOptions(target="rpm,wear"))
    assert learn(told)["loss"] < 0.05  # the mean of both, each as a share of its variance


def test_windows_with_gaps_are_learnt_by_each_template(tmp_path, template):
    random = np.random.default_rng(0)
    states = np.repeat(random.integers(2, size=12), 100)
    rows = [
        ("" if n % 41 == 0 else round(random.normal(2 * s), 2), s) for n, s in enumerate(states)
    ]
    data = table(tmp_path / "a.csv", "level,state", rows)
    options = InitOptions(target="state", window=6)
    assert (
        learn(init(tmp_path / "job", data=data, options=options, template=template))["accuracy"]
        > 0.9
    )


def test_job_names_measurements_only_and_weighs_rare_classes(tmp_path):
    rows = [
        (f"2026-01-01 10:{n % 60:02}", n, f"note {n}", 10 + n % 2 * 4, 5, "ok" if n % 10 else "bad")
        for n in range(100)
    ]
    data = table(tmp_path / "a.csv", 'when,pump_id,remark,size 5" \\,fixed,state', rows)
    told = init(tmp_path / "job", data=data, options=InitOptions(target="state"), template="onnx")
    job = read_job(tmp_path / "job/job.toml")
    assert job.data.features == ('size 5" \\', "fixed")
    assert (job.data.mean, job.data.scale) == ((12, 5), (2, 1))
    assert (job.data.classes, job.model.class_weights) == (("bad", "ok"), (5, 0.556))
    assert "'when' (holds times), 'pump_id' (holds ids), 'remark' (holds text)" in told
    init(tmp_path / "trees", data=data, options=InitOptions(target="state"), template="trees")
    job = read_job(tmp_path / "trees/job.toml")
    assert (job.model.class_weights, job.trees.learning_rate) == ((1.5, 0.864), 0.11)


def test_nothing_is_overwritten_or_half_written(tmp_path):
    (tmp_path / "model.onnx").write_text("mine")
    with pytest.raises(FedbusError, match=r"already has model\.onnx"):
        init(tmp_path, data=None, options=InitOptions(target=None), template="onnx")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("name", "target", "cause"),
    [
        ("a.csv", None, "--target: 'a', 'state'"),
        ("a.csv", "label", "no column 'label'"),
        ("a.csv", "state", "holds only 'ok'"),
        ("a.csv", "a", "no column of numbers"),
        ("b.csv", "state", "No such file"),
    ],
)
def test_unusable_sample_names_its_cause(tmp_path, name, target, cause):
    table(tmp_path / "a.csv", "a,state", [(1, "ok"), (2, "ok")])
    with pytest.raises(FedbusError, match=cause):
        init(
            tmp_path / "job",
            data=tmp_path / name,
            options=InitOptions(target=target),
            template="onnx",
        )
    assert not (tmp_path / "job").exists()
