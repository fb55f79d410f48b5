"""Whether a candidate is worse than the devices' releases, from unmasked sums.

Devices add only by how much each score changes. The candidate's own scores are known from all that
scored it, and the release's follow from the two. As in a plain job, it must be no worse on the
whole, nor without the device that gains most, and no class may collapse.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedbus_core.metrics import comparison
from fedbus_core.metrics.comparison import UNKNOWN_EXAMPLES, Side
from fedbus_core.metrics.scored import Scored
from fedbus_core.metrics.spread import UP_TO_ONE, values_in
from fedbus_core.secure.scores import Change, ChangePart, class_slot
from fedbus_core.settings.job import Job
from fedbus_fl_server.aggregation.comparisons import (
    FEWEST_CLUSTERS,
    PART_POINTS,
    PART_SHARE,
    Comparisons,
    Margin,
    Worse,
    allowed_loss,
    recall_margins,
    with_classes,
)
from fedbus_fl_server.aggregation.scores import ScoreSums
from fedbus_fl_server.kinds.kind import Unmasked

BEST_DEVICE = "the one that gains most"
RATES = "accuracy", "f1", "auc"  # whatever one device makes of their pooled figure


@dataclass(frozen=True, slots=True)
class Group:
    """The devices that hold one release and compare by one metric."""

    part: ChangePart
    more_is_better: bool
    after: float  # the candidate's metric
    change: Change  # the mean, by examples
    held_out: list[float]  # each device's examples, from the fewest up
    gains: list[float]  # each device's, roughly, from the least up

    def worse(self) -> Worse | None:
        return self.margin().worse() or self._without_the_best()

    @property
    def _is_rate(self) -> bool:
        return self.more_is_better and 0 <= self.after <= 1 and abs(self.change.difference) <= 1

    @property
    def _before(self) -> float:
        """With only some of the scorers holding this release, it may stray past a rate's ends."""
        before = self.after - self.change.difference
        return min(max(before, 0.0), 1.0) if self._is_rate else before

    def margin(self) -> Margin:
        examples, variance = sum(self.held_out), self.change.variance
        if self._is_rate and len(self.gains) >= FEWEST_CLUSTERS:
            # The clustered variance of a plain job, if a device's gain does not follow its size.
            size = sum(count**2 for count in self.held_out) / examples
            variance = max(variance, size * float(np.var(self.gains, ddof=1)))
        further = self.part.content == "further"
        allowed = allowed_loss(self._before, variance, examples, self._is_rate, part=further)
        loss = -self.change.difference if self.more_is_better else self.change.difference
        return Margin(Worse(self.part.metric, self._before, self.after), loss, allowed)

    def _without_the_best(self) -> Worse | None:
        """All devices count the same here, so the small ones make most of the noise."""
        others = self.held_out[1:]  # one that claims few examples must not widen what is allowed
        examples = len(others) * statistics.harmonic_mean(others)
        rate = self._is_rate or (self.more_is_better and self.part.metric in RATES)
        noise = comparison.tolerance(self._before, self.change.variance, examples, rate)
        loss = -statistics.fmean(self.gains[:-1])
        if rate:
            allowed = max(noise if self._is_rate else 0.0, PART_POINTS)
        else:
            allowed = max(noise / abs(self._before) if self._before else 0.0, PART_SHARE)
            if not self.more_is_better:  # a share of the candidate's figure, which is the larger
                loss /= max(1 - loss, 0.01)
        worse = Worse(self.part.metric, 1.0, 1 - loss, without=BEST_DEVICE, relative=True)
        return worse if loss > allowed + 1e-12 else None


class PooledComparisons(Comparisons):
    """A release that fewer than `min_devices` hold has no comparisons."""

    def __init__(self, unmasked: Unmasked, scores: ScoreSums, job: Job) -> None:
        super().__init__()
        named = ((ChangePart.parse(name), total) for name, total in unmasked.sums.items())
        self._sums = {part: total for part, total in named if part}
        self._scorers = scores.scorers
        metrics = {name: (value, 1.0) for name, value in scores.metrics().items()}
        self._candidate = Side(Scored(metrics, tally=scores.tally()), job)
        self._after = self._candidate.values | comparison.rmse_by_target(self._candidate)
        held_out: defaultdict[str, list[int]] = defaultdict(list)  # by the name of a part
        for answer in unmasked.answers:
            for own in answer.parts:
                held_out[own.name].append(answer.held_out or 0)
        compared = [part for part in self._sums if part.content in ("main", "further")]
        compared.sort(key=lambda part: (-self._sums[part].devices, part.content != "main"))
        groups = [self._group(part, held_out[str(part)], job) for part in compared]
        self._pooled, self.unreadable = [group for group in groups if group], not all(groups)

    @property
    def devices(self) -> int:
        return sum(total.devices for part, total in self._sums.items() if part.content == "main")

    def holders(self, release: str) -> int:
        own = (total for part, total in self._sums.items() if part[:2] == (release, "main"))
        return sum(total.devices for total in own)

    def worse(self, job: Job) -> Worse | None:
        for group in self._pooled:
            if found := with_classes(group.worse(), dict(self._classes(group, job)), job):
                return found
        return None

    def margins(self, release: str, job: Job) -> list[Margin]:
        own = (group for group in self._pooled if group.part.release == release)
        return [m for g in own for m in (g.margin(), *recall_margins(self._classes(g, job)))]

    def _group(self, part: ChangePart, held_out: list[int], job: Job) -> Group | None:
        """None if honest devices cannot have made these sums."""
        values = self._sums[part].values.tolist()
        if len(values) != len(Change._fields) or len(held_out) < 2:
            return None
        total, gains = Change(*values), self._gains(part)
        if total.weight <= 0 or total.variance < 0 or len(gains) < 2:
            return None
        if part.metric not in self._after:
            return None
        mean = Change(total.weight, total.difference / total.weight, total.variance / total.weight)
        known = [count for count in held_out if count]
        usual = statistics.fmean(known) if known else UNKNOWN_EXAMPLES / len(held_out)
        sizes = sorted(count or usual for count in held_out)
        more_is_better = bool(comparison.more_is_better(part.metric, job))
        return Group(part, more_is_better, self._after[part.metric], mean, sizes, gains)

    def _gains(self, part: ChangePart) -> list[float]:
        total = self._sums.get(part._replace(content="spread"))
        return values_in(total.values, total.devices, UP_TO_ONE) if total else []

    def _classes(self, group: Group, job: Job) -> Iterator[tuple[str, tuple[float, ...]]]:
        total = self._sums.get(group.part._replace(content="classes"))
        if total is None or len(total.values) % 2:
            return
        tally = self._candidate.scored.tally
        changes = total.values.reshape(2, -1)
        devices = 1 if tally else self._scorers  # a recall stands for each
        for label, row in comparison.by_class(self._candidate).items():
            if (slot := class_slot(label, job)) < changes.shape[1]:
                examples, predicted, right = (row * devices).tolist()
                before = np.maximum((right, predicted) - changes[:, slot], 0).tolist()
                yield label, (examples, before[0], right, before[1], predicted)
