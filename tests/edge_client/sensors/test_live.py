"""Live predictions, beside those of `fedbus predict` on the recording."""

import shutil
from datetime import datetime
from itertools import islice, product
from string import ascii_lowercase
from unittest import mock

import numpy as np
import onnx
import pytest

import fedbus
from fedbus.init.options import InitOptions
from fedbus.init.scaffold import init
from fedbus.job.file import job_from, read_job
from fedbus.job.model_files import write_model
from fedbus.job.submission import prepare
from fedbus_core.release import JOB_KEY, PERSONAL_KEY, ROUND_KEY
from fedbus_edge_client.data.recording.layout import Reading
from fedbus_edge_client.exported_model import ExportedModel
from fedbus_edge_client.sensors.live import predictor
from fedbus_edge_client.sensors.live.examples import LiveExamples
from tests.edge_client.data.logs import write
from tests.edge_client.sensors.plant import FEATURES, START, Plant, troubled
from tests.networks import mlp
from tests.trees.jobs import examples_in, grown

pytestmark = pytest.mark.filterwarnings("ignore:.*Skipped")

LONG = {"time": "time", "names_from": "name", "values_from": "value", "interval": 1}
SCALING = {"mean": [50, 0, 0, 0], "scale": [5, 1, 1, 1], "missing": [-200]}


def release(folder, data, job="a", name="model", *, personal=False, model=None, scores=None):
    """A network with random weights, whose answer changes with each of its inputs."""
    folder.mkdir(exist_ok=True)
    data = FEATURES | SCALING | {"target": "state", "classes": ["ok", "worn", "blocked"]} | data
    width = len(data["features"]) * (data.get("window") or 1)
    (start := folder.parent / "start.onnx").write_bytes(mlp([width, 8, width if model else 3]))
    data = {key: value for key, value in data.items() if value is not None}
    settings = job_from({"rounds": 1, "model": {"file": start.name} | (model or {}), "data": data})
    return stamped(folder / f"{name}.onnx", prepare(settings, folder.parent), job, personal, scores)


def stamped(path, submission, job="a", personal=False, scores=None):
    write_model(path, submission.brief, submission.weights, scores or {})
    model = onnx.load(path)
    for key, value in {JOB_KEY: job, ROUND_KEY: "7", PERSONAL_KEY: personal and "true"}.items():
        if value:
            model.metadata_props.add(key=key, value=value)
    onnx.save(model, path)
    return path


def steady(plant, seconds, series="p1"):
    for second in range(seconds):
        for name, value in ("heat", 50 + second), ("shake", 0.5), ("slow", 1.5), ("mode", "run"):
            plant.send(f"plant/{series}/{name}", value)
            plant.wait(0.001)
        plant.wait(0.996)


def by_row(predictions):
    """The last for each row."""
    return {(own.get("series"), own["time"]): own for own in predictions}


def assert_equal(live, model, data, *, window, spoilt=0, series=None):
    lines = fedbus.predict(model, data, stride=1 if window else None)
    afterwards = by_row(own for own in lines if series in (None, own.get("series")))
    live = by_row(live)
    # A bad reading can spoil a row that has already given a prediction, if it leaves a gap.
    assert live and live.keys() >= afterwards.keys() and len(live) - len(afterwards) <= spoilt
    for row, fields in afterwards.items():
        for key in fields.keys() - {"file", "line"}:
            is_number = isinstance(value := fields[key], float)
            assert live[row][key] == (pytest.approx(value, rel=1e-4) if is_number else value), row


