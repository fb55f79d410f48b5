"""From a sample through `init` and training to `predict`, on one device and without a network."""

import json
import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import pytest

import fedbus
from fedbus.init.options import InitOptions
from fedbus.init.scaffold import init
from fedbus.job.file import job_from, read_job
from fedbus.job.model_files import write_model
from fedbus.job.submission import prepare
from fedbus_core.onnx.usage import USAGE
from fedbus_edge_client.data.source import DataSource
from fedbus_edge_client.training.onnx_steps import score_examples, train_examples
from tests.edge_client.data.logs import FORMATS, write
from tests.networks import mlp

pytestmark = pytest.mark.filterwarnings("ignore:.*Skipped .*gap")


def trained(folder, data, epochs=3, **options):
    """The exported model, its weights, and its scores on the held-out examples."""
    init(folder, data=data, options=InitOptions(**options))
    job = read_job(folder / "job.toml")
    submission = prepare(job, folder)
    brief, packed = submission.brief, bytearray(submission.weights)
    weights, dataset = (
        brief.manifest.unpack(packed),
        DataSource(data, job.data, brief.plan.example).load(),
    )
    train_examples(
        brief, weights, dataset.train, job.train.model_copy(update={"epochs": epochs}), 0
    )
    write_model(folder / "out.onnx", brief, packed, {})
    return folder / "out.onnx", packed, score_examples(brief, weights, dataset.held_out)


def pumps(count=900):
    """A fault shows in the heat for the mode, or in a sensor that drops out."""
    random = np.random.default_rng(0)
    for n in range(count):
        mode, is_hot, is_silent = random.integers(3), *(random.random(2) < 0.2)
        heat = round(40 + 20 * (mode == 1) + 20 * is_hot + random.normal(), 2)
        shake = None if is_silent else round(random.normal(), 2)
        yield (
            n,
            ["idle", "boost", "run"][mode],
            heat,
            shake,
            "fault" if is_hot or is_silent else "ok",
        )


NAMES = ["record", "mode", "heat", "shake", "state"]


def test_same_table_in_each_format_trains_the_same_model(tmp_path):
    paths = [write(tmp_path / f"a.{ending}", NAMES, list(pumps(200))) for ending in FORMATS]
    models = {bytes(trained(tmp_path / f"{p.name}-job", p, 1, target="state")[1]) for p in paths}
    assert len(models) == 1


def test_model_sees_categories_and_gaps_in_a_file_without_labels(tmp_path):
    rows = list(pumps())
    model, _, _ = trained(
        tmp_path, write(tmp_path / "a.csv", NAMES, rows[:700]), 10, target="state"
    )
    new = write(tmp_path / "b.jsonl", NAMES[3:0:-1], [row[3:0:-1] for row in rows[700:]])
    lines = fedbus.predict(model, new)
    assert [line["line"] for line in lines] == list(range(1, 201))
    assert (
        np.mean([a["prediction"] == b[-1] for a, b in zip(lines, rows[700:], strict=True)]) > 0.97
    )

    command = [sys.executable, "-m", "fedbus", "predict", model, "--data", new, "--json"]
    printed = subprocess.run(command, capture_output=True, check=True, timeout=60).stdout
    assert list(map(json.loads, printed.splitlines())) == lines


def test_mixed_folder_gives_the_predictions_of_the_files_that_fit(tmp_path):
    data, rows = tmp_path / "data", list(pumps(200))
    for name in "pump", "old", "fan":
        (data / name).mkdir(parents=True)
    own = write(data / "pump/a.csv", NAMES, rows)
    other = write(data / "old/a.csv", NAMES, rows[:50])
    write(data / "fan/a.csv", ["rpm", "amps"], [(n, n / 7) for n in range(3000)])
    model, _, _ = trained(tmp_path / "job", data, 1, target="state", files=("pump/*",))

    def files(path, **options):
        return Counter(line.get("file") for line in fedbus.predict(model, path, **options))

    assert files(data) == files(data / "pump") == {str(own): 200}
    assert list(files(data, held_out=True)) == [str(own)]
    assert files(other) == {None: 50}
    own.unlink()
    with pytest.warns(UserWarning, match="Passed over.*fan"):
        assert files(data) == {str(other): 50}


