from datetime import datetime, timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedbus_core.errors import DeviceError
from tests.edge_client.data.logs import FORMATS, arrays, load, write

START = datetime(2025, 2, 27, 23, 50)


def minute(n):
    return START + timedelta(minutes=int(n))


def windows(path, **keys):
    keys = {"features": ["n"], "window": 3, "stride": 1} | keys
    return arrays(load(path, **keys).train)[0][:, 0].tolist()


@pytest.mark.parametrize("in_turns", [False, True])
@pytest.mark.parametrize("time", [None, "at"])
def test_no_window_spans_two_machines(tmp_path, in_turns, time):
    rows = [(n, f"m{machine}", 10 * machine + n) for machine in range(3) for n in range(4)]
    path = write(tmp_path / "a.csv", ["at", "unit", "n"], sorted(rows) if in_turns else rows)
    firsts = 0, 1, 10, 11, 20, 21
    assert windows(path, series="unit", time=time) == [[n, n + 1, n + 2] for n in firsts]


SPELLINGS = {
    "ISO": lambda at: at.isoformat(),
    "with a zone": lambda at: f"{at}.000+01:00",
    "day first": lambda at: f"{at:%d.%m.%Y %H:%M}",
    "month first": lambda at: f"{at.month}/{at.day}/{at:%y %I:%M:%S %p}",
    "month by name": lambda at: f"{at:%d-%b-%Y %H:%M:%S}",
    "digits only": lambda at: f"{at:%Y%m%d%H%M}",
    "Unix seconds": lambda at: (at - datetime(1970, 1, 1)).total_seconds(),
    "Unix milliseconds": lambda at: int((at - datetime(1970, 1, 1)).total_seconds() * 1000),
}


@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_no_window_spans_a_pause(tmp_path, spelling, newest_first):
    minutes = [*range(20), *range(26 * 1440, 26 * 1440 + 20)]  # each passes a midnight
    rows = [(SPELLINGS[spelling](minute(n)), n) for n in minutes]
    path = write(tmp_path / "a.csv", ["at", "n"], rows[::-1] if newest_first else rows)
    assert windows(path, time="at") == [[n, n + 1, n + 2] for n in minutes if n + 2 in minutes]


def test_date_and_time_may_stand_in_two_columns(tmp_path):
    minutes = [*range(6, 12), *range(1452, 1456)]
    rows = [(f"{minute(n):%d/%m/%Y}", f"{minute(n):%H.%M.%S}", n) for n in minutes]
    path = write(tmp_path / "a.csv", ["date", "time", "n"], rows)
    assert [w[0] for w in windows(path, time=["date", "time"])] == [6, 7, 8, 9, 1452, 1453]


def test_clock_that_was_set_back_begins_a_new_series(tmp_path):
    path = write(tmp_path / "a.csv", ["ms", "n"], [(n % 50 * 1000 + n % 3, n) for n in range(100)])
    assert [w[0] for w in windows(path, time="ms")] == [*range(48), *range(50, 98)]


def test_uneven_steps_are_no_pauses(tmp_path):
    times = np.random.default_rng(0).exponential(5, 500).cumsum()
    times[300:] += 3600
    path = write(tmp_path / "a.csv", ["at", "n"], list(zip(times, range(500), strict=True)))
    assert [w[0] for w in windows(path, time="at")] == [*range(298), *range(300, 498)]


@pytest.mark.parametrize(
    ("gaps", "first"),
    [
        ("skip", []),
        ("fill", [[0, 1, 1, 3], [1, 3, 3, 5], [3, 3, 5, 6], [3, 5, 6, 7]]),
        ("keep", [[0, 1, -1, 3], [-1, 3, -1, 5], [3, -1, 5, 6], [-1, 5, 6, 7]]),
    ],
)
def test_code_and_missing_row_are_gaps_in_a_window(tmp_path, gaps, first):
    rows = [(n, -200 if n in (2, 9) else n) for n in range(10) if n != 4]
    path = write(tmp_path / "a.csv", ["at", "n"], rows)
    found = np.nan_to_num(windows(path, time="at", window=4, gaps=gaps, missing=[-200]), nan=-1)
    last = {"skip": [], "fill": [[6, 7, 8, 8]], "keep": [[6, 7, 8, -1]]}[gaps]
    assert found.tolist() == [*first, [5, 6, 7, 8], *last]


def test_few_empty_cells_cost_few_windows(tmp_path):
    random = np.random.default_rng(0)
    rows = [[None if random.random() < 0.005 else 1.5 for _ in range(8)] for _ in range(2000)]
    path = write(tmp_path / "a.csv", [f"x{n}" for n in range(8)], rows)
    assert len(load(path, window=60, stride=1).train) < 400
    assert len(load(path, window=60, stride=1, gaps="keep").train) == 2000 - 59


