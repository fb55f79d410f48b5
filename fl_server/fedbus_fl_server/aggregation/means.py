"""The metrics that devices report by name, as weighted sums that add."""

from collections.abc import Collection, Mapping, Sequence

from fedbus_core import limits
from fedbus_core.metrics.names import SKIPPED_ROWS, TRAIN, may_be_held_out
from fedbus_core.metrics.scored import Scores

# A name's row has the weighted total, the weight and the devices of each of three sources. These
# are where each begins.
WEIGHED = 0
UNWEIGHED = 3  # devices that do not know their examples. Each weighs as the others do on average.
TRAINED = 6  # figures of training, which must not pass for held-out ones
ROW = 9


class Means:
    """Keeps `limits.METRICS` names: the favoured ones, and then the first in the alphabet.

    That choice does not depend on the order of the devices, so each name that is kept is exact.
    """

    def __init__(self, favoured: Collection[str]) -> None:
        self.rows: dict[str, list[float]] = {}
        self.left_out: str | None = None  # one of the names past the limit
        self._favoured = favoured

    def add(self, scores: Scores, source: int) -> None:
        for name, (value, weight) in scores.items():
            row = self.rows.get(name) or self.rows.setdefault(name, [0.0] * ROW)
            weight = 1 if name == SKIPPED_ROWS else weight
            row[source] += value * weight
            row[source + 1] += weight
            row[source + 2] += weight > 0
        self._trim()

    def merge(self, rows: Mapping[str, Sequence[float]], left_out: str | None) -> None:
        for name, row in rows.items():
            own = self.rows.get(name, [0.0] * ROW)
            self.rows[name] = [a + b for a, b in zip(own, row, strict=True)]
        self.left_out = min(filter(None, (self.left_out, left_out)), default=None)
        self._trim()

    def scores(self) -> Scores:
        """The fleet's mean and weight for each name."""
        sums = {name: _reported(row) for name, row in self.rows.items()}
        for name, row in self.rows.items():
            if _reported(row)[1] and may_be_held_out(name):
                name = (TRAIN + name)[: limits.METRIC_NAME_LENGTH]
            total, weight = sums.get(name, (0.0, 0.0))
            sums[name] = total + row[TRAINED], weight + row[TRAINED + 1]
        return {
            name: (total if name == SKIPPED_ROWS else total / weight, weight)
            for name, (total, weight) in sums.items()
            if weight > 0
        }

    def of_training(self) -> tuple[str, ...]:
        """The names without a prefix for which no device has a held-out figure."""
        names = (n for n, row in self.rows.items() if row[TRAINED + 1] and not _reported(row)[1])
        return tuple(sorted(filter(may_be_held_out, names)))

    def usual_weight(self, name: str) -> float:
        return _usual_weight(self.rows[name])

    def _trim(self) -> None:
        if len(self.rows) > limits.METRICS:
            ranked = sorted(self.rows, key=lambda name: (name not in self._favoured, name))
            surplus = ranked[limits.METRICS :]
            self.left_out = min(surplus[0], self.left_out or surplus[0])
            for name in surplus:
                del self.rows[name]


def _usual_weight(row: Sequence[float]) -> float:
    return row[WEIGHED + 1] / row[WEIGHED + 2] if row[WEIGHED + 2] else 1.0


def _reported(row: Sequence[float]) -> tuple[float, float]:
    usual = _usual_weight(row)
    return row[WEIGHED] + usual * row[UNWEIGHED], row[WEIGHED + 1] + usual * row[UNWEIGHED + 1]