def seasons(path, count=1500):
    random, hours = np.random.default_rng(0), np.arange(count)
    load = 500 + 80 * np.sin(hours * 2 * np.pi / 24) + random.normal(0, 3, count)
    heat = 20 + 5 * np.cos(hours * 2 * np.pi / 24) + random.normal(0, 0.2, count)
    times = (np.datetime64("2026-01-01T00:00:00") + 3600 * hours).astype(str)
    rows = [list(row) for row in zip(times, load.round(1), heat.round(2), strict=True)]
    for row in rows[50::97]:
        row[1] = None
    return write(path, ["at", "load", "heat"], rows), np.c_[load, heat]


def test_forecast_of_two_columns_beats_the_last_value_and_repeats_the_score(tmp_path):
    path, truth = seasons(tmp_path / "a.csv")
    model, _, scored = trained(tmp_path, path, target="load,heat", window=24, horizon=3)
    lines = fedbus.predict(model, path, held_out=True)
    rows = np.array([line["line"] for line in lines]) - 2
    predicted, target = (np.array([line[k] for line in lines]) for k in ("prediction", "target"))
    np.testing.assert_allclose(target, truth[rows + 3], atol=0.06)
    assert np.abs(predicted - target).mean() == pytest.approx(scored.scores["mae"][0], rel=1e-3)
    assert (np.abs(predicted - target).mean(0) < np.abs(truth[rows] - target).mean(0) / 3).all()
    last = fedbus.predict(model, path)[-1]
    assert (last["line"], last["time"]) == (1501, "2026-03-04T11:00:00")


def test_error_code_gives_the_forecast_of_an_empty_cell_and_is_counted(tmp_path):
    path, _ = seasons(tmp_path / "a.csv", 400)
    model, _, _ = trained(tmp_path, path, 1, target="load", window=24, horizon=3)
    header, *lines = (line.split(",") for line in path.read_text().splitlines()[:25])

    def forecast(row, heat):
        rows = [[*own[:2], heat] if at == row else own for at, own in enumerate(lines)]
        return fedbus.predict(model, write(tmp_path / "b.csv", header, rows))

    for row in 22, 23:
        (expected,) = forecast(row, None)
        for code in -999, 9999, 123456:
            with pytest.warns(UserWarning, match="out_of_scale: 1"):
                assert forecast(row, code) == [expected]


