"""Sums that cannot be true or may not fit their integers, and devices whose data is broken."""

from dataclasses import replace

import numpy as np
import pytest

import fedbus
from fedbus_core.trees.forest import Forest
from fedbus_core.trees.histograms import COUNTS, NODES, RESIDUALS, SUMS, Histograms, sample_share
from fedbus_edge_client.trees import booster
from fedbus_edge_client.trees.rows import BinnedRows
from fedbus_edge_client.trees.sums import bucket_counts, level_sums
from fedbus_fl_server.trees.binning import Binning
from fedbus_fl_server.trees.growth import Growth
from tests.simulation.statistics import csv_text
from tests.trees.jobs import (
    FEATURES,
    dealt,
    final_forest,
    forest_after,
    grown,
    pumps,
    start_job,
    tree_job,
)


def next_round(brief, examples, forest):
    """The server's step, and a sound device's sums."""
    job = brief.job
    if forest.bins.rounds_left:
        return Binning(job, forest), bucket_counts(examples, job, forest)
    rows = BinnedRows(examples, job, forest)
    return Growth(job, forest), level_sums(rows, job, forest, Histograms(job, forest))


@pytest.mark.parametrize("secure", [False, True])
def test_garbage_never_grows_a_level(tmp_path, monkeypatch, secure):
    sound, draws = booster.level_sums, []

    def faulty(rows, job, forest, plan):
        sums = sound(rows, job, forest, plan)
        if len(forest) == 2 and not draws:
            draws.append(forest.frontier.draw)
            sums[SUMS][0] += 1
        return sums

    monkeypatch.setattr(booster, "level_sums", faulty)
    fleet = start_job(tmp_path, tree_job(trees={"secure": secure}), dealt(pumps(), 4))
    forest, line = final_forest(fleet), fleet.history()[7]
    if secure:  # the next round sums other rows
        assert (line["outcome"], line["refused"]) == ("skipped", {"garbage": 4})
        assert forest.frontier.draw == 18 and "loss" not in fleet.history()[8]["metrics"]
    else:
        assert (line["updates"], list(line["faults"].values())) == (3, ["wrong_sums"])
    assert len(forest) == 12


@pytest.mark.parametrize(
    ("task", "rounds", "part", "added"),
    [
        ("classes", 1, COUNTS, {0: 1}),  # one column has more rows than the others
        ("classes", 1, COUNTS, {0: -999, 1: 999}),
        # A bin of three classes has five sums. These leave the histogram's totals as they are.
        ("classes", 5, SUMS, {0: 20_000, 5: -20_000}),  # more than its rows can give
        ("two classes", 5, SUMS, {1: -1, 4: 1}),  # a second derivative below zero
        ("classes", 5, NODES, {0: 1}),
        ("classes", 5, NODES, {1: 10**6}),
        ("numbers", 5, RESIDUALS, {-1: 2}),
        ("numbers", 6, RESIDUALS, {-1: 1}),
        ("numbers", 6, RESIDUALS, {-1: 10**6}),
        ("numbers", 6, RESIDUALS, {0: -50, -1: 50}),
    ],
)
def test_sums_that_cannot_be_true_are_found(tmp_path, task, rounds, part, added):
    brief, examples, forest = forest_after(tmp_path, rounds, task)
    step, sums = next_round(brief, examples, forest)
    assert step.could_be(sums, len(examples)) and not step.could_be(sums, len(examples) // 2)
    factor = sums[SUMS][1] + 1 if task == "two classes" else 1
    sums[part][list(added)] += factor * np.array(list(added.values()))
    assert not step.could_be(sums, len(examples))


@pytest.mark.parametrize("rounds", [1, 5, 6])
def test_a_claim_of_many_examples_does_not_shrink_the_samples(tmp_path, rounds):
    step, sums = next_round(*forest_after(tmp_path, rounds))
    assert sample_share(Forest.decode(step.grown(sums, 10**15)).frontier) == 0.8


@pytest.mark.parametrize("rounds", [4, 5, 6])
def test_sums_have_room_for_a_large_device_that_has_missed_a_round(tmp_path, rounds):
    brief, large, forest = forest_after(tmp_path, rounds, rows=12_000)
    _, small, _ = forest_after(tmp_path, 0, rows=300)
    forest = Forest.decode(grown(brief, forest.data, small, 1))
    growth, sums = next_round(brief, large, forest)
    assert sums[NODES].max() > 2**15 and growth.layout[0].width == 4


def test_a_device_with_a_broken_target_is_named_and_changes_no_tree(tmp_path):
    data = {"target": "power", "target_mean": [3.8e5], "target_std": [1.6e5]}
    *sound, broken = dealt(pumps(), 4)
    forests = []
    for tables in sound, [*sound, broken | {"power": broken["power"] * 1000}]:
        (folder := tmp_path / str(len(tables))).mkdir()
        fleet = start_job(folder, tree_job("numbers", 9, data=data), tables)
        forests.append([level.packed() for level in final_forest(fleet).levels()])
    assert forests[0] == forests[1]
    assert fleet.history()[0]["faults"] == {"d3": "out_of_scale:power"}


def test_a_run_of_a_job_without_target_mean_leaves_a_broken_target_out(tmp_path):
    *sound, broken = dealt(pumps(), 4)
    job = {"rounds": 9, "model": {"loss": "mse"}, "trees": {"secure": False}}
    job["data"], lines = FEATURES | {"target": "power"}, []
    for tables in sound, [*sound, broken | {"power": broken["power"] * 1000}]:
        for at, own in enumerate(tables):
            (tmp_path / f"d{at}.csv").write_text(csv_text(own))
        lines.append(fedbus.run(job, data=tmp_path).history)
    assert lines[1][-1]["metrics"]["rmse"] == pytest.approx(lines[0][-1]["metrics"]["rmse"])
    assert lines[1][0]["faults"] == {"d3": "out_of_scale:power"}


def test_sums_that_may_have_wrapped_around_are_not_used(tmp_path):
    """As when a large device joins, after a round that has chosen 16 bits."""
    brief, examples, forest = forest_after(tmp_path, 6, rows=12_000, trees={"depth": 10})
    nodes = tuple(node._replace(mass=1, rows=20) for node in forest.frontier.nodes)
    forest = replace(forest, frontier=forest.frontier._replace(nodes=nodes))
    job, growth = brief.job, Growth(brief.job, forest)
    sums = level_sums(BinnedRows(examples, job, forest), job, forest, Histograms(job, forest))
    wrapped = sums | {SUMS: sums[SUMS].astype(np.int16).astype(np.int64)}
    assert growth.layout[0].width == 2 and (wrapped[SUMS] != sums[SUMS]).any()
    assert growth.could_be(wrapped, len(examples))
    *_, last = Forest.decode(growth.grown(wrapped, len(examples))).levels()
    is_large = sums[NODES][len(nodes) :] >= 2**15
    assert not last.steps[is_large].any() and last.steps[~is_large].any()
