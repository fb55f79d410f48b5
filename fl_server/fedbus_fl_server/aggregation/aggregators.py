"""How a job's updates are weighed and combined: the mean, the robust median, or the noisy mean."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from fedbus_core import sampling
from fedbus_core.job_state import Budget
from fedbus_core.protocol.device import Announcement
from fedbus_core.screening import Baseline, Scales
from fedbus_core.settings.job import Job
from fedbus_core.tensors.weights import Manifest, TensorKind
from fedbus_fl_server.aggregation.optimisers import Numbers
from fedbus_fl_server.aggregation.privacy import Entropy, gaussian
from fedbus_fl_server.aggregation.staleness import FRESH, LATE, RATE

GROUPS = 9  # for the median. Their number is fixed, so memory does not grow with the updates.
MEDIAN_STEPS = 8


class Method:
    def __init__(self, job: Job) -> None:
        self._privacy, self._clip = job.privacy, job.aggregate.clip
        self._robust = job.aggregate.method == "median"
        self._pooled = job.round.fair_share
        self.groups = GROUPS if self._robust else 1 + self._pooled
        # Limits drawn from the devices' data would themselves leak it.
        self.private = job.privacy is not None

    def place(self, device: str, update: Announcement) -> tuple[int, int]:
        """The group that an update joins, and its weight there."""
        # A hostile device could claim any number of examples, and a private one must not show its.
        if self._robust:
            return sampling.key(f"{update.round}/{device}") % GROUPS, 1
        if self._pooled and update.staleness:
            return LATE, update.examples * (1 + update.staleness)
        return FRESH, 1 if self.private else update.examples

    def no_weights(self) -> list[float]:
        return [0.0] * (self.groups + self._pooled)

    def count(self, weights: list[float], device: str, update: Announcement) -> None:
        group, weight = self.place(device, update)
        weights[group] += weight
        if self._pooled and update.staleness:
            weights[RATE] += update.examples

    def factors(
        self, norms: Sequence[float], scales: Scales, typical: Baseline | None, staleness: int
    ) -> Scales:
        """What to multiply each kind's part of an update by, before its weight."""
        bounds = [math.inf] * len(TensorKind)
        if self._privacy:
            # Norms are summed in float32, so leave room for their rounding.
            bounds[TensorKind.TRAINED] = self._privacy.clip * (1 - 1e-4)
        elif typical and (self._robust or self._clip == "auto"):
            bounds = list(typical.norms)
        if isinstance(self._clip, float):
            bounds[TensorKind.TRAINED] = self._clip
        # As in FedBuff (Nguyen et al. 2022).
        discount = 1 if self._pooled else 1 / math.sqrt(1 + staleness)
        parts = zip(norms, scales, bounds, strict=True)
        factors = [discount * min(scale, bound / n if n else 1) for n, scale, bound in parts]
        if staleness:  # an old difference of two variances could take today's below zero
            factors[TensorKind.STATISTIC] = 0.0
        return tuple(factors)

    def combine(
        self,
        manifest: Manifest,
        sums: Numbers,
        weights: Sequence[float],
        budget: Budget | None,
        entropy: Entropy,
    ) -> Callable[[slice], Numbers]:
        """The fleet's update, a slice at a time. `sums` and `weights` have a row for each group."""
        if self._privacy and budget:
            spread, divisor = budget.noise * self._privacy.clip, budget.divisor
            return lambda at: (
                (sums[0, at] + spread * gaussian(at.stop - at.start, entropy)) / divisor
            )
        if self._robust:
            shares = _geometric_median(manifest, sums, np.array(weights))
            return lambda at: shares @ sums[:, at]
        return lambda at: sums[0, at] / weights[0]


def _geometric_median(manifest: Manifest, sums: Numbers, weights: Numbers) -> Numbers:
    """The multiple of each group's sum that makes the point nearest to all the groups' means.

    Weiszfeld's steps, as in Pillutla et al. 2022. A median for each number would drop what only
    a few groups know, which on uneven data is most of the signal.
    """
    filled = np.flatnonzero(weights)
    products = np.zeros((len(sums), len(sums)))
    for run in manifest.runs:
        if run.kind == TensorKind.TRAINED:
            part = sums[:, run.start : run.start + run.count]
            products += part @ part.T
    products = products[np.ix_(filled, filled)] / np.outer(weights[filled], weights[filled])
    mix, least = np.full(len(filled), 1 / len(filled)), 1e-12 * products.max() + 1e-300
    for _ in range(MEDIAN_STEPS):
        squares = products.diagonal() - 2 * products @ mix + mix @ products @ mix
        mix = 1 / np.sqrt(np.maximum(squares, least))
        mix /= mix.sum()
    shares = np.zeros(len(sums))
    shares[filled] = mix / weights[filled]
    return shares
