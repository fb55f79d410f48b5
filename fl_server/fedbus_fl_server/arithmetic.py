"""Federated averaging (McMahan et al. 2017): check, weigh, add, merge, finish. Run as work."""

import math

import numpy as np
from numpy.typing import NDArray

from fedbus_core.blob import Buffer, digest
from fedbus_core.messages.device import Announcement
from fedbus_core.screening import Scales
from fedbus_core.weights import BLOCK, Delta, Manifest


def check(data: Buffer, announcement: Announcement, manifest: Manifest) -> Delta | str:
    """The delta, if it is what was announced. Otherwise the reason to refuse it."""
    if not announcement.update or digest(data) != announcement.update.digest:
        return "wrong_checksum"
    if len(data) != 4 * manifest.count:
        return "wrong_shape"
    delta = np.frombuffer(data, "<f4")
    norms = manifest.norms(delta)
    if not all(map(math.isfinite, norms)):
        return "not_finite"
    for found, announced in zip(norms, announcement.norms, strict=True):
        if not math.isclose(found, announced, rel_tol=0.01, abs_tol=1e-15):
            return "wrong_norm"
    return delta


class Sum:
    """A running float64 sum of weighted deltas."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._total: NDArray[np.float64] | None = None

    def add(self, delta: Delta, weight: float, scales: Scales) -> None:
        first = self._total is None
        total = self._total = np.empty(len(delta), "<f8") if self._total is None else self._total
        scratch = np.empty(min(BLOCK, len(delta)))
        for run in self._manifest.runs:
            for _, part in run.blocks():
                weighted = total[part] if first else scratch[: part.stop - part.start]
                weighted[:] = delta[part]
                weighted *= weight * scales[run.kind]
                if not first:
                    total[part] += weighted

    def merge(self, other: Buffer) -> None:
        """Add another server's sum. The buffer may be taken over."""
        values = np.frombuffer(other, "<f8")
        if self._total is None:
            self._total = values if values.flags.writeable else values.copy()
        else:
            self._total += values

    def buffer(self) -> memoryview | None:
        return None if self._total is None else self._total.data.cast("B")


def finish(manifest: Manifest, weights: Buffer, total: Buffer, examples: float) -> Buffer | None:
    """The weights moved by the mean delta. None if a number would leave its dtype's range."""
    values, result = np.frombuffer(total, "<f8"), np.empty(manifest.size, np.uint8).data
    with np.errstate(all="ignore"):
        for run in manifest.runs:
            old, new = run.view(weights), run.view(result)
            for here, part in run.blocks():
                step = values[part] / examples
                if run.dtype.kind == "f":
                    step += old[here]
                    new[here] = step
                    if not np.isfinite(new[here]).all():
                        return None
                else:  # in integers, which float64 cannot hold past 2**53
                    new[here] = old[here].astype(np.int64) + np.rint(step).astype(np.int64)
    return result
