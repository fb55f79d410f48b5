"""The devices' comparisons of a candidate with their releases, and whether it is worse."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fedbus_core.metrics import comparison
from fedbus_core.metrics.comparison import UNKNOWN_EXAMPLES
from fedbus_core.protocol.comparison import ClassCounts, Comparison
from fedbus_core.settings.job import Job

MOST_GROUPS = 256
MOST_CLASSES = 2000
FEWEST_CLUSTERS = 5  # devices, from which the spread between them can be estimated
# What a part may lose while the whole is no worse: the devices but one, or one further output.
PART_POINTS, PART_SHARE = 0.04, 0.25
TRADED_POINTS = 0.1  # the most accuracy that class weights may give up for a rare class
# A class has collapsed if its recall has halved, and fallen by this much at least,
COLLAPSE_POINTS = 0.3
COLLAPSE_F1 = 0.6  # and this share of its F1 is left at most,
COLLAPSE_DEVIATIONS = 2.2  # and the fall is this far beyond chance.
FADED_POINTS = 0.5  # the recall that a class may lose over several releases


class Worse(NamedTuple):
    """A metric by which the candidate is worse."""

    metric: str
    before: float
    after: float
    without: str | None = None  # the device that was left out of both figures
    because_of: str | None = None  # the device without which it would be no worse
    relative: bool = False  # only the difference of the two figures is known


class Margin(NamedTuple):
    """What the candidate loses by a metric, beside what the noise of the data explains."""

    figures: Worse
    loss: float  # below 0 if it gains
    allowed: float

    def worse(self) -> Worse | None:
        return self.figures if self.loss > self.allowed + 1e-12 else None


class Key(NamedTuple):
    """What a group's devices have compared the candidate with, and by what."""

    release: str
    metric: str
    further: bool  # it is of one further output or target


@dataclass
class Group:
    """The devices that hold one release and compare by one metric."""

    # Each device's examples, its metric before and after, and the variance of their difference.
    devices: dict[str, tuple[float, float, float, float]] = field(default_factory=dict)
    classes: dict[str, tuple[float, ...]] = field(default_factory=dict)

    def add(self, other: "Group") -> None:
        self.devices |= other.devices
        for label, counts in other.classes.items():
            if label in self.classes or len(self.classes) < MOST_CLASSES:
                own = self.classes.get(label, (0.0,) * len(counts))
                self.classes[label] = tuple(a + b for a, b in zip(own, counts, strict=True))

    def worse(self, metric: str, further: bool, job: Job) -> Worse | None:
        more_is_better = bool(comparison.more_is_better(metric, job))
        found = self._worse_on_the_whole(metric, more_is_better, further)
        return with_classes(found, self.classes, job)

    def margins(self, metric: str, further: bool, job: Job) -> Iterator[Margin]:
        more_is_better = bool(comparison.more_is_better(metric, job))
        yield _margin(metric, self._parts(), more_is_better, part=further)
        yield from recall_margins(self.classes.items())

    def _parts(self) -> Any:
        rows = np.array(list(self.devices.values()))
        counted = rows[:, 0] > 0
        weights = np.where(counted, rows[:, 0], rows[counted, 0].mean() if counted.any() else 1)
        if not counted.any():
            weights *= UNKNOWN_EXAMPLES / weights.sum()
        return np.c_[weights, rows[:, 1:] * weights[:, None]]

    def _worse_on_the_whole(self, metric: str, more_is_better: bool, further: bool) -> Worse | None:
        parts = self._parts()
        gains = (parts[:, 2] - parts[:, 1]) * (1 if more_is_better else -1)
        ids = list(self.devices)

        def without(at: int, *, part: bool) -> Worse | None:
            return _margin(metric, np.delete(parts, at, axis=0), more_is_better, part=part).worse()

        if found := _margin(metric, parts, more_is_better, part=further).worse():
            loser = int(gains.argmin())
            alone = len(ids) > 1 and not without(loser, part=further)
            return found._replace(because_of=ids[loser] if alone else None)
        # Only the device that gains most, or the one that weighs most, can tip the balance.
        for at in {int(gains.argmax()), int(parts[:, 0].argmax())} if len(ids) > 1 else ():
            if found := without(at, part=True):
                return found._replace(without=ids[at])
        return None


