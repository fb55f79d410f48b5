"""A device's scores as parts that add under masks. A part's name begins with its group:

    train    metrics of training
    score    metrics of the round's model on held-out data
    tally    what is the same for every model, such as the examples of each class
    change   the model's scores less those of the device's release

A value that two sums share, over sets that differ by one device, shows that device's. So the tally
goes only into the final scoring, and into one part. A comparison gives only the change, since the
devices that hold a release may be all but one of those that score. And no value is summed exactly
under two weights: where all devices but one have as many examples, that would solve for the one.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedbus_core import limits, sampling
from fedbus_core.metrics import comparison, names
from fedbus_core.metrics.spread import ANY_VALUE, MAGNITUDES, UP_TO_ONE, Grid, spread_of
from fedbus_core.metrics.tally import Tally
from fedbus_core.onnx.plan import THRESHOLD
from fedbus_core.protocol.comparison import Comparison
from fedbus_core.protocol.device import Announcement
from fedbus_core.screening import loss_of
from fedbus_core.secure.sums import WIDE, Term, largest_term
from fedbus_core.settings.job import Job

# Before a metric's name: how its device weighs it.
WEIGHED, UNWEIGHED = "score/weighed/", "score/unweighed/"
OF_TRAINING, NOT_HELD_OUT = "train/weighed/", "train/not_held_out/"
SPREAD = "score/spread/"
LOSSES, SQUARES = "score/losses", "score/squares"
SKIPPED_ROWS = "tally/skipped_rows"
# A tally of classes has one of three forms. The last is a 2 x 2 matrix, the number of scores that
# differ and yet share a bucket, and each class's histogram.
CLASSES, MATRIX, RANKED = "tally/classes", "tally/matrix", "tally/ranked"
FINAL_BYTES = 192 * limits.KIB  # the most that the parts of a final scoring can have

Terms = Iterator[tuple[str, Term]]


class ChangePart(NamedTuple):
    """The name of a part from the devices that compare the model with one release by one metric.

    Its `content` is one of:

        main, further   a `Change`, by the main metric, or by that of a further output
        spread          the spread of the devices' gains
        classes         how the right predictions of each class change, and then all predictions
    """

    release: str
    content: str
    metric: str

    def __str__(self) -> str:
        return "/".join(("change", *self))

    @classmethod
    def parse(cls, name: str) -> "ChangePart | None":
        group, *fields = name.split("/", 3)
        return cls(*fields) if group == "change" and len(fields) == 3 else None


class Change(NamedTuple):
    """The numbers that a device adds for one metric, each times its examples."""

    weight: float
    difference: float  # the model's metric less the release's
    variance: float  # of one example's difference


def _buckets() -> NDArray[np.uint64]:
    """For the AUC, alike on all devices: 64 for each doubling of a score from 2**-14 to 2**10."""
    bits = np.arange((1023 - 14) << 6, (1023 + 10) << 6, dtype=np.uint64) << np.uint64(46)
    above_zero = bits | np.uint64(1 << 63 | 1 << 45)
    return np.concatenate([-above_zero[::-1], above_zero])


BUCKETS = _buckets()
RANKED_LENGTH = 5 + 2 * len(BUCKETS)


def score_terms(plain: Announcement, job: Job, *, final: bool) -> Terms:
    scores = dict(plain.scores)
    skipped = scores.pop(names.SKIPPED_ROWS, (0, 0))[0]
    for name, (value, weight) in scores.items():
        if name.startswith(names.TRAIN) and not plain.unweighed:
            prefix = OF_TRAINING
        elif plain.held_out == 0 or name in (plain.of_training or ()):
            prefix = NOT_HELD_OUT
        else:
            prefix, weight = (UNWEIGHED, 1.0) if plain.unweighed else (WEIGHED, weight)
        if weight > 0:
            yield prefix + name, Term(np.array([value, 1.0]), WIDE, weight)
    if final and (scores or skipped):
        yield SKIPPED_ROWS, Term(np.array([skipped]), WIDE)
    if plain.held_out == 0:
        return
    tally = Tally.decode(plain.tally) if plain.tally else None
    values = {name: value for name, (value, _) in scores.items()}
    if tally and tally.squares is not None and tally.squares.max() <= largest_term(WIDE):
        values["rmse"] = float(tally.squares.mean()) / tally.examples  # before its root is taken
        yield SQUARES, Term(np.r_[tally.examples, tally.squares], WIDE)
    spreads = {THRESHOLD, job.stop.metric if job.stop else ""}
    if final:
        spreads.add(comparison.spread_metric(values, job) or "")
    for name in sorted(spreads & values.keys()):
        yield SPREAD + name, _spread(values[name], ANY_VALUE)
    if not final and (loss := loss_of(scores)) is not None:
        yield LOSSES, _spread(loss, MAGNITUDES)
    if final and tally and tally.classes is not None:
        yield _tally_term(tally, tally.classes, job)
    for at, compared in enumerate(plain.comparisons or ()):
        part = ChangePart(compared.release, "further" if at else "main", compared.metric)
        for content, term in _change_terms(part.content, compared, job):
            yield str(part._replace(content=content)), term


def class_slot(label: str, job: Job) -> int:
    """Where a class stands in a part. A label that the job does not know may share its place."""
    known = [names.of_class("", job.data.classes, at) for at in range(len(job.data.classes or ()))]
    if label in known:
        return known.index(label)
    return (int(label) if label.isdecimal() else sampling.key(label)) % limits.CLASSES


def _spread(value: float, grid: Grid) -> Term:
    return Term(spread_of(value, grid), 4)


def _slots(classes: int, job: Job) -> int:
    """The same on all devices, so that their parts add, and a size does not show their classes."""
    named = len(job.data.classes or ())
    return named if classes <= named else limits.CLASSES


def _tally_term(tally: Tally, classes: NDArray[Any], job: Job) -> tuple[str, Term]:
    size = _slots(classes.shape[1], job)
    if tally.matrix is None:
        return CLASSES, Term(_padded(classes, (3, size)), 8)
    if tally.histograms:
        distinct = np.unique(np.concatenate([own.buckets for own in tally.histograms]))
        blurred = len(distinct) - len(np.unique(_places(distinct)))
        counts = [np.bincount(_places(h.buckets), h.counts, len(BUCKETS)) for h in tally.histograms]
        return RANKED, Term(np.concatenate([tally.matrix.ravel(), [blurred], *counts]), 8)
    return MATRIX, Term(_padded(tally.matrix, (min(size, limits.MATRIX_CLASSES),) * 2), 8)


def _places(buckets: NDArray[np.uint64]) -> NDArray[Any]:
    """Where a device's own buckets fall among `BUCKETS`."""
    edges = BUCKETS[1:] - np.uint64(1 << 45)
    edges[len(edges) // 2] = 1 << 63  # the two buckets beside zero reach to it
    return np.searchsorted(edges, buckets, side="right")


def _padded(counts: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
    return np.pad(counts, [(0, size - own) for size, own in zip(shape, counts.shape, strict=True)])


def _change_terms(content: str, compared: Comparison, job: Job) -> Terms:
    """By the `content` of their parts."""
    change = Change(1.0, compared.after - compared.before, compared.variance)
    yield content, Term(np.array(change), WIDE, compared.examples or 1.0)
    gain = _gain(compared, job)
    yield "spread", _spread(gain, UP_TO_ONE)
    if compared.classes:
        yield "classes", Term(_class_changes(compared, job), 8)


def _gain(compared: Comparison, job: Job) -> float:
    """From -1 to 1: in points for a rate, and otherwise as a share of the larger figure."""
    before, after = compared.before, compared.after
    more_is_better = bool(comparison.more_is_better(compared.metric, job))
    gain = after - before if more_is_better else before - after
    if gain and not comparison.is_rate(before, after, more_is_better):
        gain /= max(abs(before), abs(after))
    return max(-1.0, min(gain, 1.0))


def _class_changes(compared: Comparison, job: Job) -> NDArray[Any]:
    slots = {label: class_slot(label, job) for label in compared.classes}
    changes = np.zeros((2, _slots(max(slots.values()) + 1, job)))
    for label, counts in compared.classes.items():
        changes[0, slots[label]] += counts.right_after - counts.right_before
        changes[1, slots[label]] += counts.predicted_after - counts.predicted_before
    return changes
