"""`init --from-fleet` writes the job that the devices' files would give as a sample."""

import asyncio
import tomllib
from pathlib import Path

import numpy as np
import pytest

from fedbus.client.statistics import describe
from fedbus.init.fleet_profile import profile_fleet
from fedbus.init.from_fleet import init_from_fleet, query_for
from fedbus.init.options import InitOptions, reading_keys
from fedbus.init.scaffold import init, write_job
from fedbus.job.file import read_job
from fedbus.job.submission import prepare
from fedbus_core.errors import FedbusError
from tests.simulation.statistics import findings, fleet_holding

ROWS = 400


def pumps(devices=4):
    random, tables = np.random.default_rng(1), []
    for n in range(devices):
        state = random.choice(["ok", "worn", "blocked"], ROWS, p=[0.84, 0.08, 0.08])
        tables.append(
            {
                "time": [f"2026-01-01 {row // 60:02}:{row % 60:02}:00" for row in range(ROWS)],
                "logger": [17 + n] * ROWS,
                "temp": random.normal(55 + n + 15 * (state == "blocked"), 4).round(1),
                "pressure": random.normal(101_325, 50, ROWS).round(1),
                "shake": random.lognormal(2 * (state == "worn"), 0.3).round(3),
                "speed": random.choice([1, 2, 3], ROWS),
                "mode": random.choice(["idle", "run"], ROWS),
                "state": state,
            }
        )
    return tables


def from_fleet(tmp_path, tables, **options):
    options, fleet = InitOptions(**options), fleet_holding(tmp_path / "data", tables)
    found = findings(fleet, query_for(options), data=reading_keys(options))
    folder = tmp_path / "fleet" / "job"
    told = write_job(folder, profile_fleet(found, options), "onnx", found.devices)
    return tomllib.loads((folder / "job.toml").read_text()), "\n".join(told)


def from_sample(tmp_path, **options):
    init(tmp_path / "job", data=tmp_path / "data", options=InitOptions(**options))
    return tomllib.loads((tmp_path / "job" / "job.toml").read_text())


@pytest.mark.parametrize(
    "options",
    [
        {"target": "state", "exclude": "mode"},
        {"target": "State", "features": "mode,temp,speed"},
        {"target": "speed", "exclude": "mode,state"},
        {"target": "temp,pressure", "exclude": "mode,state"},
        {"target": "state", "exclude": "mode", "window": 8},
    ],
    ids=lambda options: " ".join(map(str, options.values())),
)
def test_the_job_and_the_model_are_those_of_a_pooled_sample(tmp_path, options):
    job, right = from_fleet(tmp_path, pumps(), **options)[0], from_sample(tmp_path, **options)
    if "window" in options:  # a sample tells how many windows there are, and a fleet only its rows
        del job["train"], right["train"]
    assert job == right
    models = (tmp_path / own / "model.onnx" for own in ("job", "fleet/job"))
    assert len({model.read_bytes() for model in models}) == 1


def test_gaps_and_error_codes_are_found_as_in_a_sample(tmp_path):
    tables, options = pumps(), {"target": "state", "exclude": "mode"}
    tables[0]["temp"][:30], tables[1]["temp"][:12], tables[2]["shake"][:5] = -999, -999, np.nan
    job = from_fleet(tmp_path, tables, **options)[0]
    assert (job["data"]["missing"], job["data"]["gaps"]) == ([-999], "keep")
    assert job == from_sample(tmp_path, **options)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("code", [-9999, -200, 65535])
def test_an_error_code_is_found_though_one_device_has_it_only_a_few_times(tmp_path, plain, code):
    tables, options = pumps(), InitOptions(target="state", features="temp")
    tables[0]["temp"][:12], tables[1]["temp"][:9] = code, code
    found = findings(fleet_holding(tmp_path, tables), query_for(options), plain=plain)
    settings, sound = profile_fleet(found, options).settings, [t["temp"][12:] for t in tables]
    assert list(settings.missing) == [code]
    assert settings.scale[0] == pytest.approx(np.std(sound), rel=0.03)


def spike(values):
    return np.where(np.arange(ROWS) == 7, 3.4e38, values)


BREAKS = {
    "another unit": lambda values: values * 1e6,
    "stuck at zero": np.zeros_like,
    "stuck nearby": lambda values: np.full(ROWS, values.mean() + 12 * values.std()),
    "an error code": lambda values: np.full(ROWS, 65535.0),
    "noise": lambda values: np.random.default_rng(0).normal(values.mean(), 1e9, ROWS),
    "some noise": lambda values: (
        values + np.random.default_rng(0).normal(0, 300 * values.std(), ROWS)
    ),
    "one spike": lambda values: np.where(np.arange(ROWS) == 7, 1e12, values),
    "the largest float": spike,
}


@pytest.mark.parametrize("fault", BREAKS)
def test_one_broken_sensor_does_not_spoil_the_scaling(tmp_path, fault):
    tables, names = pumps(3), ["temp", "pressure"]
    sound = tables if fault in ("one spike", "the largest float") else tables[1:]
    pooled = np.array([np.concatenate([own[name] for own in sound]) for name in names])
    tables[0] |= {name: BREAKS[fault](tables[0][name]) for name in names}
    data = from_fleet(tmp_path, tables, target="state", features=",".join(names))[0]["data"]
    assert data["scale"] == pytest.approx(pooled.std(axis=1), rel=0.03)
    assert np.abs((data["mean"] - pooled.mean(axis=1)) / data["scale"]).max() < 0.03


