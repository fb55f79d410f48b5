import gzip
import json
import os
import sqlite3
import sys
import zipfile
from contextlib import closing
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from fedbus import FedbusError, load_data
from fedbus_core.errors import DeviceError
from fedbus_core.limits import MIB
from fedbus_core.onnx.plan import ArraySpec, ExampleSpec, X, Y
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.file_reader import FileReader
from fedbus_edge_client.data.formats.detection import open_columns
from fedbus_edge_client.data.source import DataSource
from tests.damage import memory_cap
from tests.edge_client.data.logs import FORMATS, arrays, load, write

NAMES = ["temp", "rh", "state"]
ROWS = [(20.25 + n, 40.5 + n, ["ok", "fault"][n % 2]) for n in range(30)]
KEYS = {"features": ["temp", "rh"], "target": "state", "classes": ["ok", "fault"]}
LINES = [f"{temp},{rh},{state}" for temp, rh, state in ROWS]


def assert_rows(dataset, rows=ROWS):
    x, y = arrays(dataset.train)
    assert x.tolist() == [list(row[:2]) for row in rows]
    assert y.tolist() == [row[2] == "fault" for row in rows]


def each(pattern):
    return "".join(pattern.format(*row, n=n) + "\n" for n, row in enumerate(ROWS))


@pytest.mark.parametrize("ending", FORMATS)
def test_each_format_gives_the_same_rows_and_counts_the_same_gaps(tmp_path, ending):
    write(tmp_path / f"log.{ending}", NAMES, [*ROWS[:9], (None, 1.5, "ok"), *ROWS[9:]])
    assert_rows(dataset := load(tmp_path, **KEYS))
    assert (dataset.skipped, dataset.passed_over) == ({"gap": 1}, [])


@pytest.mark.parametrize("ending", ["csv", "jsonl"])
def test_a_glance_begins_with_few_rows_and_goes_on_to_the_last(tmp_path, ending):
    rows = [(str(n), "a,\n" * (n % 3) + "b") for n in range(3000)]
    with (path := tmp_path / f"log.{ending}").open("w") as file:
        if ending == "csv":
            file.writelines(["n,note\n", *(f'{n},"{note}"\n' for n, note in rows)])
        else:
            file.writelines(json.dumps({"n": n, "note": note}) + "\n" for n, note in rows)
    chunks = list(open_columns(path, DataSettings(features=["n", "note"])).glance([0, 1]))
    assert len(chunks[0].lines) < 300
    assert [row for chunk in chunks for row in zip(*chunk.columns, strict=True)] == rows


def test_cells_of_several_lines_stay_whole_all_through_a_long_file(tmp_path):
    rows = [(n + 0.25, 1.5, "ok") for n in range(30_000)]
    notes = ["shut down,\n" * (n % 7 % 4) + "all well" for n in range(len(rows))]
    lines = [
        f'{t},{rh},"{note}",{state}\n' for (t, rh, state), note in zip(rows, notes, strict=True)
    ]
    lines[:200] = [f"{t},{rh},,{state}\n" for t, rh, state in rows[:200]]
    (tmp_path / "log.csv").write_text("".join(["temp,rh,note,state\n", *lines]))
    assert_rows(dataset := load(tmp_path, **KEYS), rows)
    assert dataset.skipped == {}


