"""Federated averaging (McMahan et al. 2017): decode, check, add, merge, apply. Run as work."""

import math
from collections.abc import Callable

import numpy as np

from fedbus_core.blob import Buffer, digest
from fedbus_core.protocol.device import Announcement
from fedbus_core.screening import Scales
from fedbus_core.tensors.update_codec import Malformed, UpdateCodec
from fedbus_core.tensors.weights import BLOCK, Delta, Manifest, TensorKind
from fedbus_fl_server.aggregation.optimisers import Numbers, Optimiser


def check(
    data: Buffer, announcement: Announcement, manifest: Manifest, codec: UpdateCodec
) -> tuple[Delta, tuple[float, ...]] | str:
    """The delta and its norms, if it is what was announced. Otherwise the reason to refuse it."""
    if not announcement.update or digest(data) != announcement.update.digest:
        return "wrong_checksum"
    try:
        delta = codec.decode(data)
    except Malformed:
        return "wrong_shape"
    norms = manifest.norms(delta)
    if not all(map(math.isfinite, norms)):
        return "not_finite"
    for found, announced in zip(norms, announcement.norms, strict=True):
        if not math.isclose(found, announced, rel_tol=0.01, abs_tol=1e-15):
            return "wrong_norm"
    return delta, norms


class Sum:
    """A running float64 sum of weighted deltas, with a row for each of the method's groups."""

    def __init__(self, manifest: Manifest, groups: int) -> None:
        self.size = 8 * groups * manifest.count
        self.total: Numbers | None = None
        self._manifest, self._shape = manifest, (groups, manifest.count)

    def add(self, delta: Delta, group: int, factors: Scales) -> None:
        if self.total is None:
            self.total = np.zeros(self._shape, "<f8")
        total, scratch = self.total[group], np.empty(min(BLOCK, len(delta)))
        for run in self._manifest.runs:
            for _, part in run.blocks():
                weighted = scratch[: part.stop - part.start]
                weighted[:] = delta[part]
                weighted *= factors[run.kind]
                total[part] += weighted

    def merge(self, other: Buffer) -> None:
        """Add another server's sum. The buffer may be taken over."""
        values = np.frombuffer(other, "<f8").reshape(self._shape)
        if self.total is None:
            self.total = values if values.flags.writeable else values.copy()
        else:
            self.total += values

    def clear(self) -> None:
        self.total = None

    def buffer(self) -> memoryview | None:
        return None if self.total is None else self.total.ravel().data.cast("B")


def apply(
    manifest: Manifest, weights: Buffer, update: Callable[[slice], Numbers], optimiser: Optimiser
) -> Buffer | None:
    """The weights moved by the fleet's update. None if a number would leave its dtype's range."""
    result = np.empty(manifest.size, np.uint8).data
    with np.errstate(all="ignore"):
        for run in manifest.runs:
            old, new = run.view(weights), run.view(result)
            for here, part in run.blocks():
                step = update(part)
                if (
                    run.kind == TensorKind.COUNTER
                ):  # in integers, which float64 cannot hold past 2**53
                    new[here] = old[here].astype(np.int64) + np.rint(step).astype(np.int64)
                    continue
                if run.kind == TensorKind.TRAINED:
                    step = optimiser.step(part, step)
                step += old[here]
                new[here] = step
                if not np.isfinite(new[here]).all():
                    return None
    return result
