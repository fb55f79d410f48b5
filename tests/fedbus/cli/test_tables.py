import csv
import io

import pytest

from fedbus.cli.render.tables import history_lines, write_csv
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