def test_category_is_its_place_and_a_new_one_is_a_gap(tmp_path):
    rows = [(1, "Run"), (None, "idle"), (3, "boost"), (4, "run")]
    path = write(tmp_path / "a.csv", ["n", "mode"], rows)
    keys = {"features": ["n", "mode"], "categories": {"mode": ["idle", "run"]}, "mean": [9, 0]}
    assert arrays(load(path, **keys, gaps="fill").train)[0].tolist() == [
        [1, 1],
        [9, 0],
        [3, 0],
        [4, 1],
    ]
    assert load(path, **keys).skipped == {"gap": 1, "unknown_label": 1}


@given(window=st.integers(1, 12), horizon=st.integers(1, 9), stride=st.integers(1, 25))
def test_forecast_targets_lie_ahead_and_none_leaks(tmp_path_factory, window, horizon, stride):
    path = write(tmp_path_factory.mktemp("f") / "a.csv", ["n", "m"], [(n, -n) for n in range(900)])
    keys = {"window": window, "horizon": horizon, "stride": stride, "holdout": 0.2}
    dataset = load(path, features=["n"], target=["n", "m"], **keys)
    seen = []
    for x, y in map(arrays, (dataset.train, dataset.held_out)):
        assert len(x) and (y == (x[:, 0, -1:] + horizon) * [1, -1]).all()
        seen.append({*x.ravel(), *y[:, 0]})
    assert not seen[0] & seen[1]


@pytest.mark.parametrize("share", [0.1, 0.2])
def test_many_short_series_hold_out_about_their_share(tmp_path, share):
    random, sizes = np.random.default_rng(0), []
    for _ in range(100):
        np.savez(tmp_path / "a.npz", x=random.normal(size=(random.integers(150, 260), 2)))
        dataset = load(tmp_path, window=30, stride=1, holdout=share)
        sizes.append((len(dataset.held_out), len(dataset.held_out) + len(dataset.train)))
    held, total = np.array(sizes).T
    assert held.sum() / total.sum() == pytest.approx(share, rel=0.2)
    assert (held > 0).mean() > 0.7 and (held / total).max() < 3 * share


def test_split_does_not_depend_on_the_scaling_or_on_how_gaps_are_treated(tmp_path):
    rows = [(n, -999 if n % 9 == 0 else n % 5) for n in range(300)]
    path = write(tmp_path / "a.csv", ["x1", "x2"], rows)
    other = {"mean": [0, 0], "scale": [100, 1], "gaps": "fill", "missing": [-999]}
    plain, scaled = (arrays(load(path, holdout=0.3, **k).held_out)[0][:, 0] for k in ({}, other))
    assert plain.tolist() == scaled.tolist()


LONG = {"time": "at", "names_from": "name", "values_from": "value", "features": ["temp", "door"]}
LONG |= {"target": "rh", "categories": {"door": ["shut", "open"]}}


@pytest.mark.parametrize("ending", FORMATS)
def test_single_readings_are_laid_side_by_side(tmp_path, ending):
    def at(n, late):
        return (minute(n) + timedelta(seconds=late)).isoformat()

    rows = [(at(n, n % 3 - 1), "rh", "unavailable" if n == 4 else f"{50 + n}") for n in range(30)]
    rows += [(at(n, 2), "temp", f"{n}.5") for n in range(0, 10, 2)]  # slower, and then it dies
    rows += [(at(0, 0), "door", "shut"), (at(6, 3), "door", "open"), (at(1, 0), "other", "on")]
    path = write(tmp_path / f"a.{ending}", ["at", "name", "value"], rows)
    x, y = arrays(load(path, **LONG, interval=60).train)
    kept = [n for n in range(19) if n != 4]
    assert y.tolist() == [50 + n for n in kept]
    assert x.tolist() == [[min(n - n % 2, 8) + 0.5, n >= 6] for n in kept]


def test_single_readings_of_two_machines_are_not_mixed(tmp_path):
    names = {"temp": 0, "rh": 100}
    rows = [
        (n, host, k, v + n + host) for n in range(9) for host in (0, 20) for k, v in names.items()
    ]
    path = write(tmp_path / "a.csv", ["at", "host", "name", "value"], rows)
    keys = LONG | {"features": ["temp"], "categories": None, "interval": 1}
    with pytest.raises(DeviceError, match="series"):
        load(path, **keys)
    x, y = arrays(load(path, **keys, series="host").train)
    assert x[:, 0].tolist() == (y - 100).tolist() == [*range(9), *range(20, 29)]
    assert arrays(load(path, **keys | {"interval": 3}).train)[1].tolist() == [121, 124, 127, 128]


def test_single_readings_need_an_interval(tmp_path):
    with pytest.raises(ValueError, match="names_from needs interval"):
        load(tmp_path, **LONG)


def test_files_that_are_each_too_short_are_named_as_the_cause(tmp_path):
    for day in range(3):
        write(tmp_path / f"{day}.csv", ["x1"], [(n % 5,) for n in range(24)])
    with pytest.raises(DeviceError, match="end of each file is a break"):
        load(tmp_path, features=["x1"], window=48)
