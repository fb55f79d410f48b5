import re

import pytest

from fedbus.cli.render.statistics import statistics_lines
from fedbus.client.statistics import describe
from tests.simulation.statistics import findings, fleet_holding

NOON = 1_800_014_400  # on 15 January 2027, in UTC


def figures(folder, name, values):
    """The column's mean, standard deviation, and 1%, 50% and 99% quantiles, as they are shown."""
    table = f"{name},other\n" + "".join(f"{value},{at % 7}\n" for at, value in enumerate(values))
    stats = describe(findings(fleet_holding(folder, [table]), plain=True)) | {"secure": False}
    row = next(line for line in statistics_lines(stats) if line.startswith(f"{name} "))
    return re.split(r"  +", row)[4:9]


@pytest.mark.parametrize("ticks", [1, 10**3, 10**6])
def test_unix_times_are_shown_as_dates(tmp_path, ticks):
    times = [(NOON + 30 + 60 * minute) * ticks for minute in range(-100, 101)]

    mean, std, low, median, high = figures(tmp_path, "time", times)

    assert (mean, std) == ("2027-01-15T12:00Z", "58 min")
    assert "2027-01-15T10:20Z" <= low < "2027-01-15T10:27Z" < median < high <= "2027-01-15T13:40Z"


@pytest.mark.parametrize(
    ("name", "values"),
    [("time", range(0, 20_100, 100)), ("bytes", [NOON + at**2 * 37 % 101 for at in range(201)])],
)
def test_an_uptime_or_a_large_reading_stays_a_number(tmp_path, name, values):
    assert float(figures(tmp_path, name, values)[0]) == pytest.approx(sum(values) / len(values))
