"""The exported file, on plain onnxruntime, against the sums that devices train on."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from fedbus.job.file import job_from
from fedbus.job.submission import prepare
from fedbus_core.brief import Brief
from fedbus_core.trees.columns import Columns
from fedbus_core.trees.forest import Forest
from fedbus_edge_client.trees.rows import BinnedRows
from fedbus_edge_client.trees.summaries import summarise
from tests.simulation.statistics import csv_text
from tests.trees.jobs import (
    FEATURES,
    TASKS,
    arrays_of,
    examples_in,
    grown,
    pumps,
    run_onnx,
    tree_job,
)

FORECAST = {"window": 6, "horizon": 2, "stride": 1, "target": ["pressure", "steps"]}
FORECAST |= {"target_mean": [1010, 1.5], "target_std": [5, 1.1]}
CASES = [
    *((task, {}) for task in TASKS),
    ("classes", {"window": 5, "stride": 1}),
    ("two classes", {"window": 1}),
    ("two classes", {"window": 3, "stride": 1, "features": ["mode"]}),
    ("numbers", FORECAST),
]


def trained(folder, job, table, rounds):
    (path := folder / "d.csv").write_text(csv_text(table))
    first = prepare(job, Path())
    data = examples_in(path, first.brief)
    return first.brief, grown(first.brief, first.weights, data.train, rounds), data


@pytest.mark.parametrize(("task", "keys"), CASES)
def test_the_file_gives_what_devices_have_trained(tmp_path, task, keys):
    table = pumps()
    table["mode"][::17] = ""
    table["flow"][100:106] = np.nan  # a whole window
    job = tree_job(task, data=keys)
    brief, model, data = trained(tmp_path, job, table, 31)  # which ends within a tree
    onnx.checker.check_model(file := brief.onnx_file(model, {}), full_check=True)
    x, y = arrays_of(data.train)
    rows = BinnedRows(data.train, job, Forest.decode(model))
    expected = rows.outputs if job.data.classes else rows.outputs + (y - rows.y)
    found = run_onnx(file, x)[:, -expected.shape[1] :]
    assert expected.std(0).all()
    assert (np.abs(found - expected) <= 1e-4 * expected.std(0) + 1e-6 * np.abs(expected)).all()


@pytest.mark.parametrize("rounds", [0, 3, 5])
def test_a_forest_without_trees_is_a_model_too(tmp_path, rounds):
    brief, model, data = trained(tmp_path, tree_job(), pumps(), rounds)
    assert not run_onnx(brief.onnx_file(model, {}), arrays_of(data.train)[0]).any()


@pytest.mark.parametrize(("keys", "has_gaps"), [({}, True), ({"gaps": "skip"}, False)])
def test_a_job_file_that_names_the_file_scores_rows_with_gaps_too(tmp_path, keys, has_gaps):
    brief, model, _ = trained(tmp_path, tree_job(), pumps(), 8)
    (tmp_path / "trees.onnx").write_bytes(brief.onnx_file(model, {}))
    data = FEATURES | TASKS["classes"]["data"] | keys
    job = job_from({"rounds": 1, "model": {"file": "trees.onnx"}, "data": data})
    sent = Brief.decode(prepare(job, tmp_path, to_train=False).brief.encode())
    x, _ = arrays_of(examples_in(tmp_path / "d.csv", sent).held_out)
    assert np.isnan(x).any() == has_gaps


def test_summaries_are_those_of_the_readings_that_are_there():
    random = np.random.default_rng(0)
    windows = random.normal(1e4, 1, (50, 1, 9)).astype(np.float32)
    windows[:, :, 2:][random.random((50, 1, 7)) < 0.3] = np.nan
    found, _ = summarise(windows, Columns(("a",), (0,), 9, ()))
    for row, window in zip(found, windows[:, 0].astype(float), strict=True):
        at = np.flatnonzero(~np.isnan(window))
        own, step = window[at], np.nanmean(np.abs(np.diff(window)))
        slope = np.polyfit(at, own, 1)[0]
        assert np.allclose(row, [own.mean(), own.std(), own.min(), own.max(), own[-1], slope, step])


def test_gaps_categories_and_a_sensor_far_from_zero_are_learnt(tmp_path):
    brief, model, data = trained(tmp_path, tree_job(), pumps(3000), 80)
    x, y = arrays_of(data.held_out)
    file = brief.onnx_file(model, {})
    assert (run_onnx(file, x).argmax(1) == y).mean() > 0.98
    metadata = {entry.key: entry.value for entry in onnx.load_from_string(file).metadata_props}
    shares = json.loads(metadata["feature_importances"])
    assert shares.keys() == set(FEATURES["features"]) and sum(shares.values()) == pytest.approx(
        1, 1e-3
    )
    assert shares.pop("steps") < 0.02 < min(shares.values())  # it has no bearing on the state


def test_targets_of_very_different_sizes_are_both_learnt(tmp_path):
    brief, model, data = trained(tmp_path, tree_job("numbers"), pumps(3000), 150)
    x, y = arrays_of(data.held_out)
    assert ((run_onnx(brief.onnx_file(model, {}), x) - y).std(0) < 0.2 * y.std(0)).all()


def test_a_forecast_follows_a_level_that_it_has_never_seen(tmp_path):
    hours = np.arange(2000)
    table = {"load": 0.05 * hours + 3 * np.sin(hours * np.pi / 6)}
    keys = {"features": ["load"], "categories": {}, "target": "load", "window": 12, "horizon": 3}
    keys |= {
        "target_mean": [float(table["load"].mean())],
        "target_std": [float(table["load"].std())],
    }
    brief, model, _ = trained(tmp_path, tree_job("numbers", data=keys | {"stride": 1}), table, 100)
    later = table["load"][:15] + 5000
    forecast = run_onnx(brief.onnx_file(model, {}), later[None, None, :12].astype(np.float32))
    assert abs(forecast.item() - later[14]) < 0.3 < abs(later[11] - later[14])


def test_class_weights_raise_the_recall_of_a_rare_class(tmp_path):
    random = np.random.default_rng(0)
    is_rare = random.random(6000) < 0.03
    table = {"flow": random.normal(1.5 * is_rare), "alarm": np.where(is_rare, "yes", "no")}
    recalls = []
    for weights in {"yes": 1}, {"yes": 30}:
        keys = {"features": ["flow"], "categories": {}}
        job = tree_job(
            "two classes", data=keys, model={"class_weights": weights}, trees={"depth": 2}
        )
        brief, model, data = trained(tmp_path, job, table, 30)
        x, y = arrays_of(data.train)
        recalls.append(run_onnx(brief.onnx_file(model, {}), x).argmax(1)[y == 1].mean())
    assert recalls[0] < 0.2 and recalls[1] > 0.65
