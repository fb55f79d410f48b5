"""Which examples a device keeps for scoring.

The choice follows from a file's numbers alone, never from its name, its spelling, its length or
the job's seed. So what is held out stays held out while the file grows and when it is renamed.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbus_core.weights import BLOCK
from fedbus_edge_client.table import blocks

GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread evenly, however few they are
STRETCH_WINDOWS = 4  # a stretch is this many windows long, so that few are lost at its ends


def held_rows(x: NDArray[Any], share: float) -> NDArray[np.bool_]:
    """Each row draws its own lot, so dropping old rows from a file moves no other."""
    lots = _hashes(x)
    order = np.argsort(lots, kind="stable")
    lots.sort()
    held = np.empty(len(x), np.bool_)
    for start in range(0, len(x), BLOCK):
        own = lots[start : start + BLOCK]
        # Copies of a row draw apart. Else a common reading might be trained on by no device at all.
        copy = (start + np.arange(len(own)) - np.searchsorted(lots, own)).astype(np.uint64)
        drawn = own + copy * np.uint64(GOLDEN * 2**64)
        held[order[start : start + BLOCK]] = drawn < np.uint64(share * 2**64)
    return held


def held_series_rows(x: NDArray[Any], share: float, window: int, stride: int) -> NDArray[np.bool_]:
    """Whole stretches of a series, counted from its first row."""
    length = stride if stride >= window else STRETCH_WINDOWS * math.ceil(window / stride) * stride
    phase = float(_hashes(x[:window]).sum()) / 2**64
    held = (phase + GOLDEN * np.arange(len(x) // length + 1)) % 1 < share
    return np.repeat(held, min(length, len(x)))[: len(x)]


def _hashes(x: NDArray[Any]) -> NDArray[np.uint64]:
    hashes = np.empty(len(x), np.uint64)
    factors = _mixed(np.arange(1, math.prod(x.shape[1:]) + 1, dtype=np.uint64)) | np.uint64(1)
    for part, rows in blocks(x):
        rows += 0  # -0.0 becomes 0.0
        rows[np.isnan(rows)] = 0
        hashes[part] = _mixed(rows.view(np.uint32).astype(np.uint64) @ factors)
    return hashes


def _mixed(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    numbers = numbers + np.uint64(0x9E3779B97F4A7C15)
    numbers = (numbers ^ (numbers >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(numbers ^ (numbers >> 31), np.uint64)
