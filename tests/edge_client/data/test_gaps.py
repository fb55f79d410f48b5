import numpy as np
import pytest

from tests.edge_client.data.logs import arrays, load, write

KEYS = {"features": ["hpa", "rh"], "gaps": "keep", "missing": {"rh": [999, "ERR"], "y": [-1]}}


def test_codes_by_column_hold_only_there(tmp_path):
    rows = [(999, 999, 1), (-1, "ERR", 999), (1000, 50, -1), ("ERR", 50, 2), (990, 40, 3)]
    dataset = load(write(tmp_path / "a.csv", ["hpa", "rh", "y"], rows), **KEYS, target="y")
    x, y = arrays(dataset.train)
    np.testing.assert_equal(x, [[999, np.nan], [-1, np.nan], [990, 40]])
    assert (y.tolist(), dataset.skipped) == ([1, 999, 3], {"gap": 1, "bad_number": 1})


def test_codes_by_column_find_the_features_in_cut_windows(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.full((1, 2, 3), 999, np.float32), y=[1.0])
    x, _ = arrays(load(tmp_path / "a.npz", **KEYS, target="y").train)
    np.testing.assert_equal(x, [[[999] * 3, [np.nan] * 3]])


def test_codes_of_a_column_that_the_job_does_not_read_are_refused(tmp_path):
    with pytest.raises(ValueError, match="missing names 'y'"):
        load(tmp_path, **KEYS, target="load")
