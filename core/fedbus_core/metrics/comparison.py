"""How a candidate scores beside a release, on the same examples, and how much of that is noise."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbus_core.limits import LARGEST_METRIC
from fedbus_core.metrics import names
from fedbus_core.metrics.scored import Scored
from fedbus_core.protocol.comparison import MOST_CLASSES, ClassCounts, Comparison
from fedbus_core.settings.job import Job

# The metrics that can decide, the most telling first, and whether more is better.
DECIDING = {"accuracy": True, "f1": True, "auc": True}
DECIDING |= {"mae": False, "rmse": False, "mse": False, "loss": False}
DEVIATIONS = 2.5  # a sound model is this far below its equal in one comparison of 160
UNKNOWN_EXAMPLES = 1000  # the noise is taken to be that of so many, where nobody gives a count


def more_is_better(metric: str, job: Job) -> bool | None:
    """None for a metric whose direction is not known."""
    if job.stop and metric == job.stop.metric.removeprefix(names.TEST):
        return job.stop.better(1, 0)
    return DECIDING.get(metric, False if "loss" in metric or "error" in metric else None)


def deciding_metric(
    before: Mapping[str, object], after: Mapping[str, object], job: Job
) -> str | None:
    common = [name for name in (*DECIDING, *sorted(before)) if name in before and name in after]
    held_out = (name for name in common if not name.startswith((names.TRAIN, names.TEST)))
    return next((name for name in held_out if more_is_better(name, job) is not None), None)


def is_rate(before: float, after: float, more_is_better: bool) -> bool:
    """As an accuracy is."""
    return more_is_better and 0 <= before <= 1 and 0 <= after <= 1


def guessed_variance(before: float, after: float, rate: bool) -> float:
    """Without each example's scores. Two models for one task make half of their errors alike."""
    if rate:
        return (before * (1 - before) + after * (1 - after)) / 2
    return min((before * before + after * after) / 2, LARGEST_METRIC)


def tolerance(before: float, variance: float, examples: float, rate: bool) -> float:
    """By how much a candidate may be worse, and still count as no worse.

    It is the noise of the examples. On many examples the chance of training itself is more than
    that, so there is a floor. A wild candidate makes the noise large, so there is a ceiling.
    """
    noise, root = DEVIATIONS * math.sqrt(variance / examples), math.sqrt(examples)
    if rate:
        return max(min(max(0.005, (1 - before) / 4), 0.015), min(noise, 1.25 / root))
    return max(0.05 * abs(before), min(noise, max(0.25, DEVIATIONS / root) * abs(before)))


def compare(
    release: str, before: Scored, its_job: Job, after: Scored, job: Job
) -> Comparison | None:
    """None if the two have no metric in common that can decide."""
    old, new = ({name: value for name, (value, _) in s.scores.items()} for s in (before, after))
    metric = "loss" if job.model.autoencoder and "loss" in old.keys() & new else None
    if (metric := metric or deciding_metric(old, new, job)) is None or not math.isfinite(
        old[metric]
    ):
        return None
    more, examples = bool(more_is_better(metric, job)), float(after.examples or 0)
    means, variance = (float(old[metric]), float(new[metric])), None
    if before.errors is not None and after.errors is not None:
        if metric in ("accuracy", "mae", "loss") and before.errors.shape == after.errors.shape:
            means, variance = _paired(before.errors, after.errors)
            means = (1 - means[0], 1 - means[1]) if more else means
    if not abs(means[1]) <= LARGEST_METRIC:
        means, variance = (means[0], -LARGEST_METRIC if more else LARGEST_METRIC), 0.0
    if variance is None:
        variance = guessed_variance(*means, is_rate(*means, more))
    return Comparison(
        release=release,
        metric=metric,
        examples=examples,
        before=max(min(means[0], LARGEST_METRIC), -LARGEST_METRIC),
        after=means[1],
        variance=min(variance, LARGEST_METRIC),
        classes=_classes(_by_class(before, its_job), _by_class(after, job)),
    )


def _paired(before: NDArray[Any], after: NDArray[Any]) -> tuple[tuple[float, float], float]:
    old, new = before.astype(np.float64), after.astype(np.float64)
    with np.errstate(all="ignore"):
        return (float(old.mean()), float(new.mean())), float(np.var(new - old))


def _by_class(scored: Scored, job: Job) -> dict[str, tuple[float, float, float]]:
    """By label: its examples, the right predictions, and all predictions."""
    if scored.tally and scored.tally.classes is not None:
        examples, predicted, right = scored.tally.classes.tolist()
        labels = (names.of_class("", job.data.classes, at) for at in range(len(examples)))
        return dict(zip(labels, zip(examples, right, predicted, strict=True), strict=True))
    # A trainer's own recalls come with no counts. Each stands for ten examples.
    return {
        name.removeprefix(names.RECALL): (10.0, 10 * float(value), 10 * float(value))
        for name, (value, _) in scored.scores.items()
        if name.startswith(names.RECALL) and name != names.RECALL and 0 <= value <= 1
    }


def _classes(
    before: Mapping[str, tuple[float, float, float]],
    after: Mapping[str, tuple[float, float, float]],
) -> dict[str, ClassCounts]:
    counts = {
        label: ClassCounts(examples, before[label][1], right, before[label][2], predicted)
        for label, (examples, right, predicted) in after.items()
        if label in before and (examples or predicted or before[label][2])
    }
    rarest = sorted(counts, key=lambda label: counts[label].examples or math.inf)
    return {label: counts[label] for label in rarest[:MOST_CLASSES]}