def test_sensors_that_are_stuck_at_absurd_or_at_several_values_are_left_out(tmp_path):
    tables, names = pumps(5), ["temp", "pressure"]
    pooled = np.array([np.concatenate([own[name] for own in tables[2:]]) for name in names])
    for table, temp, pressure in zip(tables, (1.79e308, 3.4e38), (101_900, 100_700), strict=False):
        table |= {"temp": np.full(ROWS, temp), "pressure": np.full(ROWS, pressure)}
    job, told = from_fleet(tmp_path, tables, target="state", features=",".join(names))
    assert job["data"]["scale"] == pytest.approx(pooled.std(axis=1), rel=0.03)
    assert np.abs((job["data"]["mean"] - pooled.mean(axis=1)) / job["data"]["scale"]).max() < 0.03
    assert "2 devices have 'pressure' far" in told


@pytest.mark.parametrize("fault", ["another unit", "stuck nearby", "noise"])
def test_a_broken_sensors_device_is_named_only_without_masks(tmp_path, fault):
    tables, options = pumps(8), InitOptions(target="state", features="temp,pressure")
    for n, name in (2, "temp"), (7, "pressure"):
        tables[n][name] = BREAKS[fault](tables[n][name])
    fleet = fleet_holding(tmp_path, tables)
    notes = profile_fleet(findings(fleet, query_for(options), plain=True), options).notes
    assert [note.partition(" far ")[0] for note in notes] == [
        "1 device (d2) has 'temp'",
        "1 device (d7) has 'pressure'",
    ]
    for plain, named in (True, [["d2"], ["d7"]]), (False, [[], []]):
        columns = describe(findings(fleet, plain=plain))["columns"].values()
        assert [own["broken_on"] for own in columns if "broken" in own] == named


def test_columns_with_few_readings_or_few_peaks_are_scaled_as_in_a_sample(tmp_path):
    tables, row = pumps(), np.arange(ROWS)
    for table in tables:
        table["pressure"][8:], table["temp"][1:] = np.nan, np.nan
        table["shake"] = np.where(row == 5, 2e6, 0)
    options = {"target": "state", "features": "temp,pressure,shake"}
    job, right = from_fleet(tmp_path, tables, **options)[0], from_sample(tmp_path, **options)
    for key in "mean", "scale":
        assert job["data"][key] == right["data"][key]


def test_devices_that_differ_and_rare_peaks_are_not_taken_for_broken(tmp_path):
    tables, options = pumps(), {"target": "state", "features": "temp,shake"}
    for n, table in enumerate(tables):
        table["temp"] = (10 + 30 * n + table["temp"] / 100).round(3)
    tables[0]["shake"][::20] *= 500
    job, told = from_fleet(tmp_path, tables, **options)
    assert job == from_sample(tmp_path, **options) and "Check" not in told


def test_a_busy_machine_is_not_taken_for_broken_beside_those_that_mostly_idle(tmp_path):
    tables, random = pumps(5), np.random.default_rng(0)
    for table, duty in zip(tables, (0.02, 0.03, 0.04, 0, 1), strict=True):
        running, idle = random.normal(2000, 100, ROWS), random.normal(0.1, 0.01, ROWS)
        table["power"] = np.where(random.random(ROWS) < duty, running, idle).round(3)
    job, told = from_fleet(tmp_path, tables, target="power", features="temp")
    pooled = np.concatenate([own["power"] for own in tables])
    assert job["data"]["target_std"] == pytest.approx([pooled.std()], rel=0.01)
    assert "Check" not in told


def test_error_codes_on_sound_devices_do_not_hide_a_broken_one(tmp_path):
    tables = pumps(4)
    sound = np.concatenate([own["temp"][20:] for own in tables[1:]])
    for table in tables[1:]:
        table["temp"][:20] = 65535
    tables[0]["temp"] *= 1000
    job = from_fleet(tmp_path, tables, target="state", features="temp")[0]
    assert job["data"]["scale"] == pytest.approx([sound.std()], rel=0.03)


def test_a_class_that_no_device_can_send_is_asked_for(tmp_path):
    tables = pumps()
    tables[0]["state"][:4] = "leak"
    with pytest.raises(FedbusError, match=r"In 4 rows.*--classes") as refusal:
        from_fleet(tmp_path, tables, target="state")
    assert "leak" not in str(refusal.value) and not (tmp_path / "fleet").exists()
    options = {"target": "state", "exclude": "mode"}
    job = from_fleet(tmp_path, tables, classes="ok,worn,leak,blocked", **options)[0]
    assert job == from_sample(tmp_path, **options)


def test_a_class_that_is_rare_on_one_device_needs_no_asking(tmp_path):
    tables, options = pumps(), {"target": "state", "exclude": "mode"}
    tables[0]["state"] = ["worn"] * 3 + ["blocked"] * 20 + ["ok"] * (ROWS - 23)
    assert from_fleet(tmp_path, tables, **options)[0] == from_sample(tmp_path, **options)


def test_text_and_absent_columns_are_left_out_with_the_cause(tmp_path):
    tables = pumps()
    del tables[3]["shake"]
    job, told = from_fleet(tmp_path, tables, target="temp", window=8, horizon=2)
    assert job["data"]["features"] == ["temp", "pressure", "speed"]
    assert "'shake' (holds nothing on 1 of the devices" in told and "--features" in told
    folder = tmp_path / "fleet" / "job"
    assert prepare(read_job(folder / "job.toml"), folder).brief.plan.example.outputs == (1,)


def test_a_tilde_in_the_folder_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "job.toml").touch()
    with pytest.raises(FedbusError, match=f"{tmp_path} already has job"):
        asyncio.run(init_from_fleet(None, Path("~"), InitOptions()))
