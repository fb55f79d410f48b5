"""Finds targets that come from a broken sensor, or are in another unit than the job's.

No limit on updates shows them: Adam's steps, and the gradient of an absolute error, have the same
size however wrong a target is. They would pull the model the same way in every round.

A machine that is off or on standby has such a target too. Its features tell the two apart: a broken
sensor leaves them as they are on other machines.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.out_of_scale import FAR, STUCK_ROWS, Column, far_cells

# Times the root mean square of the job's targets. A larger machine may honestly have this much.
SEVERAL = 20
OTHER_UNIT = 1000  # the factor from one unit to the next, as from watts to kilowatts
UNIT_LEEWAY = 3  # by which factor a device's targets may differ from the job's, unit aside
CLEAR_OF_ZERO = 1.5  # deviations between the mean and zero. With fewer, tiny targets are usual
SAMPLE = 10_000  # values, at most, from which a typical size is taken


def target_columns(settings: DataSettings) -> list[Column]:
    """The targets whose mean and deviation the job states. It may state none."""
    pairs = zip(settings.target_mean or (), settings.target_std or (), strict=True)
    names = dict(enumerate(settings.targets))
    return [Column(names.get(at, f"y{at}"), f"y{at}", *pair) for at, pair in enumerate(pairs)]


class FarTargets(NamedTuple):
    """The targets that are out of scale, as masks of [rows, targets] for one file."""

    skipped: NDArray[np.bool_]
    suspect: NDArray[np.bool_]  # these rows may be used, but a device fails if most are suspect


def far_targets(
    y: NDArray[Any], columns: Sequence[Column], *, may_stand_still: bool = False
) -> FarTargets:
    """`y` is of one file, and has no gaps. With `may_stand_still`, no target counts as stuck."""
    skipped, suspect = np.zeros((2, len(y), len(columns)), np.bool_)
    for at, (column, values) in enumerate(zip(columns, _by_column(y, columns), strict=False)):
        suspect[:, at] = _far_rows(values, column, finds_stuck=not may_stand_still)
        # Where targets are mostly near zero, a whole file may be one of the rare events to learn.
        is_sure = _is_clear_of_zero(column)
        skipped[:, at] = suspect[:, at] if is_sure else _far_rows(values, column, finds_stuck=False)
        # In a smaller unit, targets with a heavy tail still have many rows within reach.
        suspect[:, at] |= _typical_size(_sample(values)) > SEVERAL * _size(column)
    return FarTargets(skipped, suspect)


def in_larger_unit(y: NDArray[Any], columns: Sequence[Column]) -> Column | None:
    """The target whose values would be like the job's if they were a thousand times as large.

    `y` is of all of a device's files, since in one of them a machine may well be idle.
    """
    for column, own in zip(columns, _by_column(y, columns), strict=False):
        if len(values := _sample(own)) < STUCK_ROWS or values.min() == values.max():
            continue
        ratio = OTHER_UNIT * math.sqrt(np.mean(values**2)) / _size(column)
        # Where targets have one sign and a heavy tail, a tiny machine is nothing unusual.
        is_odd = _is_clear_of_zero(column) or _is_signed(values)
        if is_odd and 1 / UNIT_LEEWAY < ratio < UNIT_LEEWAY:
            return column
    return None


def _far_rows(values: NDArray[Any], column: Column, *, finds_stuck: bool) -> NDArray[np.bool_]:
    far = np.zeros(len(values), np.bool_)
    reach = max(FAR * column.scale, SEVERAL * _size(column))
    numbers = (np.full(values.shape[1], n) for n in (column.mean, column.scale, reach))
    for part, row, _ in far_cells(values, *numbers, finds_stuck=finds_stuck):
        far[part][row] = True
    return far


def _is_clear_of_zero(column: Column) -> bool:
    return abs(column.mean) > CLEAR_OF_ZERO * column.scale


def _typical_size(values: NDArray[np.float64]) -> float:
    """Like the root mean square, but a few wild values do not move it. Zero if too few tell."""
    if len(sizes := np.abs(values[values != 0])) < STUCK_ROWS:
        return 0.0
    return float(np.median(sizes)) * math.sqrt(len(sizes) / len(values))


def _is_signed(values: NDArray[np.float64]) -> bool:
    return bool(values.min() < 0 < values.max())


def _size(column: Column) -> float:
    return math.hypot(column.mean, column.scale)


def _sample(values: NDArray[Any]) -> NDArray[np.float64]:
    return values[:: values.size // SAMPLE + 1].astype(np.float64).ravel()


def _by_column(y: NDArray[Any], columns: Sequence[Column]) -> list[NDArray[Any]]:
    """Each as [rows, numbers]. One column stands for all of a row's numbers."""
    rows = y.reshape(len(y), math.prod(y.shape[1:]))
    if len(columns) == 1:
        return [rows]
    return np.hsplit(rows, len(columns)) if rows.shape[1] == len(columns) > 0 else []
