import numpy as np

from fedbus_edge_client.data.holdout import held_rows


def test_the_rows_held_out_are_those_of_release_0_1_0():
    """Otherwise an upgraded device would score a model on rows that it has trained on."""
    held = held_rows(np.arange(60.0).reshape(30, 2), 0.3)
    assert np.flatnonzero(held).tolist() == [0, 8, 14, 15, 18, 19, 24, 25, 27, 28, 29]
