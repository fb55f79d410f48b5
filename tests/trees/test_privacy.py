"""What keeps a row, or one device's sums, from showing in the sums of the fleet."""

import numpy as np
import pytest

from fedbus_core.trees.forest import Forest
from fedbus_core.trees.histograms import COUNTS, NODES, SUMS, Histograms
from fedbus_edge_client.trees import booster
from fedbus_edge_client.trees.rows import BinnedRows, sampled
from fedbus_edge_client.trees.sums import bucket_counts, level_sums
from tests.trees.jobs import dealt, final_forest, forest_after, grown, pumps, start_job, tree_job


def test_a_sum_shows_no_single_row(tmp_path):
    """Bins have 10 rows on average, gradients are rough, and no two rounds have the same rows."""
    brief, examples, forest = forest_after(tmp_path, 6, rows=12_000, trees={"depth": 10})
    job, samples = brief.job, []
    for _ in range(9):
        rows, plan = BinnedRows(examples, job, forest), Histograms(job, forest)
        expected = np.array([node.rows for node in forest.frontier.nodes])
        assert (10 * plan.sizes <= expected[plan.nodes]).all()
        bins = level_sums(rows, job, forest, plan)[SUMS].reshape(-1, plan.channels)
        assert set(np.abs(bins[bins[:, -1] == 1]).ravel()) <= {0, 1, 2, 4, 8, 16, 32}
        samples.append(sampled(rows.keys, job, forest.frontier))
        forest = Forest.decode(grown(brief, forest.data, examples, 1))
    assert all((own != samples[0]).mean() > 0.3 for own in samples[1:])


def test_each_round_sums_a_sample_of_its_own(tmp_path):
    brief, examples, forest = forest_after(tmp_path, 0, rows=3000, trees={"depth": 1})
    job, sizes = brief.job, []
    for _ in range(8):
        if forest.bins.rounds_left:
            counts = bucket_counts(examples, job, forest)[COUNTS]
            sizes.append(counts.sum() // len(forest.bins.edges))
        else:
            rows = BinnedRows(examples, job, forest)
            sizes.append(level_sums(rows, job, forest, Histograms(job, forest))[NODES][0])
        forest = Forest.decode(grown(brief, forest.data, examples, 1))
    assert len(set(sizes)) >= 7 and np.allclose(sizes, 0.8 * len(examples), rtol=0.05)


@pytest.mark.parametrize("leaves_at", [0, 1, 2])
def test_no_sample_is_summed_again_when_a_job_goes_on_from_its_best_forest(
    tmp_path, monkeypatch, leaves_at
):
    sound, draws = booster.level_sums, set()

    def noting(rows, job, forest, plan):
        draws.add(forest.frontier.draw)
        return sound(rows, job, forest, plan)

    monkeypatch.setattr(booster, "level_sums", noting)
    table = pumps()
    table["alarm"] = np.random.default_rng(0).permutation(table["alarm"])  # nothing to learn
    job = tree_job("two classes", rounds=300, stop={"patience": 2})
    fleet = start_job(tmp_path, job, dealt(table, 4))
    best, earlier, ended = final_forest(fleet).frontier.draw, set(draws), fleet.job.round
    draws.clear()
    if not leaves_at:
        fleet["d0"].kill()
    fleet.command("extend", rounds=5)
    if leaves_at:
        fleet.reach(ended + leaves_at)
        fleet.wait(lambda: any(s.machine.round and "d0" in fleet.counted(s) for s in fleet.servers))
        fleet["d0"].kill()
    fleet.wait(lambda: fleet.job.round > ended)
    fleet.finish()
    assert len(draws) >= 5 and draws & earlier == {best}
    # That one has the same forest too, so it is unmasked only over the same devices.
    assert (fleet.history()[ended]["outcome"] == "committed") == bool(leaves_at)


def test_a_forest_whose_predictions_have_not_changed_is_not_scored_again(tmp_path, monkeypatch):
    sound, scored = booster.Booster.score, []

    def noting(self, brief, forest, *rest):
        scored.append(len(forest))
        return sound(self, brief, forest, *rest)

    monkeypatch.setattr(booster.Booster, "score", noting)
    job = tree_job(rounds=10, trees={"min_examples": 5000})  # so no level takes a step
    history = start_job(tmp_path, job, dealt(pumps(), 3)).finish()
    assert ["loss" in line["metrics"] for line in history[5:]] == [True] + [False] * 4
    assert set(scored) == {0, 5}  # the last is the final scoring