@pytest.mark.parametrize("pace", [LONG, {}], ids=["interval", "cycles"])
@pytest.mark.parametrize(
    ("seed", "gaps", "window"), [(0, "fill", 3), (1, "fill", 24), (3, "skip", 2), (4, "fill", None)]
)
def test_live_equals_predict_through_faults_files_and_a_jump(tmp_path, pace, seed, gaps, window):
    model = release(tmp_path / "state", pace | {"gaps": gaps, "window": window})
    with Plant(tmp_path / "data", models=model.parent, cap=130_000) as plant:
        troubled(plant, 70, seed)
        plant.offset -= 5000
        troubled(plant, 30, seed + 10)
    assert len(list(plant.folder.iterdir())) > 2
    assert_equal(
        plant.predictions,
        model,
        tmp_path / "data",
        window=window,
        spoilt=gaps == "skip" or not window,
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window": 6},
        {"window": 4, "horizon": 2, "target": "slow", "exclude": "state", "interval": 1},
    ],
    ids=["rows", "windows", "forecast"],
)
def test_live_equals_predict_for_the_model_that_init_makes_of_a_recording(tmp_path, options):
    with Plant(tmp_path / "sample") as plant:
        troubled(plant, 200, 1)
    options = InitOptions(**{"target": "state"} | options)
    init(tmp_path / "job", data=tmp_path / "sample", options=options)
    job = read_job(tmp_path / "job/job.toml")
    assert job.data.gaps == "keep"
    assert {*job.data.features} == {*FEATURES["features"]} and "mode" in job.data.categories
    (tmp_path / "state").mkdir()
    model = stamped(tmp_path / "state/model.onnx", prepare(job, tmp_path / "job"))
    with Plant(tmp_path / "data", models=model.parent) as plant:
        troubled(plant, 70, 3)
    assert_equal(plant.predictions, model, tmp_path / "data", window=options.window)


@pytest.mark.parametrize("window", [None, 6])
def test_live_equals_predict_for_trees(tmp_path, window):
    with Plant(tmp_path / "sample") as plant:
        troubled(plant, 300, 1)
    options = InitOptions(target="state", window=window)
    init(tmp_path / "job", data=tmp_path / "sample", options=options, template="trees")
    first = prepare(read_job(tmp_path / "job/job.toml"), tmp_path / "job")
    forest = grown(
        first.brief, first.weights, examples_in(tmp_path / "sample", first.brief).train, 30
    )
    (tmp_path / "state").mkdir()
    (model := tmp_path / "state/model.onnx").write_bytes(first.brief.onnx_file(forest, {}))
    with Plant(tmp_path / "data", models=model.parent) as plant:
        troubled(plant, 70, 3)
    assert len({own["confidence"] for own in plant.predictions}) > 10
    assert_equal(plant.predictions, model, tmp_path / "data", window=window)


def test_model_of_a_table_gives_live_what_it_gives_on_that_table(tmp_path):
    model = release(tmp_path / "state", {"window": 3, "stride": 1})
    rows = [(50 + second, 0.5, 1.5, "run") for second in range(8)]
    table = write(tmp_path / "table.csv", FEATURES["features"], rows)
    with Plant(tmp_path / "data", models=model.parent) as plant:
        steady(plant, 8)
    expected = [own["confidence"] for own in fedbus.predict(model, table)]
    assert [own["confidence"] for own in plant.predictions] == pytest.approx(expected)


def test_burst_of_topics_gives_one_prediction_as_its_last_reading_comes(tmp_path):
    release(tmp_path / "state", LONG, personal=True)
    with Plant(tmp_path / "data", models=tmp_path / "state") as plant:
        steady(plant, 5)
    assert [at for *_, at in plant.published] == pytest.approx([n + 0.003 for n in range(5)])
    topic, fields, _ = plant.published[0]
    assert topic == "predictions/model/p1" and 1 / 3 < fields.pop("confidence") < 1
    assert fields.pop("prediction") in ("ok", "worn", "blocked")
    origin = {"model": "model", "job": "a", "round": 7, "personal": True}
    assert fields == {"series": "p1", "time": "2027-01-15T08:00:00"} | origin


