from collections import Counter

import numpy as np
import pytest

from fedbus import FedbusError
from fedbus.init.data_profile import profile_data
from fedbus.init.options import InitOptions
from fedbus_core.onnx.plan import X
from fedbus_edge_client.data.formats.csv.file import CsvFile
from tests.edge_client.data.logs import write

ROWS = 300


def profile(path, target="state", **options):
    return profile_data(path, InitOptions(target=target, **options))


def log(path, seed=0, **columns):
    random = np.random.default_rng(seed)
    columns = {"temp": random.normal(20, 2, ROWS).round(2), **columns}
    columns.setdefault("state", random.choice(["ok", "fault"], ROWS))
    rows = zip(*(np.asarray(cells).tolist() for cells in columns.values()), strict=True)
    return write(path, list(columns), list(rows))


N, RANDOM = np.arange(ROWS), np.random.default_rng(1)
NO_FEATURES = {
    "RECORD": N + 5000,
    "down": 900 - 2 * N,
    "wraps": N % 64,
    "pulses": RANDOM.integers(1, 9, ROWS).cumsum(),
    "uptime_s": N * 0.25,
    "shuffled": RANDOM.permutation(ROWS),
    "turbofan": N // 40 + 1,
    "in_turns": N % 3 + 1,
    "unit_nr": N // 100 * 7,
}
FEATURES = {
    "rpm": RANDOM.integers(900, 1500, ROWS),
    "gear": RANDOM.integers(1, 5, ROWS),
    "warming": 20 + N // 30,
    "valve": N // 150,
    "sensor": RANDOM.normal(size=ROWS),
    "walk": 500 + RANDOM.integers(-1, 2, ROWS).cumsum(),
}


def test_counters_and_ids_are_left_out_and_measurements_are_not(tmp_path):
    path = log(tmp_path / "a.csv", **NO_FEATURES, **FEATURES)
    found = profile(path)
    assert (found.keys["features"], [*found.left_out]) == (["temp", *FEATURES], [*NO_FEATURES])
    assert profile(path, features="record,Temp").keys["features"] == ["RECORD", "temp"]
    assert profile(path, exclude="rpm,gear").keys["features"] == ["temp", *list(FEATURES)[2:]]


def test_number_of_each_files_device_is_left_out(tmp_path):
    for n in range(3):
        log(tmp_path / f"{n}.csv", n, pump=[17 + 4 * n] * ROWS, volts=[230] * ROWS)
    assert profile(tmp_path).left_out == {"pump": "ids"}


@pytest.mark.parametrize("code", [-200, -999.9, 9999, 65535])
def test_code_for_no_reading_is_found_and_spoils_no_scale(tmp_path, code):
    rh = np.random.default_rng(2).normal(48, 5, ROWS).round(1)
    rh[::6] = code
    found = profile(log(tmp_path / "a.csv", rh=rh))
    assert (found.keys["missing"], found.keys["gaps"], found.examples) == ([code], "keep", ROWS)
    assert [found.keys["mean"][1], found.keys["scale"][1]] == pytest.approx([48, 5], abs=1)
    assert f"{code:g} lies far" in found.notes[0]


@pytest.mark.parametrize("first", [0, 4])
@pytest.mark.parametrize(("factor", "offset"), [(0, -999), (100, 0), (0, 1023)])
def test_device_with_a_broken_sensor_is_named_and_spoils_no_scale(tmp_path, factor, offset, first):
    for n in range(5):
        bar = np.random.default_rng(n).normal(4, 0.5, ROWS).round(2)
        log(tmp_path / f"{n}.csv", n, bar=bar * factor + offset if n == first else bar)
    found = profile(tmp_path)
    assert [found.keys["mean"][1], found.keys["scale"][1]] == pytest.approx([4, 0.5], abs=0.05)
    assert f"{first}.csv, 'bar' is far" in found.notes[0] and "missing" not in found.keys


def test_rare_peaks_stay_within_the_scale(tmp_path):
    rain = np.zeros(20_000)
    rain[7] = 30
    rows = [(n % 17 / 4, amount, n % 2) for n, amount in enumerate(rain)]
    assert profile(write(tmp_path / "a.csv", ["t1", "rain", "state"], rows)).examples == len(rows)


