"""Which examples a device keeps for scoring.

The choice follows from a file's numbers alone, never from its name, its spelling, its length or
the job's seed. So what is held out stays held out while the file grows and when it is renamed.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbus_core.sampling import mix
from fedbus_core.tensors.weights import BLOCK
from fedbus_edge_client.data.table import blocks

GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread evenly, however few they are
STRETCH_WINDOWS = 4  # a stretch is this many windows long, so that few are lost at its ends
OVERLAP_ROWS = 16  # the fewest shared rows that show one file to continue another


def held_rows(x: NDArray[Any], share: float) -> NDArray[np.bool_]:
    """Picks each row by a hash of its values, so that other rows do not affect the choice."""
    lots = _hashes(x)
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

    hashes: bytes  # of each row
    phase: float  # follows from the series' first rows, and picks the stretches
    first: int  # rows that have been cut from the file's head

    @classmethod
    def of(cls, x: NDArray[Any], window: int, earlier: Iterable["Series"]) -> "Series":
        """If the file continues an earlier one from its middle, it keeps that one's numbering."""
        hashes = _hashes(x)
        own = hashes.tobytes()
        head = own[: max(window, OVERLAP_ROWS) * hashes.itemsize]
        for old in earlier:
            at = old.hashes.find(head)
            if at >= 0 and own.startswith(old.hashes[at:]):
                return cls(own, old.phase, old.first + at // hashes.itemsize)
        return cls(own, float(hashes[:window].sum()) / 2**64, 0)

    def held_rows(self, rows: int, share: float, window: int, stride: int) -> NDArray[np.bool_]:
        """Holds out whole stretches of rows, counted from the series' first row."""
        strides = 1 if stride >= window else STRETCH_WINDOWS * math.ceil(window / stride)
        stretches = np.arange(self.first, self.first + rows) // (strides * stride)
        return np.asarray((self.phase + GOLDEN * stretches) % 1 < share)


def _hashes(x: NDArray[Any]) -> NDArray[np.uint64]:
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