@pytest.mark.parametrize("first", range(3))
@pytest.mark.parametrize("delays", [(0.01, 0.04, 9.95), (3, 3, 4)], ids=["burst", "staggered"])
def test_cycle_gives_one_prediction_at_its_last_reading_wherever_it_began(tmp_path, first, delays):
    model = release(tmp_path / "state", {"gaps": "fill", "features": [*"abc"]} | UNSCALED)
    with Plant(tmp_path / "data", models=model.parent) as plant:
        for number in range(first, 36):
            plant.send(f"plant/p/{'abc'[number % 3]}", number + 0.5)
            plant.wait(delays[number % 3])
        plant.wait(10)
    lines, times = plant.lines(), [own["time"] for own in plant.predictions]
    assert_equal(plant.predictions, model, tmp_path / "data", window=None)
    rows = fedbus.predict(model, tmp_path / "data")[-8:-1]
    for row in rows:
        assert times.count(row["time"]) == 1
        last_reading = datetime.fromisoformat(lines[row["line"] - 2]["time"]).timestamp()
        assert START + plant.published[times.index(row["time"])][2] == pytest.approx(
            last_reading, abs=1e-4
        )


def test_sensor_that_falls_silent_delays_one_prediction_and_is_then_named(tmp_path):
    release(tmp_path / "state", LONG | {"gaps": "fill", "features": ["a", "b"]} | UNSCALED)
    with Plant(tmp_path / "data", "pump/#", models=tmp_path / "state") as plant:
        for second in range(10):
            for name in "ab" if second < 3 else "a":
                plant.send(f"pump/{name}", 1)
            plant.wait(1)
    assert {topic for topic, *_ in plant.published} == {"predictions/model"}
    assert [at for *_, at in plant.published] == [0, 1, 2, 3.5, *range(4, 10)]
    assert [own.get("missing") for own in plant.predictions] == [None] * 8 + [["b"]] * 2


UNSCALED = dict.fromkeys(["mean", "scale", "categories"])


@pytest.mark.parametrize("second_job", [{"window": 3}, {"window": 9, "interval": 2}])
def test_new_release_takes_over_between_two_readings_with_its_window_full(tmp_path, second_job):
    state, keys = tmp_path / "state", LONG | {"gaps": "fill", "window": 3}
    first = shutil.copy(release(state, keys), tmp_path / "first.onnx")

    def change(second):
        if second == 30:  # the old model goes on while the new one loads
            release(state, keys | second_job, job="b")
            plant.stalled.add(predictor.LANE)
            plant.release()
        if second == 36:
            plant.stalled.clear()
            plant.call()

    with Plant(tmp_path / "data", models=state) as plant:
        troubled(plant, 60, 1, change)
    jobs = [own["job"] for own in plant.predictions]
    assert jobs == sorted(jobs)
    for job, model, times in (
        ("a", first, ("", "00:35")),
        ("b", state / "model.onnx", ("00:38", "z")),
    ):
        live = by_row(own for own in plant.predictions if own["job"] == job)
        rows = by_row(fedbus.predict(model, tmp_path / "data", stride=1)).items()
        rows = {row: own["confidence"] for row, own in rows if times[0] <= row[1][14:] < times[1]}
        assert len(rows) > 10
        assert {row: live[row]["confidence"] for row in rows} == pytest.approx(rows, rel=1e-4)


def test_first_release_predicts_for_what_came_while_it_was_loading(tmp_path):
    (state := tmp_path / "state").mkdir()
    with Plant(tmp_path / "data", models=state) as plant:
        steady(plant, 6)
        release(state, LONG | {"window": 5})
        plant.stalled.add(predictor.LANE)
        plant.release()
        steady(plant, 2)
    assert [own["time"][-2:] for own in plant.predictions] == ["06", "07"]


