"""Which examples a device keeps for scoring.

The choice follows from a file's numbers alone, never from its name, its spelling, its length or
the job's seed. So what is held out stays held out while the file grows and when it is renamed.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbus_core.sampling import mix
from fedbus_core.tensors.weights import BLOCK
from fedbus_edge_client.data.table import blocks

GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread evenly, however few they are
# The examples in a held-out stretch, as a multiple of an example's rows: at first, and later.
STRETCH_SPANS = 0.5, 2
SHORT_STRETCHES = 3
ALL = 0.999  # a share above this holds out a whole series


def held_rows(x: NDArray[Any], share: float) -> NDArray[np.bool_]:
    """Picks each row by a hash of its values, so that other rows do not affect the choice."""
    lots = row_hashes(x)
    if np.diff(np.sort(lots)).all():  # no two rows are equal, so the slower sort is not needed
        return lots < np.uint64(share * 2**64)
    order = np.argsort(lots, kind="stable")
    lots.sort()
    held = np.empty(len(x), np.bool_)
    for start in range(0, len(x), BLOCK):
        own = lots[start : start + BLOCK]
        # Equal rows get different hashes, or every device might hold out all of a common reading.
        copy = (start + np.arange(len(own)) - np.searchsorted(lots, own)).astype(np.uint64)
        drawn = own + copy * np.uint64(GOLDEN * 2**64)
        held[order[start : start + BLOCK]] = drawn < np.uint64(share * 2**64)
    return held


@dataclass(frozen=True)
class Series:
    """A file's position in a time series, so that the hold-out survives dropping its old rows."""

    length: int  # in rows
    phase: float  # follows from the series' first rows, and picks the stretches
    first: int  # rows that have been cut from the file's head

    def held_rows(self, share: float, span: int, stride: int) -> NDArray[np.bool_]:
        """Holds out whole stretches of rows, counted from the series' first row.

        An example spans `span` rows. None that crosses the end of a stretch is used, so the lengths
        are chosen to make `share` true of the examples that remain.
        """
        rows = np.arange(self.first, self.first + self.length)
        if stride >= span:
            return np.asarray((self.phase + GOLDEN * (rows // stride)) % 1 < share)
        if share > ALL:
            return np.ones(len(rows), np.bool_)
        # Stretches are short at first, so that a short series has one. Longer ones lose less.
        short, long = (max(stride, round(spans * span)) for spans in STRETCH_SPANS)
        early, late = (examples / share + 2 * (span - 1) for examples in (short, long))
        change = round(SHORT_STRETCHES * early)
        held = (rows - change + self.phase * late) % late < long + span - 1
        is_early = rows[: max(change - self.first, 0)]
        held[: len(is_early)] = (is_early + self.phase * early) % early < short + span - 1
        return np.asarray(held)


def row_hashes(x: NDArray[Any]) -> NDArray[np.uint64]:
    hashes = np.empty(len(x), np.uint64)
    factors = _mixed(np.arange(1, math.prod(x.shape[1:]) + 1, dtype=np.uint64)) | np.uint64(1)
    for part, rows in blocks(x):
        rows += 0  # -0.0 becomes 0.0
        rows[np.isnan(rows)] = 0
        hashes[part] = _mixed(rows.view(np.uint32).astype(np.uint64) @ factors)
    return hashes


def _mixed(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One step of SplitMix64. Changing it would change which examples every device holds out."""
    return mix(numbers + np.uint64(0x9E3779B97F4A7C15))
