"""The bins that the first rounds find."""

from pathlib import Path

import numpy as np
import pytest

from fedbus.job.submission import prepare
from fedbus_core.trees.forest import BINNING_ROUNDS, GAP, Bins, Forest, Frontier
from fedbus_edge_client.trees.rows import binned, edge_table
from tests.simulation.statistics import csv_text
from tests.trees.jobs import examples_in, grown, tree_job


def edges_of(folder, *tables, seed=0):
    """By column. The rounds are on these tables in turn, and the rest of them on the last."""
    data = {"features": [*tables[0]], "categories": {}}
    job = tree_job("two classes", data=data).model_copy(update={"seed": seed})
    first = prepare(job, Path())
    model = first.weights
    for at, table in enumerate(tables):
        alarm = np.full(len(table[job.data.features[0]]), "no")
        (path := folder / f"{at}.csv").write_text(csv_text(table | {"alarm": alarm}))
        rounds = BINNING_ROUNDS - at if table is tables[-1] else 1
        model = grown(first.brief, model, examples_in(path, first.brief).train, rounds)
    return dict(zip(job.data.features, Forest.decode(model).bins.edges, strict=True))


def test_edges_are_the_quantiles_of_the_pooled_rows_at_any_scale(tmp_path):
    random, rows = np.random.default_rng(0), 30_000
    table = {
        "far": random.normal(1e6, 50, rows),
        "tiny": random.normal(0, 1e-20, rows),
        "tailed": random.lognormal(0, 4, rows),
        "whole": random.integers(-3, 21, rows),
        "rare": (random.random(rows) < 0.002) + 5,
        "constant": np.zeros(rows),
    }
    edges = edges_of(tmp_path, table)
    for name in "far", "tiny", "tailed":
        counts = np.bincount(np.searchsorted(edges[name], table[name].astype(np.float32)))
        assert len(counts) > 150 and counts.max() < rows / 80, name
    assert np.searchsorted(edges["whole"], np.arange(-3, 21)).tolist() == list(range(24))
    assert np.searchsorted(edges["rare"], [5, 6]).tolist() == [0, 1]
    assert not len(edges["constant"])


@pytest.mark.parametrize("values", [2, 5, 24])
def test_each_value_has_its_bin_though_a_sample_misses_all_equal_rows(tmp_path, values):
    for seed in range(6):
        edges = edges_of(tmp_path, {"hour": np.arange(2000) % values}, seed=seed)["hour"]
        assert np.searchsorted(edges, np.arange(values)).tolist() == list(range(values))


def test_a_device_that_is_away_in_the_last_rounds_keeps_its_bins(tmp_path):
    random = np.random.default_rng(0)
    present, away = random.uniform(10, 20, 1000), random.uniform(30, 40, 1000)
    both = {"flow": np.r_[present, away]}
    edges = edges_of(tmp_path, both, both, {"flow": present})["flow"]
    assert np.bincount(np.searchsorted(edges, away)).max() < 150


def test_edges_do_not_close_in_on_single_rows(tmp_path):
    flow = np.random.default_rng(0).normal(1010, 5, 300)
    assert 5 < len(edges_of(tmp_path, {"flow": flow})["flow"]) < len(flow) / 7


@pytest.mark.parametrize("length", [0, 5, -1])
def test_a_forest_that_is_cut_short_is_refused(length):
    whole = Forest.start(Bins(0, [], [], [0.0], [1.0]), Frontier())
    assert Forest.decode(whole).frontier == Frontier()
    with pytest.raises(ValueError, match="cut short"):
        Forest.decode(whole[:length])


def test_a_value_is_in_the_bin_that_a_plain_search_gives():
    random = np.random.default_rng(0)
    edges = [np.sort(random.normal(size=size).astype("f4")) for size in (0, 1, 127, 128, GAP - 1)]
    values = np.r_[-np.inf, np.inf, np.nan, -0.0, *edges, random.normal(size=500)].astype("f4")

    bins = binned(np.tile(values[:, None], len(edges)), edge_table(edges))

    right = [np.where(np.isnan(values), GAP, np.searchsorted(own, values)) for own in edges]
    np.testing.assert_array_equal(bins.T, right)
