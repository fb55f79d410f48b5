"""Which way is better, for the metric that [stop] watches and for the release gate."""

import pytest

from fedbus_core.metrics.comparison import more_is_better
from fedbus_core.settings.job import Job

LOWER = [
    "loss",
    "val_loss",
    "test_rmse",
    "valmse",
    "mape",
    "nll",
    "perplexity",
    "Perplexity",
    "wer",
    "top5_err",
]
HIGHER = ["accuracy", "test_auc", "iou", "recall_error", "test_precision_loss", "f1_error", "score"]


def job_watching(**stop):
    return Job.model_validate({"rounds": 1, "model": {"file": "a.npz"}, "stop": stop})


@pytest.mark.parametrize("metric", LOWER + HIGHER)
def test_the_name_tells_the_goal(metric):
    job = job_watching(metric=metric)
    assert job.stop.better(2, 1) is (metric in HIGHER)
    assert more_is_better(metric.removeprefix("test_"), job) is (metric in HIGHER)


def test_a_goal_overrules_the_name():
    assert job_watching(metric="perplexity", goal="max").stop.better(2, 1)
    assert job_watching(metric="accuracy", goal="min").stop.better(1, 2)
