"""How a candidate scores beside a release on one set of data, and how much of that is noise."""

import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedbus_core.limits import LARGEST_METRIC
from fedbus_core.metrics import names
from fedbus_core.metrics.scored import Scored
from fedbus_core.onnx.plan import THRESHOLD
from fedbus_core.protocol.comparison import MOST_CLASSES, MOST_COMPARISONS, ClassCounts, Comparison
from fedbus_core.settings.job import Job

DECIDING = "accuracy", "f1", "auc", "mae", "rmse", "mse", "loss"  # the most telling first
DEVIATIONS = 2.5  # a sound model is this far below its equal in one comparison of 160
UNKNOWN_EXAMPLES = 1000  # the noise is taken to be that of so many, where nobody gives a count
# Two runs of one job differ by chance however many examples judge them, so this much always passes:
# a quarter of a rate's errors, within these bounds, or this share of any other metric.
LEAST_POINTS, LEAST_SHARE = (0.005, 0.015), 0.05
# A wild candidate makes the noise large, so it counts only up to that of a rate near one half, or
# up to this share of any other metric.
MOST_NOISE_SHARE = 0.25


class Side(NamedTuple):
    """One of the two models: its scores, and the job that it is from."""

    scored: Scored
    job: Job

    @property
    def values(self) -> dict[str, float]:
        return {name: float(value) for name, (value, _) in self.scored.scores.items()}


def more_is_better(metric: str, job: Job) -> bool | None:
    """None for a metric whose direction is not known."""
    if job.stop and metric == job.stop.metric.removeprefix(names.TEST):
        return job.stop.better(1, 0)
    return names.more_is_better(metric)


def is_rate(before: float, after: float, more_is_better: bool) -> bool:
    """Whether the metric is a share of right answers, as accuracy is, and so counts in points."""
    return more_is_better and 0 <= before <= 1 and 0 <= after <= 1


def tolerance(before: float, variance: float, examples: float, rate: bool) -> float:
    """By how much a candidate may be worse, and still count as no worse."""
    noise = DEVIATIONS * math.sqrt(variance / examples)
    most = DEVIATIONS / math.sqrt(examples)
    if rate:
        return max(float(np.clip((1 - before) / 4, *LEAST_POINTS)), min(noise, most / 2))
    return max(LEAST_SHARE * abs(before), min(noise, max(MOST_NOISE_SHARE, most) * abs(before)))


def compare(release: str, old: Side, new: Side) -> tuple[Comparison, ...]:
    """By the main metric, and then by each further output or target. Empty without a metric.

    `release` is the digest of the old model's weights.
    """
    before, after, job = old.values, new.values, new.job
    common = [name for name in before if name in after and math.isfinite(before[name])]
    if (metric := _main(common, job)) is None:
        return ()
    examples = min(filter(None, (old.scored.examples, new.scored.examples)), default=0)

    def one(metric: str, before: float, after: float, variance: float | None = None) -> Comparison:
        more = bool(more_is_better(metric, job))
        if not abs(after) <= LARGEST_METRIC:
            after, variance = -LARGEST_METRIC if more else LARGEST_METRIC, 0.0
        before = max(min(before, LARGEST_METRIC), -LARGEST_METRIC)
        if variance is None:
            variance = _guessed_variance(before, after, is_rate(before, after, more))
        return Comparison(
            release=release,
            metric=metric,
            examples=examples,
            before=before,
            after=after,
            variance=min(variance, LARGEST_METRIC),
        )

    with np.errstate(all="ignore"):
        figures = _main_figures(metric, old, new)
    main = one(metric, *figures).model_copy(update={"classes": _classes(old, new)})
    further = [one(*row) for row in _further(common, old, new)]
    return main, *further[: MOST_COMPARISONS - 1]


def spread_metric(metrics: Collection[str], job: Job) -> str | None:
    """The one of these whose spread over the devices is shown."""
    others = (names.TRAIN, names.TEST, names.SKIPPED_ROWS, names.IMBALANCE, *names.PER_CLASS)
    own = [name for name in metrics if name != THRESHOLD and not name.startswith(others)]
    return _main(own, job) or min(own, default=None)


def _main(metrics: Collection[str], job: Job) -> str | None:
    return "loss" if job.model.autoencoder and "loss" in metrics else _deciding(metrics, job)