class Comparisons:
    """A value that adds. The candidate must be no worse for the holders of each release."""

    unreadable = False  # masked comparisons have added up to what cannot be

    def __init__(self) -> None:
        self._groups: dict[Key, Group] = {}

    @property
    def devices(self) -> int:
        return sum(len(group.devices) for key, group in self._groups.items() if not key.further)

    def holders(self, release: str) -> int:
        """The devices that have compared the candidate with the release of these weights."""
        own = (group for key, group in self._groups.items() if key.release == release)
        return len({device for group in own for device in group.devices})

    def add(self, device: str, compared: Sequence[Comparison]) -> None:
        """Only the first is by the main metric, so that a device counts once."""
        for at, one in enumerate(compared):
            row = one.examples, one.before, one.after, one.variance
            key = Key(compared[0].release, one.metric, further=at > 0)
            self._add(key, Group({device: row}, dict(one.classes)))

    def merge(self, encoded: Any) -> None:
        for *key, devices, classes in encoded:
            self._add(Key(*key), Group(devices, classes))

    def encode(self) -> Any:
        return [(*key, group.devices, group.classes) for key, group in self._groups.items()]

    def worse(self, job: Job) -> Worse | None:
        largest_first = sorted(self._groups.items(), key=lambda item: -len(item[1].devices))
        for key, group in largest_first:
            if found := group.worse(key.metric, key.further, job):
                return found
        return None

    def margins(self, release: str, job: Job) -> list[Margin]:
        """By each metric and class, against the release of these weights."""
        own = [(key, group) for key, group in self._groups.items() if key.release == release]
        own.sort(key=lambda item: -len(item[1].devices))
        return [m for key, group in own for m in group.margins(key.metric, key.further, job)]

    def _add(self, key: Key, group: Group) -> None:
        if key in self._groups or len(self._groups) < MOST_GROUPS:
            self._groups.setdefault(key, Group()).add(group)


def _margin(metric: str, parts: Any, more_is_better: bool, *, part: bool) -> Margin:
    """`parts` has each device's examples, and its before, after and variance times those."""
    examples = float(parts[:, 0].sum())
    before, after, variance = (float(total) / examples for total in parts[:, 1:].sum(0))
    rate = comparison.is_rate(round(before, 9), round(after, 9), more_is_better)
    if rate and (devices := len(parts)) >= FEWEST_CLUSTERS:
        # One device's examples are alike, as windows that overlap are, and so they say less than
        # as many independent ones. The spread between devices shows it: a clustered variance.
        residuals = parts[:, 2] - parts[:, 1] - (after - before) * parts[:, 0]
        clustered = float(np.square(residuals).sum()) / examples * devices / (devices - 1)
        variance = max(variance, clustered)
    allowed = allowed_loss(before, variance, examples, rate, part=part)
    loss = before - after if more_is_better else after - before
    return Margin(Worse(metric, before, after), loss, allowed)


def allowed_loss(
    before: float, variance: float, examples: float, rate: bool, *, part: bool
) -> float:
    allowed = comparison.tolerance(before, variance, examples, rate)
    return max(allowed, PART_POINTS if rate else PART_SHARE * abs(before)) if part else allowed


def with_classes(
    found: Worse | None, classes: Mapping[str, tuple[float, ...]], job: Job
) -> Worse | None:
    """The finding on the whole, once each class has been looked at."""
    if found and found.metric == "accuracy" and found.before - found.after <= TRADED_POINTS:
        found = None if _better_by_class_weights(classes, job) else found
    return found or _collapse(classes.items())


def _better_by_class_weights(classes: Mapping[str, tuple[float, ...]], job: Job) -> bool:
    """A job that weighs a rare class up has asked to trade accuracy for that class's recall."""
    weights = job.model.weights_by_label(job.data.classes)
    counts = {label: ClassCounts(*row) for label, row in classes.items()}
    gains = (weights.get(n, 1) * (c.right_after - c.right_before) for n, c in counts.items())
    return bool(weights) and sum(gains) > 0


def recall_margins(classes: Iterable[tuple[str, tuple[float, ...]]]) -> Iterator[Margin]:
    for label, counts in classes:
        examples, before, after, *_ = ClassCounts(*counts)
        if examples:
            figures = Worse(f"recall_{label}", before / examples, after / examples)
            chance = COLLAPSE_DEVIATIONS * math.sqrt(max(before + after, 0)) / examples
            yield Margin(figures, figures.before - figures.after, max(FADED_POINTS, chance))


def _collapse(classes: Iterable[tuple[str, tuple[float, ...]]]) -> Worse | None:
    """A class whose recall has halved, on enough examples that it is no chance."""
    for label, counts in sorted(classes):
        examples, before, after, predicted_before, predicted_after = ClassCounts(*counts)
        lost = before - after
        if not examples or after > before / 2 or lost < COLLAPSE_POINTS * examples:
            continue
        # A model that always predicts one class recalls it fully, and has learned nothing of it.
        f1_before = before / (examples + predicted_before)
        f1_fell = after / (examples + predicted_after) <= COLLAPSE_F1 * f1_before
        if f1_fell and lost >= COLLAPSE_DEVIATIONS * math.sqrt(before + after):
            return Worse(f"recall_{label}", before / examples, after / examples)
    return None
