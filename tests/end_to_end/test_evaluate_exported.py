"""`fedbus evaluate MODEL.onnx` repeats the final scores of the run that trained the model."""

import numpy as np
import pytest

import fedbus
from fedbus.client.connection import ConnectionOptions
from fedbus.init.options import InitOptions
from fedbus.init.scaffold import init
from fedbus.job.file import read_job
from fedbus.runner.evaluation import evaluate_exported
from tests.end_to_end import harness
from tests.fedbus.test_prediction import seasons


def trained(tmp_path, data, options, template="onnx", **run):
    init(tmp_path / "job", data=data, options=options, template=template)
    job = read_job(tmp_path / "job" / "job.toml").model_dump(exclude_unset=True)
    job |= {"rounds": 9 if template == "trees" else 1, "seed": 7}
    if template == "onnx":
        job["model"]["file"] = str(tmp_path / "job" / "model.onnx")
    return fedbus.run(job, data=data, embedded=True, out=tmp_path / "out", **run)


@pytest.mark.parametrize("template", ["onnx", "trees"])
def test_a_classifier_is_scored_without_its_job(tmp_path, template):
    (data := tmp_path / "data").mkdir()
    for device in range(3):
        x = np.random.default_rng(device).normal(50, 5, size=(300, 2))
        rows = np.c_[x, x[:, 0] > 50]
        np.savetxt(data / f"d{device}.csv", rows, "%.5g", ",", header="a,b,worn", comments="")
    result = trained(tmp_path, data, InitOptions(target="worn"), template)
    command = "evaluate", "out/model.onnx", "--data", "data", "--embedded", "--json"
    (scores,) = harness.json_lines(harness.fedbus(tmp_path, *command).stdout)
    for name in "accuracy", "loss":
        assert scores["metrics"][name] == pytest.approx(result.metrics[name], rel=1e-3)


def test_a_series_is_divided_as_the_run_divided_it(tmp_path):
    data, _ = seasons(tmp_path / "a.csv")
    result = trained(tmp_path, data, InitOptions(target="load", window=12, horizon=3), devices=3)
    model = result.paths["model"]
    scores = evaluate_exported(model, data, ConnectionOptions(), embedded=True)
    assert scores["scored"] == 3
    assert scores["metrics"]["mae"] == pytest.approx(result.metrics["mae"], rel=1e-4)
    with pytest.raises(fedbus.FedbusError, match="may have been trained on"):
        evaluate_exported(model, seasons(data, 1600)[0], ConnectionOptions(), embedded=True)
