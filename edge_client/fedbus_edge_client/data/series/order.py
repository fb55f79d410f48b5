"""Puts each machine's rows in order of time, and finds where a series breaks."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.series.pace import Seconds, recent_steps
from fedbus_edge_client.data.table import Indices, State, Table, damage

LONGEST_HOLE = 3  # missing rows that are gaps. After more, a new series begins
PAUSE = 5  # times a long step, where the steps are uneven
UNEVEN = 1.5  # the ratio of a long step to a short one
FEW_STEPS = 4
SHUFFLED = 0.05  # if more steps than this go back, the rows are unsorted, and no clock was reset


def in_order(table: Table, settings: DataSettings) -> Table:
    """The table with one unbroken series after another, and the first row of each in `starts`."""
    if not settings.window or not len(table.x) or (table.times is None and table.series is None):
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
    if settings.names_from:
        holes = _missing_between_readings(table, steps, settings)
    else:
        holes, changes = np.zeros(len(steps), np.intp), np.flatnonzero(np.isnan(steps)).tolist()
        for first, end in pairwise([-1, *changes, len(steps)]):  # each machine has its own pace
            holes[first + 1 : end] = _missing_rows(steps[first + 1 : end])
    breaks = np.isnan(steps) | (steps < 0) | (holes > LONGEST_HOLE)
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
    if long > UNEVEN * short or 2 * len(forward) < len(steps):
        pause = PAUSE * max(long, min(np.quantile(forward, 0.95, method="lower"), 1000 * long))
        return np.where(steps > pause, LONGEST_HOLE + 1, 0)
    return _passed_over(steps / usual)


def _missing_between_readings(table: Table, steps: Seconds, settings: DataSettings) -> Indices:
    """The same for rows that were laid from single readings. Only earlier steps count here."""
    if settings.interval:
        return _passed_over(steps / settings.interval)
    assert table.times is not None and table.series is not None
    at, quantiles = np.arange(len(steps)), [0.25, 0.5, 0.75, 1]
    short, usual, long, longest = recent_steps(table.times, table.series, at, quantiles)
    if (settings.window or 0) > 2:  # a first step is judged by the next, which its windows hold too
        longest = np.where(np.isnan(longest), np.append(steps[1:], np.nan), longest)
    # Fewer steps than a few cannot show that they are even.
    is_even = (long <= UNEVEN * short) & (at >= FEW_STEPS)
    is_even &= table.series[:-1] == table.series[np.maximum(at - FEW_STEPS, 0)]
    pauses = np.where(steps > PAUSE * np.fmin(longest, 2 * long), LONGEST_HOLE + 1, 0)
    return np.where(is_even, _passed_over(steps / usual), pauses)


def _passed_over(steps: Seconds) -> Indices:
    """How many rows are missing in each step. The steps are multiples of the usual one."""
    rows = np.clip(np.floor(np.nan_to_num(steps) + 0.25) - 1, 0, LONGEST_HOLE + 1)
    return np.asarray(rows, np.intp)
