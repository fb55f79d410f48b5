"""Lays readings side by side, with a row for each interval of time."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedbus_core.errors import DeviceError
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.cells.names import column_key, quoted
from fedbus_edge_client.data.series.order import timed_rows
from fedbus_edge_client.data.table import Indices, State, Table, check_unpacked, damage

HOLD = 5  # a number stands until the next, but for no more than this many of its sensor's steps
THINNED = 1.5  # an interval of this many steps asks for only the last of several readings


def side_by_side(
    table: Table, settings: DataSettings, is_label: Sequence[bool], path: Path
) -> Table:
    """Each row gets each column's last reading, so that slow and fast sensors meet.

    In a log with one reading on each line, `x` holds the reading's column and its value.
    """
    table = timed_rows(table)
    dropped = table.dropped + damage(table.states)
    usable = table.states == State.SOUND
    if settings.names_from:
        usable &= ~np.isnan(table.x[:, 0])
    assert table.times is not None
    series = np.zeros(len(usable), np.int32) if table.series is None else table.series
    order = np.lexsort((table.times, series))
    order = order[usable[order]]
    times, series = table.times[order], series[order]
    names = [*(settings.features or ()), *settings.targets]
    columns = [_readings(table, order, settings, names, at) for at in range(len(names))]
    if len(table.x) and (absent := [at for at, own in enumerate(columns) if not len(own[0])]):
        if len(absent) == len(names) or len(times) > 100 * len(names):  # else it may yet come
            text = f"{path} has no reading of {quoted(names[absent[0]])}. Check the job's names."
            raise DeviceError("missing_column", text)
    interval = settings.interval
    assert interval
    steps = [usual_step(times[own], series[own]) for own, _ in columns]
    for (own, _), step in zip(columns, steps, strict=True):
        if settings.names_from and interval < THINNED * (step or interval):
            _check_one_machine(times[own], series[own], path)

    # The slots begin half an interval early, since readings scatter around the full second.
    slots = np.floor(times / interval + 0.5)
    is_last = np.append((np.diff(slots) != 0) | (np.diff(series) != 0), True)[: len(slots)]
    lasts = np.flatnonzero(is_last)
    check_unpacked(path, len(lasts) * len(names) * table.x.itemsize)
    values = np.full((len(lasts), len(names)), np.nan, table.x.dtype)
    for at, (own, numbers) in enumerate(columns):
        if len(own):
            newest = np.searchsorted(own, lasts, side="right") - 1
            source = own[newest]
            holds = (newest >= 0) & (series[source] == series[lasts])
            if not is_label[at]:
                is_target = at >= len(settings.features or ())  # an old value is no true answer
                reach = 0 if is_target else HOLD * steps[at] / interval
                holds &= slots[lasts] - slots[source] <= reach
            values[holds, at] = numbers[newest[holds]]
    width = len(settings.features or ())
    y = values[:, width] if len(names) == width + 1 else values[:, width:]
    return replace(
        table,
        x=values[:, :width],
        y=y if settings.targets else None,
        states=np.zeros(len(lasts), np.uint8),
        lines=None if table.lines is None else table.lines[order[lasts]],
        times=slots[lasts] * interval,
        series=None if table.series is None else series[lasts],
        dropped=dropped,
    )


def _readings(
    table: Table, order: Indices, settings: DataSettings, names: list[str], at: int
) -> tuple[Indices, NDArray[np.floating]]:
    """Where among the ordered lines the column has a reading, and those readings."""
    if settings.names_from:
        first = list(map(column_key, names)).index(column_key(names[at]))
        own = np.flatnonzero(table.x[order, 0] == first)
        return own, table.x[order[own], 1]
    if at < (width := table.x.shape[1]):
        column = table.x[order, at]
    else:
        assert table.y is not None
        column = table.y.reshape(len(table.y), len(names) - width)[order, at - width]
    own = np.flatnonzero(~np.isnan(column))
    return own, column[own]


def usual_step(times: NDArray[np.float64], series: NDArray[np.integer]) -> float:
    """The seconds between a sensor's readings, which are in order. 0 if it has only one."""
    steps = np.diff(times)[np.diff(series) == 0]
    return float(np.median(steps[steps > 0]).round(6)) if (steps > 0).any() else 0.0


def _check_one_machine(times: NDArray[np.float64], series: NDArray[np.int32], path: Path) -> None:
    steps = np.diff(times)[np.diff(series) == 0]
    if 3 * (steps == 0).sum() > len(steps) > 5:
        raise DeviceError(
            "repeated_reading",
            f"{path} has several readings of one name at the same time. Name the column that "
            "tells machines apart as series, or set a longer interval to take the last.",
        )
