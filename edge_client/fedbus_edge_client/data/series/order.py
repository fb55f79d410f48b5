"""Puts each machine's rows in order of time, and finds where a series breaks."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedbus_edge_client.data.table import Indices, State, Table, damage

LONGEST_HOLE = 3  # missing rows that are gaps. After more, a new series begins
PAUSE = 5  # times a long step, where the steps are uneven
SHUFFLED = 0.05  # if more steps than this go back, the rows are unsorted, and no clock was reset


def in_order(table: Table) -> Table:
    """The table with one unbroken series after another, and the first row of each in `starts`."""
    if not len(table.x) or (table.times is None and table.series is None):
        return table
    if table.times is None:
        assert table.series is not None
        # A damaged line cannot say whose it is, so it breaks the series of the line above.
        named = np.maximum.accumulate(np.where(table.series >= 0, np.arange(len(table.x)), 0))
        series = table.series[named]
        table = _ordered(replace(table, series=series), np.argsort(series, kind="stable"))
        return replace(table, starts=[0, *(np.flatnonzero(_changes(table)) + 1).tolist()])

    table = timed_rows(table)
    assert table.times is not None
    if table.series is not None:
        table = _ordered(table, np.argsort(table.series, kind="stable"))
    steps = _steps(table)
    if (steps < 0).sum() > max(SHUFFLED * len(steps), 1):
        assert table.times is not None
        keys = (table.times,) if table.series is None else (table.times, table.series)
        steps = _steps(table := _ordered(table, np.lexsort(keys)))
    breaks, holes = np.isnan(steps) | (steps < 0), np.zeros(len(steps), np.intp)
    changes = np.flatnonzero(np.isnan(steps)).tolist()
    for first, end in zip([0, *(at + 1 for at in changes)], [*changes, len(steps)], strict=True):
        holes[first:end] = _missing_rows(steps[first:end])  # each machine has its own pace
    breaks |= holes > LONGEST_HOLE
    holes[breaks] = 0
    places = np.arange(len(table.x)) + np.concatenate([[0], np.cumsum(holes)])[: len(table.x)]
    if holes.any():
        table = table.rows(np.repeat(np.arange(len(table.x)), np.append(holes, 0) + 1))
        added = np.ones(len(table.x), np.bool_)
        added[places] = False
        table.x[added], table.states[added] = np.nan, State.ADDED
        if table.y is not None:
            table.y[added] = np.nan
    return replace(table, starts=[0, *places[1:][breaks].tolist()])


def timed_rows(table: Table) -> Table:
    """Without the rows that have no time or no series. The times show what is missing."""
    assert table.times is not None
    known = np.isfinite(table.times)
    if table.series is not None:
        table.states[known & (table.series < 0)] = State.BAD_ROW
        known &= table.series >= 0
    if known.all():
        return table
    dropped = table.dropped + damage(table.states[~known])
    return replace(table.rows(np.flatnonzero(known)), dropped=dropped)


def _ordered(table: Table, order: Indices) -> Table:
    return table if (np.diff(order) > 0).all() else table.rows(order)


def _changes(table: Table) -> NDArray[np.bool_]:
    assert table.series is not None
    return np.asarray(np.diff(table.series) != 0)


def _steps(table: Table) -> NDArray[np.float64]:
    """The time from each row to the next. NaN where the next is another machine's."""
    assert table.times is not None
    steps = np.diff(table.times)
    if table.series is not None:
        steps[_changes(table)] = np.nan
    return steps


def _missing_rows(steps: NDArray[np.float64]) -> Indices:
    """The rows that each step passes over. Where steps are uneven, only a pause shows."""
    if not len(forward := steps[steps > 0]):
        return np.zeros(len(steps), np.intp)
    short, usual, long = np.quantile(forward, [0.25, 0.5, 0.75], method="lower")
    if long > 1.5 * short or 2 * len(forward) < len(steps):
        pause = PAUSE * max(long, min(np.quantile(forward, 0.95, method="lower"), 1000 * long))
        return np.where(steps > pause, LONGEST_HOLE + 1, 0)
    return np.asarray(np.clip(np.floor(steps / usual + 0.25) - 1, 0, LONGEST_HOLE + 1), np.intp)