def test_each_model_predicts_and_one_that_cannot_stops_no_other(tmp_path):
    state, autoencoder = tmp_path / "state", {"autoencoder": True}
    keys = dict.fromkeys(["target", "classes"]) | UNSCALED | {"features": ["heat", "shake"]}
    alarm = release(state, keys, name="alarm", model=autoencoder, scores={"anomaly_threshold": 1})
    release(state, LONG, name="wear")
    (state / "broken.onnx").write_bytes(b"no model")
    with Plant(tmp_path / "data", models=state) as plant:
        steady(plant, 3)
    topics = sorted(topic for topic, *_ in plant.published)
    assert topics == ["predictions/alarm/p1"] * 3 + ["predictions/wear/p1"] * 3
    alarms = [own for own in plant.predictions if own["model"] == "alarm"]
    assert all(own["prediction"] == "anomaly" and own["anomaly_score"] > 1 for own in alarms)
    assert_equal(alarms, alarm, tmp_path / "data", window=None)


def test_model_that_fails_on_readings_does_not_end_the_recording(tmp_path):
    path = release(tmp_path / "state", LONG)
    with Plant(tmp_path / "data", models=path.parent) as plant:
        with mock.patch.object(ExportedModel, "predict", side_effect=IndexError):
            steady(plant, 3)
        assert not plant.predictions
        steady(plant, 2)
    assert (len(plant.readings()), len(plant.predictions)) == (20, 2)


def test_release_that_comes_before_any_of_its_readings_predicts_when_they_do(tmp_path):
    (state := tmp_path / "state").mkdir()
    with Plant(tmp_path / "data", models=state) as plant:
        plant.send("plant/lamp/brightness", 1)
        plant.wait(5)
        release(state, {"window": 2, "gaps": "fill"})
        plant.release()
        steady(plant, 3)
    assert len(plant.predictions) == 2


def test_machine_without_a_series_has_none_beside_those_that_do(tmp_path):
    model = release(tmp_path / "state", {})
    with Plant(tmp_path / "data", "plant/+/#", "mill/#", models=model.parent) as plant:
        steady(plant, 3)
        plant.send("mill", {"heat": 50, "shake": 0.5, "slow": 1.5, "mode": "run"})
    assert plant.published[-1][0] == "predictions/model"
    assert_equal(plant.predictions, model, tmp_path / "data", window=None)


def test_a_stray_first_value_does_not_decide_the_unit_of_all_later_ones(tmp_path):
    model = release(tmp_path / "state", {})
    with Plant(tmp_path / "data", models=model.parent) as plant:
        plant.send("plant/p2/heat", "3 errors")
        plant.wait(1)
        steady(plant, 20)
    live = [own for own in plant.predictions if own["series"] == "p1"]
    assert_equal(live, model, tmp_path / "data", window=None, series="p1")


def test_ever_new_words_after_a_number_take_no_more_memory(tmp_path):
    examples = LiveExamples(ExportedModel(release(tmp_path / "state", {})))
    words = map("".join, product(ascii_lowercase, repeat=3))

    def size_after(count):
        cells = ["50", "51", *(f"1 {word}" for word in islice(words, count))]
        examples.table_of([Reading(START, "p", "heat", cell) for cell in cells])
        return len(examples.values.columns[0]._other_units)

    assert size_after(999) >= size_after(5000) > 0


def test_category_holds_across_a_restart(tmp_path):
    model = release(tmp_path / "state", LONG)
    live = []
    for run in range(2):
        with Plant(tmp_path / "data", models=model.parent, start=START + 100 * run) as plant:
            if not run:
                plant.send("plant/p1/mode", "run")
            plant.send("plant/p1", {"heat": 50, "shake": run, "slow": 0})
        live += plant.predictions
    assert len(live) == 2
    assert_equal(live, model, tmp_path / "data", window=None)


def test_confidence_is_the_softmax_of_the_scores(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = release(tmp_path / "state", {})
    table = write(tmp_path / "table.csv", FEATURES["features"], [(55, 1, 2, "run")])
    session = onnxruntime.InferenceSession(model)
    (scores,) = session.run(None, {session.get_inputs()[0].name: np.float32([[55, 1, 2, 1]])})
    share = np.exp(scores).max() / np.exp(scores).sum()
    assert fedbus.predict(model, table)[0]["confidence"] == pytest.approx(share)