INFLUX = "#group,false,false,true,true,true\n#datatype,string,long,double,double,string\n"
INFLUX += "#default,_result,,,,\n,result,table,temp,rh,state\n"
EXPORTS = {
    "Campbell": '"TOA5","Shed","CR300","1","CPU:p","2","Min"\n"TIMESTAMP","RECORD","temp","rh",'
    '"state"\n"TS","RN","Deg C","%",""\n"","","Avg","Smp","Smp"\n'
    + each('"2025-03-01 00:{n:02}:00",{n},{0},{1},"{2}"'),
    "one row of units": "temp;rh;state\n[°C];[%];-\n" + each("{};{};{}").replace(".", ","),
    "HOBO": '"Plot Title: a"\n"#","Temp (LGR S/N: 7, SEN S/N: 7)","RH (LGR S/N: 7)","State"\n'
    + each("{n},{0},{1},{2}"),
    "R write.csv": '"","temp","rh","state"\n' + each('"{n}",{0},{1},"{2}"'),
    "R write.table": '"temp" "rh" "state"\n' + each('"{n}" {0} {1} "{2}"'),
    "R without quotes": "temp rh state\n" + each("{n} {0} {1} {2}"),
    "R with tabs": "temp\trh\tstate\n" + each("1{n}\t{0}\t{1}\t{2}"),
    "R with commas": "temp,rh,state\n" + each("{n},{0},{1},{2}"),
    "R with named rows": "temp rh state\n" + each("pump{n} {0} {1} {2}"),
    "title of one word fewer": "Pump log\ntemp rh state\n" + each("{} {} {}"),
    "InfluxDB": INFLUX + each(",,0,{},{},{}").replace(",,0,30.25", f"\n{INFLUX},,0,30.25"),
    "Grafana": 'sep=,\n"Time","temp","rh","state"\n'
    + each("2025-03-01 00:{n:02}:00,{0} °C,{1}%,{2}"),
    "aligned by spaces": "   temp      rh  state\n" + each("{:7} {:7}  {}"),
    "spaces, and a date": "time temp rh state\n" + each("2025-03-01 00:{n:02}:00 {0} {1} {2}"),
    "savetxt": "# temp rh state\n" + each("{:.18e} {:.18e} {}"),
    "settings above": "Serial,1002,\nRate,60,\n,,\ntemp,rh,state\n" + each("{},{},{}"),
    "columns that change": "temp,rh,state\n"
    + "".join(f"{line}\n" for line in LINES[:9])
    + "rh,volt,temp,state\n"
    + "".join(f"{rh},3.3,{temp},{state}\n" for temp, rh, state in ROWS[9:]),
    "JSON with text": each('{{"temp": "{}", "rh": {}, "state": "{}", "tags": [1, {{"a": 2}}]}}'),
    "JSON array": "[\n" + each('{{"temp": {}, "rh": {}, "state": "{}"}},') + "]\n",
}


@pytest.mark.parametrize("name", EXPORTS)
def test_export_of_a_common_tool_is_read(tmp_path, name):
    (tmp_path / "log.dat").write_text(EXPORTS[name])
    assert_rows(dataset := load(tmp_path, **KEYS))
    assert not dataset.skipped


@pytest.mark.parametrize("empty", range(3))
def test_empty_cell_between_spaces_shifts_no_column(tmp_path, empty):
    rows = [["a", "b", "c"], *([n, 100 + n, 200 + n] for n in range(20))]
    rows[5][empty] = ""
    (tmp_path / "a.txt").write_text("".join("{:<6}{:<6}{:<6}\n".format(*row) for row in rows))
    dataset = load(tmp_path, features=["a", "b", "c"], gaps="keep")
    assert arrays(dataset.train)[0].tolist() == rows[1:5] + rows[6:]
    assert dataset.skipped == {"bad_row": 1}


