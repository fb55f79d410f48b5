"""Server optimisers, as in Adaptive Federated Optimization (Reddi et al. 2021)."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fedbus_core.blob import Buffer
from fedbus_core.settings.aggregate import AggregateSettings
from fedbus_core.tensors.weights import Manifest, TensorKind

SECTION = "optimiser"
ROUNDING = 2.0**-22
Numbers = NDArray[np.float64]
# For each optimiser: the moments that it stores, and its default learning rate and momentum.
TABLE = {
    "avg": (0, 1.0, 0.0),
    "momentum": (1, 1.0, 0.7),
    "adam": (2, 0.01, 0.9),
    "yogi": (2, 0.01, 0.9),
}


class Optimiser:
    """One round's step. Its state is a float32 row for each moment, in the order of a delta."""

    def __init__(
        self, settings: AggregateSettings, manifest: Manifest, state: Buffer | None
    ) -> None:
        moments, rate, momentum = TABLE[settings.optimizer]
        self._settings, self._manifest, count = settings, manifest, manifest.count
        self._rate = settings.learning_rate or rate
        self._momentum = momentum if settings.momentum is None else settings.momentum
        if state is None:
            self._moments = np.zeros((moments, count), "<f4")
            self._moments[1:] = settings.tau**2
        else:
            self._moments = np.frombuffer(state, "<f4").reshape(moments, count).copy()

    def state(self) -> Buffer | None:
        return self._moments.ravel().data.cast("B") if self._moments.size else None

    def apply(self, weights: Buffer, update: Callable[[slice], Numbers]) -> Buffer | None:
        """The weights moved by the fleet's update. None if a number leaves its dtype's range."""
        result = np.empty(self._manifest.size, np.uint8).data
        with np.errstate(all="ignore"):
            for run in self._manifest.runs:
                old, new = run.view(weights), run.view(result)
                for here, part in run.blocks():
                    step = update(part)
                    if run.kind == TensorKind.COUNTER:  # float64 holds no integer past 2**53
                        new[here] = old[here].astype(np.int64) + np.rint(step).astype(np.int64)
                        continue
                    if run.kind == TensorKind.TRAINED:
                        step = self._step(part, step)
                    step += old[here]
                    if run.kind == TensorKind.STATISTIC:
                        # Deltas are float32. Their rounding must not take a variance past 0.
                        step[(step < 0) & (step >= -ROUNDING * old[here].astype(np.float64))] = 0
                    new[here] = step
                    if not np.isfinite(new[here]).all():
                        return None
        return result

    def _step(self, part: slice, delta: Numbers) -> Numbers:
        name, beta1, beta2 = self._settings.optimizer, self._momentum, self._settings.beta2
        if name == "avg":
            return delta if self._rate == 1 else self._rate * delta
        first = self._moments[0, part]
        if name == "momentum":
            first[:] = beta1 * first + delta
            return self._rate * first.astype(np.float64)
        second, square = self._moments[1, part], delta * delta
        first[:] = beta1 * first + (1 - beta1) * delta
        if name == "adam":
            second[:] = beta2 * second + (1 - beta2) * square
        else:
            second -= (1 - beta2) * square * np.sign(second - square)
        return self._rate * first / (np.sqrt(second, dtype=np.float64) + self._settings.tau)
