"""Decides which of a table's rows can be used, and fills the gaps in them."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbus_core.errors import DeviceError
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.faulty_targets import far_targets, target_columns
from fedbus_edge_client.data.out_of_scale import (
    OUT_OF_SCALE,
    Column,
    Purpose,
    far_readings,
    feature_column,
    has_unusual_features,
)
from fedbus_edge_client.data.table import State, Table, blocks, damage

Mask = NDArray[np.bool_]
# Each number that stands for no reading, and the columns in which it does.
Codes = dict[float, Mask]


@dataclass(frozen=True)
class Usable:
    """What each row of a table is good for."""

    as_example: Mask  # it has features and a target
    as_input: Mask  # it may stand in a window
    has_reading: Mask
    breaks: Mask  # the logger restarted here, or an unknown number of rows was lost
    skipped: Counter[str]  # rows that give no example, by kind
    rows: int  # of data, in the file
    far_rows: Counter[Column]  # the rows in which each is out of scale


def usable_rows(table: Table, settings: DataSettings, purpose: Purpose) -> Usable:
    """Makes NaN of every gap in `table.x`: codes, and readings out of scale."""
    x, states = table.x, table.states
    features = _codes(settings, settings.features or (), settings.categories or ())
    is_whole, has_reading = _find_gaps(x, features)
    has_target = np.ones(len(x), np.bool_)
    if table.y is not None:
        targets = {} if settings.classes else _codes(settings, settings.targets, ())
        has_target, _ = _find_gaps(table.y, targets)
    for other in table.others.values():
        has_target &= _find_gaps(other, {})[0]

    sound = states == State.SOUND
    far = far_readings(x, settings, purpose, is_recording=table.is_recording)
    is_far = np.zeros(len(x), np.bool_) if far is None else far.any(axis=1)
    counts = enumerate([] if far is None else far.sum(axis=0).tolist())
    far_rows = Counter({feature_column(settings, at): count for at, count in counts if count})
    has_far_target = np.zeros(len(x), np.bool_)
    if table.y is not None and (columns := target_columns(settings)):
        if (known := sound & has_target).any():
            is_explained = has_unusual_features(x, settings)
            found = far_targets(table.y[known], columns, may_stand_still=is_explained)
            has_far_target[known] = found.skipped.any(axis=1)
            # By their share, since a target may be measured in only a few of the rows.
            shares = zip(columns, found.suspect.mean(axis=0) * sound.sum(), strict=True)
            far_rows.update({column: round(rows) for column, rows in shares})
    allows_gaps = settings.gaps != "skip" and x.dtype.kind == "f"
    if far is not None and allows_gaps and x.shape == far.shape:
        x[far] = np.nan
    # A row with no reading at all can still end a window, whose other rows have some.
    has_features = has_reading | (bool(settings.window) and x.ndim <= 2)
    complete = has_target & (has_features if allows_gaps else is_whole)
    as_input = as_example = sound & complete & ~is_far & ~has_far_target
    if settings.horizon:
        as_input = sound & is_whole & ~is_far  # only the row that is forecast needs a target
    breaks = (states == State.RESTART) | (states == State.BAD_ROW)
    if allows_gaps:
        as_input = ~breaks
        if settings.horizon and table.y is None:
            as_example = sound  # with no row to forecast, the last is an input like the others

    skipped = table.dropped + damage(states)
    skipped["gap"] = int((sound & ~complete).sum())
    skipped[OUT_OF_SCALE] = int((sound & complete & (is_far | has_far_target)).sum())
    return Usable(as_example, as_input, has_reading, breaks, +skipped, int(sound.sum()), far_rows)


def fill_gaps(table: Table, settings: DataSettings) -> None:
    """In a series a gap takes the last reading. Any other takes the mean, or 0 without one."""
    x = table.x
    if x.dtype.kind != "f":
        return
    is_series = bool(settings.window) and x.ndim <= 2
    x = x[:, None] if x.ndim == 1 else x
    means = settings.mean if settings.mean and len(settings.mean) == x.shape[1] else None
    for at in range(x.shape[1]):
        column, mean = x[:, at], means[at] if means else 0
        if not (gaps := np.isnan(column)).any():
            continue
        if is_series:
            firsts = [start for start in table.starts if gaps[start]]
            column[firsts], gaps[firsts] = mean, False
            column[:] = column[np.maximum.accumulate(np.where(gaps, 0, np.arange(len(x))))]
        else:
            column[gaps] = mean


def _codes(settings: DataSettings, names: Sequence[str], labels: Container[str]) -> Codes:
    """A label's place in its list is no code, so columns of `labels` have none."""
    own = [() if name in labels else settings.missing_in(name) for name in names]
    own = own or [settings.missing_in(None)]
    numbers = {code for codes in own for code in codes if not isinstance(code, str)}
    return {number: np.array([number in codes for codes in own]) for number in numbers}


def _find_gaps(array: NDArray[Any], codes: Codes) -> tuple[Mask, Mask]:
    """For each row, whether it has all of its numbers, and whether it has any."""
    is_whole, has_any = np.ones((2, len(array)), np.bool_)
    if array.dtype.kind != "f" and not codes:
        return is_whole, has_any
    for part, rows in blocks(array):
        gaps = ~np.isfinite(rows)  # also what float32 cannot hold
        for code, columns in codes.items():
            gaps |= (rows == np.float32(code)) & (columns.all() or _spread(columns, array))
        if gaps.any():
            is_whole[part], has_any[part] = ~gaps.any(axis=1), ~gaps.all(axis=1)
            if array.dtype.kind == "f":
                array[part][gaps.reshape(array[part].shape)] = np.nan
    return is_whole, has_any


def _spread(columns: Mask, array: NDArray[Any]) -> Mask:
    """The mask of the columns, for a flat row of the array, which may be a window."""
    shape = array.shape[1:]
    if len(columns) not in shape:
        raise DeviceError(
            "wrong_shape",
            f"missing gives codes by column, and rows of shape {shape} do not have the job's "
            f"{len(columns)} columns. Give missing one list.",
        )
    later_axes = len(shape) - 1 - shape.index(len(columns))
    return np.broadcast_to(columns.reshape(-1, *[1] * later_axes), shape).ravel()
