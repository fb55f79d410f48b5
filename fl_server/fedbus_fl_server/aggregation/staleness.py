"""`[round] fair_share`: late updates wait in a pool, which each round draws on.

A device that reports once in 1 + s rounds would otherwise have that much less say in the model. Its
update enters the pool once, at 1 + s times its weight, and the pool drains at the rate that gives
it its ordinary weight in each round, as if it had taken part.
"""

import numpy as np

from fedbus_core.blob import Buffer
from fedbus_fl_server.aggregation.optimisers import Numbers

# The rows of a sum, and the entries of a tally's weights.
FRESH, LATE, RATE = 0, 1, 2


class StaleUpdateBuffer:
    """One round's draw. Its state is float64: the pool's weight, its rate, then its sum."""

    def __init__(self, state: Buffer | None, sums: Numbers, weights: list[float]) -> None:
        self._pool = np.concatenate([weights[LATE : RATE + 1], sums[LATE]])
        if state is not None:
            self._pool += np.frombuffer(state, "<f8")
        weight, rate = self._pool[:2]
        self._share = rate / weight if weight > 0 else 0.0
        self._fresh, self._divisor = sums[FRESH], weights[FRESH] + rate

    def update(self, part: slice) -> Numbers:
        update: Numbers = (self._fresh[part] + self._share * self._pool[2:][part]) / self._divisor
        return update

    def state(self) -> Buffer:
        left: Numbers = self._pool * (1 - self._share)
        return left.data.cast("B")