def test_label_of_a_damaged_line_is_no_class(tmp_path):
    state = ["ok", "fault"] * (ROWS // 2 - 2) + ["fau", "ok21.5", "o\x01", "leak"]
    assert list(profile(log(tmp_path / "a.csv", state=state)).labels) == ["fault", "leak", "ok"]


def test_stray_word_or_fraction_does_not_change_the_kind_of_target(tmp_path):
    state = [*["0", "1", "2"] * (ROWS // 3 - 1), "ERR", "121.5", "1"]
    assert list(profile(log(tmp_path / "a.csv", state=state)).labels) == ["0", "1", "2"]


def test_names_with_commas_and_serial_numbers_fit_every_logger(tmp_path):
    for n in range(2):
        names = {f'"RH, % (LGR S/N: {n})"': RANDOM.normal(size=ROWS), '"P, bar"': N % 7 / 3}
        log(tmp_path / f"{n}.csv", n, **names)
    found = profile(tmp_path, "RH, %", features="temp,P, bar")
    assert (found.keys["target"], found.keys["features"]) == ("RH, %", ["temp", "P, bar"])
    assert found.examples == 2 * ROWS


def test_decimal_mark_is_settled_only_if_every_number_has_it(tmp_path):
    text = "kw;volt\n" + "".join(f"2.{100 + 7 * n};22{n % 9}.{n:03}\n" for n in range(30))
    (path := tmp_path / "a.txt").write_text(text)
    assert profile(path, "kw").keys["decimal"] == "."
    path.write_text(text + "950;230.000\n")
    with pytest.raises(FedbusError, match="--decimal"):
        profile(path, "kw")
    assert profile(path, "kw", decimal=",").target_mean[0] > 2000


def test_windows_find_the_time_and_the_machine(tmp_path):
    times = (np.datetime64("2026-01-01T00:00") + N % 100).astype(str)
    found = profile(log(tmp_path / "a.csv", at=times, pump=[f"P{n // 100}" for n in N]), window=10)
    assert (found.keys["time"], found.keys["series"], found.examples) == ("at", "pump", 3 * 91)


def test_code_that_fills_most_of_a_column_and_a_time_in_two_columns(tmp_path):
    dates, clocks = [f"{10 + n // 24}/03/2004" for n in N], [f"{n % 24}.00.00" for n in N]
    gas = np.where(N < 40, np.random.default_rng(0).integers(7, 900, ROWS), -200)
    found = profile(log(tmp_path / "a.csv", Date=dates, Time=clocks, gas=gas), window=10)
    assert (found.keys["time"], found.keys["missing"]) == (["Date", "Time"], [-200])
    assert found.keys["mean"][1] == pytest.approx(gas[:40].mean(), abs=1)


def test_export_of_influxdb_is_laid_side_by_side(tmp_path):
    head = "#group,false,false,true,false,false,true,true\n#datatype,string,long,t,t,double,s,s\n"
    head += "#default,_result,,,,,,\n,result,table,_start,_time,_value,_field,host\n"
    text = ""
    for table, (field, host) in enumerate((f, h) for f in ("temp", "rh") for h in "ab"):
        times = (f"2026-01-01T00:00:00Z,2026-01-01T00:{n:02}:00Z" for n in range(30))
        text += (
            head
            + "".join(f",,{table},{at},{RANDOM.normal():.2f},{field},{host}\n" for at in times)
            + "\n"
        )
    (path := tmp_path / "a.csv").write_text(text)
    found = profile(path, "rh")
    assert (found.keys["features"], found.keys["series"], found.examples) == (["temp"], "host", 60)
    with pytest.raises(FedbusError, match="name of one: 'rh', 'temp'"):
        profile(path, "_value")


def test_columns_come_from_all_files_and_one_that_some_lack_is_named(tmp_path):
    vib, rh = RANDOM.normal(size=(2, ROWS)).round(2)
    log(tmp_path / "0.csv", vib=[None] * ROWS, old=rh)
    for n in 1, 2:
        log(tmp_path / f"{n}.csv", n, vib=vib, rh=rh)
    write(tmp_path / "summary.csv", ["state", "rows"], [("ok", 450), ("fault", 450)])
    found = profile(tmp_path)
    assert (found.keys["features"], found.examples) == (["temp", "vib"], 3 * ROWS)
    assert "'0.csv'" in found.left_out["rh"] and "'1.csv', '2.csv'" in found.left_out["old"]
    assert profile(tmp_path, features="temp,rh").examples == 2 * ROWS


def test_labels_with_suffixes_are_text(tmp_path):
    line, state = RANDOM.choice(["1st", "2nd"], ROWS), RANDOM.choice(["1A", "1B", "2A"], ROWS)
    found = profile(log(tmp_path / "a.csv", line=line, state=state))
    assert found.keys["categories"] == {"line": ["1st", "2nd"]}
    assert (found.keys["classes"], found.examples) == (["1A", "1B", "2A"], ROWS)


@pytest.mark.parametrize("ending", ["csv", "jsonl"])
def test_word_that_is_written_only_when_it_applies_is_a_category(tmp_path, ending):
    found = profile(log(tmp_path / f"a.{ending}", alarm=np.where(N % 10, None, "HIGH")))
    assert found.keys["categories"] == {"alarm": ["", "HIGH"]}
    assert found.dataset.train.take(N)[X][:, 1].tolist() == (N % 10 == 0).tolist()


@pytest.mark.parametrize("highest", [1030, 995])
def test_code_in_one_column_stays_a_reading_in_another(tmp_path, highest):
    pressure, rh = RANDOM.integers(975, highest, ROWS), RANDOM.normal(50, 8, ROWS).round(1)
    rh[::30] = 999
    found = profile(log(tmp_path / "a.csv", pressure=pressure, rh=rh), "rh", exclude="state")
    assert found.keys["missing"] == {"temp": [999], "rh": [999]}
    assert found.dataset.train.take(N[:290])[X][:, 1].tolist() == pressure[rh != 999].tolist()
    assert found.target_mean == pytest.approx([50], abs=2)


def test_more_columns_of_text_take_no_more_passes_over_the_file(tmp_path, monkeypatch):
    passes, chunks = Counter(), CsvFile.chunks
    monkeypatch.setattr(CsvFile, "chunks", lambda f, *at: passes.update([f.path]) or chunks(f, *at))
    labels = {f"part {letter}": [f"{letter} off", f"{letter} on"] for letter in "abcdefgh"}
    cells = {name: np.random.default_rng(0).choice(own, ROWS) for name, own in labels.items()}
    narrow = log(tmp_path / "narrow.csv", **{"part a": cells["part a"]})
    wide = log(tmp_path / "wide.csv", **cells)

    profile(narrow)
    assert profile(wide).keys["categories"] == labels
    assert passes[wide] == passes[narrow]


def test_arrays_are_refused_as_such(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros((9, 2)), y=np.zeros(9))
    with pytest.raises(FedbusError, match=r"holds arrays.* Add --template trees"):
        profile(tmp_path / "a.npz")


@pytest.mark.parametrize("encodings", [("utf-8", "cp1252"), ("cp1252", "utf-8")])
def test_a_file_from_windows_gives_the_same_job_as_one_in_utf_8(tmp_path, encodings):
    for seed, name in enumerate("ab"):
        columns = {"Öl °C": FEATURES["sensor"], "state": np.where(N % 3, "Störung", "ok")}
        log(tmp_path / f"{name}.csv", seed, **columns)
    clean = profile(tmp_path)
    assert clean.settings.features == ("temp", "Öl °C")
    for path, encoding in zip(sorted(tmp_path.iterdir()), encodings, strict=True):
        path.write_text(path.read_text("utf-8"), encoding)
    (tmp_path / "Thumbs.db").write_bytes(b"\xd0\xcf\x11\xe0")
    mixed = profile(tmp_path)
    assert (mixed.settings, mixed.labels, mixed.notes) == (
        clean.settings,
        clean.labels,
        clean.notes,
    )
    with pytest.raises(FedbusError, match="Some of the files are UTF-8"):
        profile(tmp_path, encoding="cp1252")


def test_a_version_number_is_no_date(tmp_path):
    path = log(tmp_path / "a.csv", firmware=RANDOM.choice(["1.2.3", "1.10.0"], ROWS))
    assert profile(path).settings.categories == {"firmware": ("1.2.3", "1.10.0")}
