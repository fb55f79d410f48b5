import numpy as np

from fedbus.demo.alone import alone_accuracy
from fedbus.demo.watches import write_demo


def runs_of_readings(windows):
    """Every four readings in a row, which are too many to repeat by chance."""
    return {window[:, at : at + 4].tobytes() for window in windows for at in range(61)}


def test_each_watch_has_every_exercise_and_holds_out_readings_of_its_own(tmp_path):
    _, data = write_demo(tmp_path, rounds=1)
    watches = [dict(np.load(path)) for path in data.iterdir()]
    assert len(watches) == 10
    for watch in watches:
        assert watch["x"].shape[1:] == (6, 64)
        assert set(watch["y"]) == set(watch["y_holdout"]) == set(range(7))
        assert not runs_of_readings(watch["x"]) & runs_of_readings(watch["x_holdout"])


def test_watches_alone_do_far_better_than_chance(tmp_path):
    assert 3 / 7 < alone_accuracy(*write_demo(tmp_path, rounds=3)) < 0.85
