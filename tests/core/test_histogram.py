import numpy as np
import pytest

from fedbus_core.metrics.histogram import histograms
from fedbus_core.metrics.tally import Tally
from fedbus_core.settings.job import Job

metrics = pytest.importorskip("sklearn.metrics")

JOB = Job(rounds=1, model={"file": "w.npz"})
SHAPES = {
    "plain": lambda z: z,
    "saturated": lambda z: np.sign(z) * 30 + z / 100,
    "nearly constant": lambda z: np.float32(-3.2 + z * 1e-5),
    "nearly constant, with outliers": lambda z: np.where(abs(z) > 2, 1e4 * z, 0.7 + z * 1e-7),
    "tied": np.round,
    "constant": np.zeros_like,
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("devices", "each"), [(1, 20_000), (60, 1000), (100, 4)])
def test_the_fleets_auc_is_that_of_all_its_scores(shape, devices, each):
    random = np.random.default_rng(0)
    truth = (random.random((devices, each)) < random.random((devices, 1)) ** 3).astype(int)
    odds = SHAPES[shape](random.normal(truth + random.normal(size=(devices, 1)) / 2))
    sent = [Tally.of_classes(t, t, 2, o).encode() for t, o in zip(truth, odds, strict=True)]
    first, *others = tallies = list(map(Tally.decode, sent))
    assert all(tally.adds_up() for tally in tallies) and max(map(len, sent)) < 9000
    expected = metrics.roc_auc_score(truth.ravel(), odds.ravel())
    assert sum(others, first).metrics(JOB)["auc"] == pytest.approx(expected, abs=0.002)


def test_a_bucket_does_not_give_away_an_exact_score():
    scores, positive = np.random.default_rng(0).normal(size=20), np.arange(20) < 5
    exact, nudged = histograms(scores, positive), histograms(scores * (1 + 1e-9), positive)
    assert [part.buckets.tolist() for part in exact] == [part.buckets.tolist() for part in nudged]
