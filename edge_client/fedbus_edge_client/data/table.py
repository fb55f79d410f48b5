"""What a file holds, before it is cut into examples."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbus_core.tensors.weights import BLOCK


@dataclass(frozen=True)
class Table:
    """The rows of one file as arrays, and which of the rows are usable."""

    x: NDArray[Any]
    y: NDArray[Any] | None  # a label is given as its place among the classes
    whole: NDArray[np.bool_]  # False for a row with an empty cell, and for a break in a series
    skipped_rows: int
    held_out: bool | None = None  # where the file itself says so


def blocks(array: NDArray[Any]) -> Iterator[tuple[slice, NDArray[np.float32]]]:
    """Flat float32 copies of the rows, a few at a time, so that temporaries stay small."""
    width = math.prod(array.shape[1:])
    step = BLOCK // (width + 1) + 1
    for start in range(0, len(array), step):
        rows = array[start : start + step]
        with np.errstate(over="ignore"):
            flat = rows.astype(np.float32, order="C").reshape(len(rows), width)
        yield slice(start, start + step), flat