@pytest.mark.parametrize(
    "text", ["a,b\n" + each("2{n},5,7"), "a b\n" + each("17000000{n:02} {0} {1}")]
)
def test_cell_too_many_is_not_always_a_row_name(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(DeviceError, match="too many cells"):
        load(tmp_path, features=["a", "b"])


def test_file_without_a_header_takes_the_jobs_names_if_they_fit(tmp_path):
    (tmp_path / "a.csv").write_text("boot ok\n" + each("{},{},{}"))
    assert_rows(load(tmp_path, **KEYS, columns=NAMES))
    for columns in None, ["time", *NAMES]:
        with pytest.raises(DeviceError, match=r"3 cells.*--columns"):
            load(tmp_path, **KEYS, columns=columns)
    (tmp_path / "a.csv").write_text(each("{} {}  {}  "))
    assert_rows(load(tmp_path, **KEYS, columns=NAMES))
    (tmp_path / "a.csv").write_text("rh,temp,state\n" + each("{1},{0},{2}"))
    assert_rows(load(tmp_path, **KEYS, columns=NAMES))


@pytest.mark.parametrize("encoding", [None, "cp1252"])
def test_names_and_labels_match_in_a_windows_encoding(tmp_path, encoding):
    text = "Temp °C,rh,state\n" + each("{},{},{}").replace("fault", "Störung")
    (tmp_path / "a.csv").write_bytes(text.encode("cp1252"))
    keys = {"features": ["Temp °C", "rh"], "classes": ["ok", "Störung"], "encoding": encoding}
    assert_rows(load(tmp_path, **KEYS | keys))


def test_columns_that_pandas_numbered_keep_rows_of_the_same_digits(tmp_path):
    (tmp_path / "a.csv").write_text("0,1,2\n0,1,1\n2,0,0\n")
    assert arrays(load(tmp_path, features=["0", "1"]).train)[0].tolist() == [[0, 1], [2, 0]]


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_places_in_a_list_are_columns(tmp_path, ending):
    rows = [([1.5], {"v": [{"a": 7}]})] * 1100 + [(None, None), ([2.5, 3], {"v": []})]
    path = write(tmp_path / f"a.{ending}", ["axes", "motor"], rows)
    x, _ = arrays(load(path, features=["axes.0", "axes.1", "motor.v.0.a"], gaps="keep").train)
    np.testing.assert_equal(x, [[1.5, np.nan, 7]] * 1100 + [[2.5, 3, np.nan]])


def test_nested_json_is_named_by_its_path(tmp_path):
    (tmp_path / "a.jsonl").write_text(
        each('{{"air": {{"temp": {}}}, "v": [0, {}], "state": "{}"}}')
    )
    assert_rows(load(tmp_path, **KEYS | {"features": ["air.temp", "v.1"]}))


def test_parquet_keeps_its_times_structs_and_categories(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    start = datetime(2026, 1, 1, tzinfo=UTC)
    times = [start + timedelta(minutes=n + 100 * (n > 3)) for n in range(7)]
    table = {
        "at": arrow.array(times, arrow.timestamp("ns", "Europe/Berlin")),
        "air": [{"temp": n} for n in range(7)],
        "state": arrow.array(["ok"] * 7).dictionary_encode(),
    }
    parquet.write_table(arrow.table(table), tmp_path / "a.parquet")
    keys = KEYS | {"features": ["air.temp"], "time": "at", "window": 3, "stride": 1}
    assert arrays(load(tmp_path, **keys).train)[0][:, 0, 0].tolist() == [0, 1, 4]


def test_parquet_without_the_extra_says_what_to_install(tmp_path, monkeypatch):
    write(tmp_path / "a.parquet", NAMES, ROWS)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(DeviceError, match=r"fedbus\[parquet\]"):
        load(tmp_path, **KEYS)


def test_sqlite_is_read_while_a_logger_writes_to_its_log(tmp_path):
    path = write(tmp_path / "a.db", NAMES, ROWS[:20])
    source = DataSource(tmp_path, DataSettings(**KEYS, holdout=0), None)
    with closing(sqlite3.connect(path, isolation_level=None)) as logger:
        logger.executescript("PRAGMA journal_mode=WAL; CREATE TABLE notes (text)")
        logger.execute("CREATE INDEX sorted ON log (state, rh, temp)")
        assert_rows(source.load(), ROWS[:20])
        logger.executemany("INSERT INTO log VALUES (?, ?, ?)", ROWS[20:])
        assert_rows(source.load())
        assert not source.load().passed_over
        logger.execute("CREATE TABLE copy AS SELECT * FROM log LIMIT 3")
    with pytest.raises(DeviceError, match="'log', 'copy'"):
        source.load()
    assert_rows(load(path, **KEYS, table="copy"), ROWS[:3])


def test_no_file_in_a_folder_is_passed_over_in_silence(tmp_path):
    write(tmp_path / "log.csv", NAMES, ROWS)
    with zipfile.ZipFile(tmp_path / "book.csv", "w") as book:
        book.writestr("xl/workbook.xml", "")
    (tmp_path / "log.csv.bak").write_text(each("{},{},{}"))
    (tmp_path / "notes.txt").write_text("Oiled the pump.\n" * 1000)
    (tmp_path / "old.csv").write_bytes(bytes(4096))
    os.mkfifo(tmp_path / "pipe.csv")
    assert_rows(dataset := load(tmp_path, **KEYS))
    notes = " ".join(dataset.passed_over)
    for words in (
        "book.csv is an Excel",
        "log.csv.bak",
        "notes.txt",
        "old.csv is filled",
        "pipe.csv",
    ):
        assert words in notes


def test_device_fails_if_most_of_its_data_is_in_files_that_do_not_fit(tmp_path):
    write(tmp_path / "new.csv", ["temp", "humidity", "state"], ROWS)
    write(tmp_path / "old.csv", NAMES, ROWS[:3])
    with pytest.raises(DeviceError) as caught:
        load(tmp_path, **KEYS)
    assert caught.value.kind == "missing_column"


DAMAGE = {
    "21.5048.3,,ok": "bad_number",
    "ERR,48.5,ok": "bad_number",
    "21.5,4\xff\xfe8,ok": "bad_number",
    "21.5,9_80,ok": "bad_number",
    "21.5,48.5,leak": "unknown_label",
    "21.5,48.5,ok26.25,43.5,fault": "bad_row",
    "21.5,4temp,rh,state": "bad_row",
    '21.5,"48.5,ok': "bad_row",
    "21.5,4" + "\0" * 300_000 + ".5,ok": "bad_row",
    "\xff" * 512: "bad_row",
    "rst:0x1 (POWERON_RESET),boot:0x13": "bad_number",
    "21.5,48.5": "gap",
}


@pytest.mark.parametrize("at", [0, 1, 17, 30])
@pytest.mark.parametrize("line", DAMAGE, ids=range(len(DAMAGE)))
def test_damaged_line_costs_only_its_row(tmp_path, line, at):
    lines = ["temp,rh,state", *LINES[:at], line, *LINES[at:], ""]
    (tmp_path / "a.csv").write_bytes("\n".join(lines).encode("latin-1"))
    assert_rows(dataset := load(tmp_path, **KEYS))
    assert dataset.skipped == {DAMAGE[line]: 1}


def test_damaged_json_line_is_counted_and_an_unfinished_one_waits(tmp_path):
    text = write(tmp_path / "a.jsonl", NAMES, ROWS).read_text()
    (tmp_path / "a.jsonl").write_text(f'boot\n{{"temp": 2\n{text}{{"temp": 21.5, "rh": 4')
    assert_rows(dataset := load(tmp_path, **KEYS))
    assert dataset.skipped == {"bad_row": 2}


def test_gzip_that_lacks_its_end_gives_the_rows_before(tmp_path):
    packed = write(tmp_path / "a.csv.gz", NAMES, ROWS).read_bytes()
    (tmp_path / "a.csv.gz").write_bytes(packed[:-30])
    dataset = load(tmp_path, **KEYS)
    assert 15 < len(dataset.train) < 30
    assert_rows(dataset, ROWS[: len(dataset.train)])


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz"])
def test_last_line_without_a_line_end_counts_if_its_time_is_whole(tmp_path, name):
    text = "temp,at\n" + "\n".join(f"{n}.5,2026-01-01T00:0{n}:30" for n in range(5))
    for content, windows in (text, 4), (text[:-3], 3):
        (tmp_path / name).write_bytes((gzip.compress if "gz" in name else bytes)(content.encode()))
        assert (
            len(load(tmp_path, features=["temp"], time="at", window=2, stride=1).train) == windows
        )


@pytest.mark.parametrize(
    ("header", "pattern", "cut"),
    [
        ("n,hpa", "{},{:.2f}", "50,10"),
        ("n,hpa,note", "{},{:.0f},x", "50,101"),
        ("n,hpa,note", "{},{},x", "50,1"),
    ],
)
def test_number_that_a_power_cut_shortened_is_skipped(tmp_path, header, pattern, cut):
    lines = [pattern.format(n, 1010 + n % 7 / 4) for n in range(100)]
    lines[50] = cut
    (tmp_path / "a.csv").write_text("\n".join([header, *lines, ""]))
    dataset = load(tmp_path, features=["n", "hpa"])
    assert (dataset.skipped, arrays(dataset.train)[0][:, 1].min()) == ({"bad_row": 1}, 1010)


@pytest.mark.parametrize("pattern", ["{:g}", "{:.0f}", "{:.2f}"])
def test_numbers_that_are_merely_small_are_not_taken_for_cut_ones(tmp_path, pattern):
    values = np.random.default_rng(0).uniform(0, 2000, 3000).round(1)
    (tmp_path / "a.csv").write_text("n,v\n" + "".join(f"1,{pattern.format(v)}\n" for v in values))
    assert len(load(tmp_path, features=["v"]).train) == len(values)


def test_small_count_that_begins_as_its_neighbours_do_is_kept(tmp_path):
    counts = [*range(1100, 1150), 11, *range(1150, 1200)]
    path = write(tmp_path / "a.csv", ["a", "count"], [(0.5, count) for count in counts])
    assert arrays(load(path, features=["count"]).train)[0][:, 0].tolist() == counts


def test_small_file_that_unpacks_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr("fedbus_edge_client.data.table.UNPACKED_BYTES", MIB)
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros((MIB, 16), np.uint8))
    (tmp_path / "b.csv.gz").write_bytes(gzip.compress(b"x1,x2\n" + b"0,0\n" * 4 * MIB, 1))
    for name in "a.npz", "b.csv.gz":
        with memory_cap(12 * MIB), pytest.raises(DeviceError, match="the limit is 1 MiB"):
            load(tmp_path / name, features=["x1", "x2"], max_examples=100)


def test_rotation_reads_only_the_new_file(tmp_path, monkeypatch):
    source = DataSource(tmp_path, DataSettings(**KEYS, window=4), None)
    for n in range(5):
        write(tmp_path / f"{n}.csv", NAMES, ROWS[n:])
    source.load()
    for n in reversed(range(5)):
        (tmp_path / f"{n}.csv").rename(tmp_path / f"{n + 1}.csv")
    write(tmp_path / "0.csv", NAMES, ROWS)
    paths, read = [], FileReader.read
    monkeypatch.setattr(
        FileReader, "read", lambda own, p, **k: paths.append(p) or read(own, p, **k)
    )
    source.load()
    assert paths == [tmp_path / "0.csv"]


def test_npz_gives_an_array_for_each_named_input_and_target(tmp_path):
    others = (
        ArraySpec(name="mask", shape=(None,), dtype="int64"),
        ArraySpec(name="kind", shape=(), dtype="int64", classes=3),
    )
    keys = {"x_names": ("ids", "x"), "y_names": ("life", "y"), "others": others}
    spec = ExampleSpec(shape=(None,), dtype="int64", target="values", outputs=(1,), **keys)
    ids = np.arange(8).reshape(4, 2)
    np.savez(tmp_path / "a.npz", ids=ids, mask=ids > 2, life=[1, np.nan, 3, 4], kind=[0, 1, 7, 2])
    dataset = load(tmp_path, spec)
    batch = {key: a.tolist() for key, a in dataset.train.take(np.arange(2)).items()}
    mask, kind = (other.key for other in others)
    assert batch == {X: [[0, 1], [6, 7]], Y: [[1], [4]], mask: [[0, 0], [1, 1]], kind: [0, 2]}
    assert dataset.skipped == {"gap": 1, "unknown_label": 1}
    np.savez(tmp_path / "a.npz", ids=ids, life=ids[:, 0], kind=ids[:, 0] % 3)
    with pytest.raises(DeviceError, match="no 'mask'"):
        load(tmp_path, spec)


def test_load_data_takes_the_table_as_a_dict(tmp_path):
    path = write(tmp_path / "a.csv", NAMES, ROWS)
    assert load_data(path, KEYS | {"holdout": 0}).y.tolist() == [0, 1] * 15
    for keys, cause in ({"windw": 3}, "no key 'windw'"), ({"horizon": 3}, "needs a window"):
        with pytest.raises(FedbusError, match=cause):
            load_data(path, KEYS | keys)


@pytest.mark.parametrize("ending", ["csv", "jsonl", "db"])
@pytest.mark.parametrize(
    "cells", [["2.13 K", 950] * 9, ["2.13 K"] * 20 + [950] * 4, [950] * 20 + ["2.13 K"] * 4]
)
def test_column_with_and_without_a_unit_is_refused(tmp_path, ending, cells):
    path = write(tmp_path / f"a.{ending}", ["rpm", "b"], [(cell, 1) for cell in cells])
    with pytest.raises(DeviceError, match=r"'rpm' with both .*no unit") as caught:
        load(path, features=["rpm", "b"])
    assert caught.value.kind == "mixed_units"


def test_stray_number_without_the_unit_is_skipped_but_zeros_and_codes_need_none(tmp_path):
    cells = ["2.5 K"] * 9 + [950] + [0, -1] * 5
    path = write(tmp_path / "a.csv", ["rpm", "b"], [(cell, 1) for cell in cells])
    dataset = load(path, features=["rpm", "b"], missing=[-1])
    assert arrays(dataset.train)[0][:, 0].tolist() == [2.5] * 9 + [0] * 5
    assert dataset.skipped == {"bad_number": 1, "gap": 5}


@pytest.mark.parametrize("ending", ["csv", "jsonl", "db", "parquet"])
def test_a_wide_table_comes_in_chunks_of_many_rows(tmp_path, ending):
    names, x = [f"p{n}" for n in range(1500)], np.arange(900_000).reshape(600, -1) % 997
    path = write(tmp_path / f"wide.{ending}", names, x.tolist())

    chunks = list(open_columns(path, DataSettings()).chunks(range(len(names))))

    assert len(chunks[-2].lines) >= 100
    np.testing.assert_array_equal(np.hstack([np.array(c.columns, int) for c in chunks]), x.T)