def test_windows_of_two_machines_are_classified_in_the_files_order(tmp_path):
    random, rows = np.random.default_rng(0), []
    for n in range(3000):
        unit, is_fast = n % 2, (n // 300 + n) % 2
        wave = np.sin(n // 2 * (1.5 if is_fast else 0.3)) + random.normal(0, 0.1)
        rows.append((unit, round(wave, 2), "fast" if is_fast else "slow"))
    path = write(tmp_path / "a.csv", ["unit", "wave", "state"], rows)
    model, _, scored = trained(tmp_path, path, target="state", window=16)
    lines = fedbus.predict(model, path, stride=1)
    assert [(line["line"], line["series"]) for line in lines] == [
        (n + 2, str(n % 2)) for n in range(30, 3000)
    ]
    assert np.mean([line["prediction"] == rows[line["line"] - 2][2] for line in lines]) > 0.93
    held = [
        line["prediction"] == line["target"] for line in fedbus.predict(model, path, held_out=True)
    ]
    assert np.mean(held) == pytest.approx(scored.scores["accuracy"][0])


def exported(folder, model, data, outputs=2):
    (folder / "m.onnx").write_bytes(mlp([2, outputs]))
    job = job_from({"rounds": 1, "model": {"file": "m.onnx", **model}, "data": data})
    submission = prepare(job, folder)
    weights = submission.brief.manifest.unpack(packed := bytearray(submission.weights))
    weights["dense1.weight"][:] = np.eye(2)[:outputs] * 0.5
    write_model(folder / "out.onnx", submission.brief, packed, {"anomaly_threshold": 1.0})
    return folder / "out.onnx", submission.brief


KEYS = {"features": ["a", "b"], "target": "state", "classes": ["no", "yes"]}


@pytest.mark.parametrize(
    ("model", "data", "outputs", "expected"),
    [
        ({}, KEYS, 2, ["no", "yes"]),
        ({"loss": "binary_cross_entropy"}, KEYS, 1, ["yes", "no"]),
        ({"loss": "mae"}, KEYS | {"classes": None}, 1, [0.25, -500]),
        (
            {"autoencoder": True},
            {"features": ["a", "b"], "scale": [1, 1], "mean": [0, 0]},
            2,
            ["normal", "anomaly"],
        ),
    ],
)
def test_prediction_follows_the_loss(tmp_path, model, data, outputs, expected):
    data = {key: value for key, value in data.items() if value}
    path = write(tmp_path / "a.csv", ["a", "b"], [(0.5, 0), (None, 1), (-1000, 1)])
    lines = fedbus.predict(exported(tmp_path, model, data, outputs)[0], path)
    assert [(line["line"], line["prediction"]) for line in lines] == [
        (2, expected[0]),
        (4, expected[1]),
    ]


def test_anomaly_detector_sees_outliers_but_no_error_codes(tmp_path):
    data = {"features": ["a", "b"], "mean": [0, 990], "scale": [1, 10]}
    path = write(tmp_path / "a.csv", ["a", "b"], [(0, 999), (-999, 990), (5000, 990)])
    with pytest.warns(UserWarning, match="out_of_scale: 1"):
        lines = fedbus.predict(exported(tmp_path, {"autoencoder": True}, data)[0], path)
    assert [(line["line"], line["prediction"]) for line in lines] == [(2, "normal"), (4, "anomaly")]


def test_model_of_the_first_release_predicts_and_an_untrained_one_is_refused(tmp_path):
    model = onnx.load(path := exported(tmp_path, {}, KEYS)[0])
    onnx.helper.set_model_props(
        model, {p.key: p.value for p in model.metadata_props if p.key != USAGE}
    )
    onnx.save(model, path)
    data = write(tmp_path / "a.csv", ["b", "a"], [(0, 1), (1, 0)])
    assert [line["prediction"] for line in fedbus.predict(path, data)] == ["no", "yes"]
    for wrong, cause in (tmp_path / "m.onnx", "a job has trained"), (data, "a.csv"):
        with pytest.raises(fedbus.FedbusError, match=cause):
            fedbus.predict(wrong, data)


@pytest.mark.parametrize(
    "new",
    [
        {"gaps": "fill"},
        {"missing": [0]},
        {"time": "at"},
        {"series": "unit"},
        {"target": ["state"]},
        {"columns": ["a", "b", "state"]},
        {"categories": {"a": ["on", "off"]}},
        {"window": 1, "horizon": 1},
    ],
)
def test_only_a_job_with_a_new_key_shuts_out_agents_of_the_first_release(tmp_path, new):
    old = KEYS | {"window": 1, "stride": 1, "decimal": ".", "max_examples": 9, "gaps": "skip"}
    assert not exported(tmp_path, {}, old)[1].requires().devices
    requires = exported(tmp_path, {}, KEYS | new)[1].requires()
    assert "data" in requires.devices and "data" in requires.daemons


def test_model_with_two_inputs_predicts_from_named_arrays(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 20]>
        g (float[n, 2] left, float[n, 2] right) => (float[n, 1] level)
        <float[2, 1] w = {1, 10}> { both = Add(left, right) level = MatMul(both, w) }
    """)
    onnx.save(model, tmp_path / "m.onnx")
    job = job_from({"rounds": 1, "model": {"file": "m.onnx", "loss": "mse"}})
    submission = prepare(job, tmp_path)
    write_model(tmp_path / "out.onnx", submission.brief, submission.weights, {})
    np.savez(tmp_path / "a.npz", left=[[1, 2], [3, 4]], right=[[0, 1], [1, 0]])
    lines = fedbus.predict(tmp_path / "out.onnx", tmp_path / "a.npz")
    assert [line["prediction"] for line in lines] == [31, 44]


def test_trained_model_refuses_a_job_that_reorders_a_category(tmp_path):
    exported(tmp_path, {}, KEYS | {"categories": {"a": ["on", "off"]}})
    data = KEYS | {"categories": {"a": ["off", "on"]}}
    with pytest.raises(fedbus.FedbusError, match='"on", "off"'):
        prepare(job_from({"rounds": 1, "model": {"file": "out.onnx"}, "data": data}), tmp_path)


def test_model_that_cannot_take_gaps_is_refused_before_any_device_sees_it(tmp_path):
    with pytest.raises(fedbus.FedbusError, match='Set gaps = "fill"'):
        exported(tmp_path, {}, KEYS | {"gaps": "keep"})
