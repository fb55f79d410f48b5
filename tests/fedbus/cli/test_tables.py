import csv
import io

import pytest

from fedbus.cli.render.devices import device_lines
from fedbus.cli.render.scores import spread_lines
from fedbus.cli.render.tables import history_lines, jobs_lines, write_csv
from fedbus.client.devices import DeviceFilter, merge
from fedbus_core.protocol.operator import DeviceView
from tests.fedbus.rounds import line


@pytest.mark.parametrize("separator", ",;\t")
def test_no_text_in_the_csv_is_a_formula(separator):
    names = ["=1+1", "a;=1+1", "b, @SUM(1)", "c\t-1", 'd;"+1', "e\n=1"]
    lines = [line(1, metrics=dict.fromkeys(names, 2.5), faults={"d1": names[1]}, digest="=1")]

    write_csv(lines, file := io.StringIO())

    rows = list(csv.reader(io.StringIO(file.getvalue()), delimiter=separator))
    assert len(rows) == 2
    assert not [cell for row in rows for cell in row if cell.strip().startswith(tuple("=+-@"))]


def test_numbers_in_the_csv_stay_numbers():
    write_csv([line(1), line(2, metrics={"reward": -0.5})], file := io.StringIO())

    rows = csv.DictReader(io.StringIO(file.getvalue()))
    assert [(row["round"], row["metrics.reward"]) for row in rows] == [("1", ""), ("2", "-0.5")]


def test_a_metrics_name_cannot_move_the_cursor():
    header, _ = history_lines([line(1, metrics={"\x1b[2J\n": 1})])

    assert "\\x1b[2J\\n" in header


def holds_column(*devices):
    views = [DeviceView(id=f"d{n}", online=True, **own) for n, own in enumerate(devices)]
    header, *rows = device_lines(merge([("s", view) for view in views], "j"), DeviceFilter(), "j")
    cells = slice(header.index("holds"), header.index("error"))
    return [row[cells].strip() for row in rows[: len(views)]], rows[len(views) + 1 : -1]


def test_a_personal_copy_shows_beside_its_release():
    holds = {"holds": {"model": ("j", 5)}}
    shown = holds_column(holds, holds | {"personal": ["model"]}, {})
    assert shown == (["round 5", "round 5 (personal)", "-"], [])


def test_with_several_models_only_an_unusual_round_is_in_a_row():
    usual = {"pump": ("j", 5), "fan": ("k", 9)}
    behind = {"holds": usual | {"pump": ("i", 2)}, "personal": ["fan", "pump"]}
    cells, legend = holds_column(behind, {"holds": usual}, {"holds": usual})
    assert cells == ["fan (personal), pump (round 2 of i, personal)", "fan, pump", "fan, pump"]
    assert [line.partition(", ")[2] for line in legend] == [
        "'fan' is from round 9 of k.",
        "'pump' is from round 5.",
    ]


def test_only_the_newest_ended_query_of_each_kind_is_among_the_jobs():
    kinds = ["stats", "stats", "score", "stats", "train", "score", "train"]
    same = {"name": "n", "time": None, "committed": 1, "rounds": 1, "metrics": {}, "secure": False}
    jobs = [
        same | {"id": str(n), "kind": kind, "phase": "finished" if n else "running"}
        for n, kind in enumerate(kinds)
    ]
    _, *rows, _, note = jobs_lines(jobs)
    assert [row[0] for row in rows] == list("01246") and "2 earlier runs" in note
    assert len(list(jobs_lines(jobs, everything=True))) == 1 + len(jobs)


def test_one_device_has_no_spread():
    quantiles = dict.fromkeys(("0.25", "0.5", "0.75"), 0.5)
    spread = {"metric": "loss", "min": 0.5, "max": 0.5, "quantiles": quantiles}
    one, two = ({"spread": spread | {"devices": n}, "secure": False} for n in (1, 2))
    assert (len([*spread_lines(one)]), len([*spread_lines(two)])) == (0, 1)
