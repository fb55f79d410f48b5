"""`method = "median"`: the geometric median of the means of a few groups of devices.

A median for each number would drop what only a few groups know, which on uneven data is most of
the signal.
"""

import numpy as np

from fedbus_core import sampling
from fedbus_core.settings.aggregate import AggregateSettings
from fedbus_core.tensors.weights import Manifest, TensorKind
from fedbus_fl_server.aggregation.aggregate import Contribution
from fedbus_fl_server.aggregation.fedavg import Combined, FedAvg, Groups
from fedbus_fl_server.aggregation.optimisers import Numbers

STEPS = 8


class GeometricMedian(FedAvg):
    """Withstands hostile devices. All weigh the same, since one could claim any examples."""

    groups = 9  # a fixed number, so that memory does not grow with the updates

    def __init__(self, settings: AggregateSettings, manifest: Manifest) -> None:
        super().__init__(settings)
        self._manifest = manifest

    def place(self, contribution: Contribution) -> tuple[int, int]:
        round = contribution.announcement.round
        return sampling.key(f"{round}/{contribution.device}") % self.groups, 1

    def combine(self, groups: Groups) -> Combined:
        shares = self._shares(groups.sums, np.array(groups.weights))
        return Combined(lambda part: shares @ groups.sums[:, part])

    def _clips_to_baseline(self) -> bool:
        return True

    def _shares(self, sums: Numbers, weights: Numbers) -> Numbers:
        """The multiple of each group's sum that makes the point nearest to all the groups' means.

        Weiszfeld's steps, as in Pillutla et al. 2022, on the means' products with each other.
        """
        filled = np.flatnonzero(weights)
        products = np.zeros((len(sums), len(sums)))
        for run in self._manifest.runs:
            if run.kind == TensorKind.TRAINED:
                part = sums[:, run.start : run.start + run.count]
                products += part @ part.T
        products = products[np.ix_(filled, filled)] / np.outer(weights[filled], weights[filled])
        mix, least = np.full(len(filled), 1 / len(filled)), 1e-12 * products.max() + 1e-300
        for _ in range(STEPS):
            squares = products.diagonal() - 2 * products @ mix + mix @ products @ mix
            mix = 1 / np.sqrt(np.maximum(squares, least))
            mix /= mix.sum()
        shares = np.zeros(len(sums))
        shares[filled] = mix / weights[filled]
        return shares