def _deciding(common: Collection[str], job: Job, ending: str = "") -> str | None:
    preferred = [name + ending for name in DECIDING]
    for name in (*preferred, *(() if ending else sorted(common))):
        held_out = name in common and not name.startswith((names.TRAIN, names.TEST))
        if held_out and more_is_better(name, job) is not None:
            return name
    return None


def _main_figures(metric: str, old: Side, new: Side) -> tuple[float, float, float | None]:
    """The metric before and after, and the variance of one example's difference if it is known."""
    a, b = old.scored, new.scored
    if old.job.data.scale != new.job.data.scale and a.squares is not None and b.squares is not None:
        # An autoencoder's errors are in units of its job's `scale`. Both take the release's.
        units = np.square(np.divide(new.job.data.scale or 1, old.job.data.scale or 1)).reshape(
            -1, 1
        )
        converted = b.squares.reshape(len(units), -1) * units
        return float(a.squares.mean()), float(converted.mean()), None
    if a.errors is None or b.errors is None or metric not in ("accuracy", "mae", "loss"):
        return old.values[metric], new.values[metric], None
    first, second = a.errors.astype(np.float64), b.errors.astype(np.float64)
    # Examples that are not the same, as with another stride, differ as any two would.
    variance = np.var(second - first) if first.shape == second.shape else first.var() + second.var()
    if metric == "accuracy":
        first, second = 1 - first, 1 - second
    return float(first.mean()), float(second.mean()), float(variance)


def _further(common: Collection[str], old: Side, new: Side) -> Iterator[tuple[str, float, float]]:
    """The main metric is of the first output, and a target of large numbers hides the others."""
    for output in list(new.job.model.losses)[1:]:
        if name := _deciding(common, new.job, f"_{output}"):
            yield name, old.values[name], new.values[name]
    before, after = rmse_by_target(old), rmse_by_target(new)
    if 1 < len(before) == len(after) < MOST_COMPARISONS:
        yield from zip(after, before.values(), after.values(), strict=True)


def rmse_by_target(side: Side) -> dict[str, float]:
    tally, targets = side.scored.tally, side.job.data.targets
    if tally is None or tally.squares is None:
        return {}
    totals = enumerate(tally.squares.tolist())
    return {names.of_class("rmse_", targets, at): math.sqrt(t / tally.examples) for at, t in totals}


def _guessed_variance(before: float, after: float, rate: bool) -> float:
    """Without each example's scores. Two models for one task make half of their errors alike."""
    if rate:
        return (before * (1 - before) + after * (1 - after)) / 2
    return (before * before + after * after) / 2


def by_class(side: Side) -> dict[str, NDArray[Any]]:
    """By label: its examples, all predictions of it, and the right ones."""
    tally, classes = side.scored.tally, side.job.data.classes
    if tally and tally.classes is not None:
        return {names.of_class("", classes, at): row for at, row in enumerate(tally.classes.T)}
    # A trainer's own recalls come with no counts. Each stands for ten examples.
    return {
        name.removeprefix(names.RECALL): 10 * np.array([1, value, value])
        for name, value in side.values.items()
        if name.startswith(names.RECALL) and name != names.RECALL and 0 <= value <= 1
    }


def _classes(old: Side, new: Side) -> dict[str, ClassCounts]:
    """Other features or windows hold out other examples. Counts are then cut to the fewer."""
    sides = by_class(old), by_class(new)
    totals = [max(1.0, sum(float(row[0]) for row in side.values())) for side in sides]
    counts = {}
    for label in sides[0].keys() & sides[1].keys():
        examples = min(float(side[label][0]) for side in sides)
        right, predicted = [], []
        for side, total in zip(sides, totals, strict=True):
            own, predictions, hits = side[label].tolist()
            right.append(hits * examples / own if own else 0.0)
            predicted.append(right[-1] + (predictions - hits) * min(totals) / total)
        if examples or any(predicted):
            counts[label] = ClassCounts(examples, right[0], right[1], predicted[0], predicted[1])
    rarest = sorted(counts, key=lambda label: (counts[label].examples or math.inf, label))
    return {label: counts[label] for label in rarest[:MOST_CLASSES]}
