"""The devices' metrics, as sums that add."""

import math

from fedbus_core import limits
from fedbus_core.blob import Buffer
from fedbus_core.screening import MOST_EXAMPLES
from fedbus_core.task import SKIPPED_ROWS
from fedbus_fl_server.aggregation.aggregate import Contribution, Encoded


class ScoreSums:
    """An aggregate of metrics. The fleet's figure is the weighted mean of its devices' values."""

    size = 0

    def __init__(self) -> None:
        self._sums: dict[str, tuple[float, float]] = {}  # of weighted values, and of weights

    def add(self, contribution: Contribution, update: Buffer = b"") -> None:
        baseline = contribution.baseline
        heaviest = MOST_EXAMPLES * baseline.examples if baseline else math.inf
        for name, (value, weight) in contribution.announcement.scores.items():
            weight = 1 if name == SKIPPED_ROWS else min(weight, heaviest)
            self._add(name, value * weight, weight)

    def merge(self, other: Encoded) -> None:
        for name, (total, weight) in other.head.items():
            self._add(name, total, weight)

    def encode(self) -> Encoded:
        return Encoded(self._sums)

    def clear(self) -> None:
        pass

    def metrics(self) -> dict[str, float]:
        sums = sorted(self._sums.items())
        return {n: total / (1 if n == SKIPPED_ROWS else w) for n, (total, w) in sums if w > 0}

    def _add(self, name: str, total: float, weight: float) -> None:
        if name in self._sums or len(self._sums) < limits.METRICS:
            old_total, old_weight = self._sums.get(name, (0.0, 0.0))
            self._sums[name] = old_total + total, old_weight + weight
