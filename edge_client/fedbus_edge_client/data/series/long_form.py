"""Lays readings side by side, with a row for each interval of time or each cycle of the sensors.

A row follows from the readings up to its own last one. So a live prediction, which knows no later
reading, gets the very row that the log gives afterwards.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbus_core.errors import DeviceError
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.cells.names import column_key, quoted
from fedbus_edge_client.data.series.order import timed_rows
from fedbus_edge_client.data.series.pace import (
    RECENT,
    recent_steps,
    steps_before,
    usual_step,
)
from fedbus_edge_client.data.table import Indices, State, Table, check_unpacked, damage

HOLD = 5  # a number stands until the next, but for no more than this many of its sensor's steps
THINNED = 1.5  # an interval of this many steps asks for only the last of several readings
CYCLE_PAUSE = 0.75  # of a sensor's step: a silence this long ends a cycle
FIRST_PAUSE = 0.5  # seconds that do so while no step is known
SHORTEST_PAUSE = 0.02  # seconds. A shorter silence may be only a delay on the way

Column = tuple[Indices, NDArray[np.floating]]  # where among the ordered lines, and which readings


class Readings:
    """A table's usable lines, by series and then by time, and the rows that they make.

    In a log with one reading on each line, `x` holds the reading's column and its value.
    """

    def __init__(self, table: Table, settings: DataSettings, is_label: Sequence[bool]) -> None:
        self._is_label = is_label
        self._table = table = timed_rows(table)
        self._settings, self.names = settings, [*(settings.features or ()), *settings.targets]
        usable = is_new = table.states == State.SOUND
        if settings.names_from:
            # A label that the job does not list still ends the one before it.
            usable = (
                usable | (table.states == State.EARLIER) | (table.states == State.UNKNOWN_LABEL)
            )
            usable &= ~np.isnan(table.x[:, 0])
            is_new &= ~np.isnan(table.x[:, 1])
        assert table.times is not None
        series = np.zeros(len(usable), np.int32) if table.series is None else table.series
        order = np.lexsort((table.times, series))
        self._order = order = order[usable[order]]
        self._times, self._series = table.times[order], series[order]
        self._columns = self._named_columns() if settings.names_from else self._table_columns()
        self._find_rows(np.flatnonzero(is_new[order]))

    def check_names(self, path: Path) -> None:
        if len(self._table.x):
            counts = [len(own) for own, _ in self._columns]
            check_names(self.names, counts, len(self._times), path)

    def check_one_machine(self, path: Path) -> None:
        assert self._settings.interval
        interval = self._settings.interval
        for own, _ in self._columns if self._settings.names_from else ():
            times, series = self._times[own], self._series[own]
            steps = np.diff(times)[np.diff(series) == 0]
            is_thinned = interval >= THINNED * (usual_step(times, series) or interval)
            if not is_thinned and 3 * (steps == 0).sum() > len(steps) > 5:
                raise DeviceError(
                    "repeated_reading",
                    f"{path} has several readings of one name at the same time. Name the column "
                    "that tells machines apart as series, or set a longer interval to take the "
                    "last.",
                )

    def side_by_side(self, path: Path) -> Table:
        table, lasts, width = self._table, self._lasts, len(self._settings.features or ())
        check_unpacked(path, len(lasts) * len(self.names) * table.x.itemsize)
        values = np.empty((len(lasts), len(self.names)), table.x.dtype)
        for at in range(len(self.names)):
            values[:, at] = self.column(at)
        y = values[:, width] if len(self.names) == width + 1 else values[:, width:]
        return replace(
            table,
            x=values[:, :width],
            y=y if self._settings.targets else None,
            states=np.zeros(len(lasts), np.uint8),
            lines=None if table.lines is None else table.lines[self._order[lasts]],
            times=self.times,
            series=None if table.series is None else self.series,
            dropped=table.dropped + damage(table.states),
        )

    def column(self, at: int, rows: slice = slice(None)) -> NDArray[np.floating]:
        """Each row gets the column's last reading, so that slow and fast sensors meet."""
        (own, numbers), firsts, lasts = self._columns[at], self._firsts[rows], self._lasts[rows]
        if not len(own):
            return np.full(len(lasts), np.nan)
        newest = np.searchsorted(own, lasts, side="right") - 1
        source = own[newest]
        holds = (newest >= 0) & (self._series[source] == self._series[lasts])
        if not self._is_label[at] and len(old := np.flatnonzero(holds & (source < firsts))):
            start = max(newest[old[0]] - RECENT, 0)
            near, interval = own[start : newest[old[-1]] + 1], self._settings.interval
            (steps,) = recent_steps(
                self._times[near], self._series[near], newest[old] - start, [0.5]
            )
            reach = HOLD * np.where(steps > 0, steps.round(6), interval or 0) / (interval or 1)
            is_feature = at < len(self._settings.features or ())  # an old value is no true answer
            holds[old] = is_feature & (self._clock[lasts[old]] - self._clock[source[old]] <= reach)
        return np.where(holds, numbers[newest], np.nan)

    @property
    def is_open(self) -> NDArray[np.bool_]:
        """For each row, whether it is the last of its series, so that readings may yet join it."""
        return _ends(self.series, self.series)

    def tail(self) -> Table:
        """The lines that later rows can depend on. Only those of an open row still make a row."""
        is_needed = np.zeros(len(self._order), np.bool_)
        for own, _ in self._columns:
            series, later = self._series[own], RECENT + 1
            is_needed[own[:-later][series[:-later] != series[later:]]] = True
            is_needed[own[-later:]] = True
        needed, is_open = np.flatnonzero(is_needed), self.is_open
        open_from = np.zeros(self._series.max(initial=0) + 1, np.intp)
        open_from[self.series[is_open]] = self._firsts[is_open]
        tail = self._table.rows(self._order[needed])
        is_earlier = needed < open_from[self._series[needed]]
        tail.states[is_earlier | (tail.states != State.SOUND)] = State.EARLIER
        return replace(tail, dropped=Counter())

    def _find_rows(self, new: Indices) -> None:
        """Only the `new` readings make rows."""
        if interval := self._settings.interval:
            self._clock = slot_of(self._times, interval)
            is_last = _ends(self._clock[new], self._series[new])
        else:
            self._clock, is_last = self._times, self._ends_of_cycles(new)
        # Readings that came together stay together: `ends` has the last one of each moment.
        ends = np.flatnonzero(_ends(self._times, self._series))
        self._firsts = new[np.concatenate([is_last[-1:], is_last[:-1]])]
        self._lasts = ends[np.searchsorted(ends, new[is_last])]
        # Of each row:
        self.times = self._clock[self._firsts] * (interval or 1)
        self.series = self._series[self._lasts]

    def _ends_of_cycles(self, new: Indices) -> NDArray[np.bool_]:
        """For each new reading, whether a row ends with it: before a name repeats, or a pause."""
        step = np.full(len(self._times), np.nan)
        for (own, _), is_one in zip(self._columns, self._is_label, strict=True):
            if not is_one:  # a label comes when it changes, so it has no pace
                step[own] = steps_before(self._times[own], self._series[own])
        times, series, step = self._times[new], self._series[new], step[new]
        ends_moment = _ends(times, series)
        moments: Indices = np.cumsum(ends_moment) - ends_moment
        count = int(ends_moment.sum())
        # For each moment, the first later one that cannot be in a row with it.
        apart = np.full(count, count)
        silence = np.maximum(CYCLE_PAUSE * np.fmin(step[:-1], step[1:]), SHORTEST_PAUSE)
        is_pause = np.diff(times) > np.where(np.isnan(silence), FIRST_PAUSE, silence)
        before = moments[:-1][is_pause | (series[1:] != series[:-1])]
        apart[before] = before + 1
        names = self._table.x[self._order[new], 0]
        by_name = np.argsort(names, kind="stable")
        own, names = moments[by_name], names[by_name]
        repeats = (names[1:] == names[:-1]) & (own[1:] > own[:-1])
        np.minimum.at(apart, own[:-1][repeats], own[1:][repeats])
        apart = np.minimum.accumulate(apart[::-1])[::-1]
        ends_row, moment = np.zeros(count, np.bool_), 0
        while moment < count:
            moment = apart[moment]
            ends_row[moment - 1] = True
        return np.asarray(ends_moment & ends_row[moments])

    def _named_columns(self) -> list[Column]:
        places, values = self._table.x[self._order].T
        lines = (np.flatnonzero(places == place) for place in first_places(self.names))
        return [(own, values[own]) for own in lines]

    def _table_columns(self) -> list[Column]:
        x, y, columns = self._table.x, self._table.y, []
        for cells in [*x.T, *(() if y is None else np.atleast_2d(y.T))]:
            own = np.flatnonzero(~np.isnan(values := cells[self._order]))
            columns.append((own, values[own]))
        return columns


def slot_of(times: Any, interval: float) -> Any:
    """The slots begin half an interval early, since readings scatter around the full second."""
    return np.floor(times / interval + 0.5)


def first_places(names: Sequence[str]) -> list[int]:
    """Where each name first stands among them. A target that is forecast is a feature too."""
    places: dict[str, int] = {}
    return [places.setdefault(column_key(name), at) for at, name in enumerate(names)]


def check_names(names: Sequence[str], counts: Sequence[int], lines: int, path: Path) -> None:
    """Refuses a log that lacks one of the job's names, unless it is short: that may yet come."""
    if absent := [name for name, count in zip(names, counts, strict=True) if not count]:
        if len(absent) == len(names) or lines > 100 * len(names):
            text = f"{path} has no reading of {quoted(absent[0])}. Check the job's names."
            raise DeviceError("missing_column", text)


def _ends(times: NDArray[Any], series: NDArray[np.int32]) -> NDArray[np.bool_]:
    """For each of some ordered lines, whether the next has another time or series."""
    ends = np.ones(len(times), np.bool_)
    ends[:-1] = (times[1:] != times[:-1]) | (series[1:] != series[:-1])
    return ends
