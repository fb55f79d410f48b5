"""`[round] fair_share`: late updates wait in a buffer, which each round draws on.

A device that reports once in 1 + s rounds would otherwise have that much less say in the model. Its
update enters the buffer once, at 1 + s times its weight, and the buffer drains at the rate that
gives it its ordinary weight in each round, as if it had taken part. Near the job's end it drains
faster, so that nothing is left in it.
"""

import numpy as np

from fedbus_core.blob import Buffer
from fedbus_core.settings.aggregate import AggregateSettings
from fedbus_fl_server.aggregation.aggregate import Contribution
from fedbus_fl_server.aggregation.fedavg import Combined, FedAvg, Groups
from fedbus_fl_server.aggregation.optimisers import Numbers

SECTION = "stale_updates"
FRESH, LATE = 0, 1


class StaleUpdateBuffer(FedAvg):
    """The mean with that buffer. Its state is float64: the weight, the rate, then the sum."""

    groups = 2

    def __init__(self, settings: AggregateSettings, state: Buffer | None, rounds_left: int) -> None:
        """`rounds_left` counts this one."""
        super().__init__(settings)
        self._state, self._rounds_left = state, rounds_left

    def place(self, contribution: Contribution) -> tuple[int, int]:
        staleness = contribution.staleness
        return LATE if staleness else FRESH, contribution.announcement.examples * (1 + staleness)

    def combine(self, groups: Groups) -> Combined:
        counts = groups.weights[LATE], float(groups.examples[LATE])
        buffer = np.concatenate([counts, groups.sums[LATE]])
        if self._state is not None:
            buffer += np.frombuffer(self._state, "<f8")
        weight, rate = buffer[:2]
        drawn = max(rate / weight, 1 / self._rounds_left) if weight > 0 else 0.0
        fresh, late, divisor = (
            groups.sums[FRESH],
            buffer[2:],
            groups.weights[FRESH] + drawn * weight,
        )
        left: Numbers = buffer * (1 - drawn)
        return Combined(
            lambda part: (fresh[part] + drawn * late[part]) / divisor, left.data.cast("B")
        )

    def _discount(self, staleness: int) -> float:
        return 1.0
