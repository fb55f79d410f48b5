"""A series keeps its held-out stretches when old rows are cut while the agent is not running."""

import numpy as np
import pytest

from fedbus_core.settings.data import DataSettings
from fedbus_edge_client import landmarks
from fedbus_edge_client.data.series import positions
from fedbus_edge_client.data.source import DataSource
from fedbus_edge_client.landmarks import Landmarks
from tests.edge_client.data.test_source import everything
from tests.simulation.disk import Disk

RANDOM = np.random.default_rng(0)
READINGS = {
    "noisy": RANDOM.normal(size=3000).round(2),
    "on or off": np.cumsum(RANDOM.random(3000) < 0.1) % 2,
    "idle at each cut": RANDOM.normal(size=3000).round(2) * (np.arange(3000) % 500 // 100 % 4 > 0),
}


@pytest.fixture
def restarted(tmp_path, monkeypatch):
    """Writes these rows, and returns the last rows of a new agent's examples, on each side."""

    def load(rows, readings="noisy", name="log.csv", **keys):
        lines = (f"{n},{n % 3},{READINGS[readings][n]},{n}\n" for n in rows)
        (tmp_path / name).write_text("time,machine,x1,number\n" + "".join(lines))
        monkeypatch.setattr(Landmarks, "of_agent", Landmarks(load.disk))
        keys = {"window": 8, "stride": 1, "holdout": 0.2} | keys
        settings = DataSettings(target="number", features=["x1"], **keys)
        data = DataSource(tmp_path, settings, None).load()
        return [set(everything(side)[1].ravel().tolist()) for side in (data.train, data.held_out)]

    load.disk = Disk()
    return load


def same_from(first, cut, whole):
    return all(
        {n for n in own if n >= first} == {n for n in other if n >= first} != set()
        for own, other in zip(cut, whole, strict=True)
    )


@pytest.mark.parametrize("readings", READINGS)
@pytest.mark.parametrize("keys", [{}, {"stride": 8}, {"time": "time", "series": "machine"}])
def test_examples_keep_their_side_through_cuts_and_restarts(restarted, readings, keys):
    whole = restarted(range(3000), readings, **keys)
    restarted.disk = Disk()
    restarted(range(1530), readings, **keys)
    restarted(range(37, 2540), readings, **keys)
    assert same_from(1100, restarted(range(1011, 3000), readings, **keys), whole)
    assert len(Landmarks(restarted.disk).all()) == (6 if "series" in keys else 2)


def test_landmarks_do_not_depend_on_where_blocks_end(restarted, monkeypatch):
    whole = restarted(range(2000))
    monkeypatch.setattr(positions, "BLOCK", 7)
    assert same_from(700, restarted(range(601, 2000)), whole)


def test_a_job_with_another_window_in_between_moves_nothing(restarted):
    whole = restarted(range(2000))
    restarted(range(300, 2000), window=5)
    assert same_from(700, restarted(range(601, 2000)), whole)


def test_a_cut_log_keeps_its_stretches_when_it_is_rotated(restarted, tmp_path):
    whole = restarted(range(2000))
    restarted(range(301, 2000))
    (tmp_path / "log.csv").unlink()
    assert same_from(700, restarted(range(601, 2000), name="log.csv.1"), whole)


def test_a_late_row_moves_no_stretch_before_it(restarted):
    before = restarted(n for n in range(2000) if n != 1900)
    after = restarted(range(2000))
    assert [{n for n in side if n < 1900} for side in before] == [
        {n for n in side if n < 1900} for side in after
    ]


def test_an_unchanged_log_writes_nothing_and_a_damaged_file_is_made_anew(restarted):
    first = restarted(range(500))
    stored = restarted.disk.files["landmarks"]
    assert restarted(range(500)) == first and restarted.disk.files["landmarks"] is stored
    restarted.disk.write("landmarks", b"damaged")
    assert restarted(range(500)) == first and restarted.disk.files["landmarks"] == stored


def test_the_landmarks_that_were_read_longest_ago_are_forgotten(monkeypatch):
    monkeypatch.setattr(landmarks, "MOST", 2)
    a, b, c = (landmarks.Landmark(key, 0, 0, 0.5, 0) for key in range(3))
    kept = Landmarks(disk := Disk())
    for new in [a, b], [a], [c]:
        kept.replace([], new)
    assert Landmarks(disk).all() == [a, c]
