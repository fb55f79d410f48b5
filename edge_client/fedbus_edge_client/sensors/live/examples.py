"""Makes a model's examples from readings as they come, with the code that reads a recording.

Of each series it keeps only what later rows can depend on, and runs that code on this and the new
readings together.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from fedbus_core.errors import DeviceError, FedbusError
from fedbus_edge_client.data.cells.numbers import UNIT_CELLS
from fedbus_edge_client.data.column_values import ColumnValues, dtype_for
from fedbus_edge_client.data.dataset import Examples
from fedbus_edge_client.data.examples import JoinedExamples, make_examples
from fedbus_edge_client.data.recording.layout import Reading, for_recording
from fedbus_edge_client.data.series.long_form import Readings
from fedbus_edge_client.data.series.order import in_order
from fedbus_edge_client.data.series.pace import RECENT
from fedbus_edge_client.data.series.positions import Positions
from fedbus_edge_client.data.table import Indices, State, Table, stacked
from fedbus_edge_client.exported_model import ExportedModel
from fedbus_edge_client.sensors.listener import MOST_SERIES

MOST_NUMBERS = 2**24  # in the rows that are kept for one model


class Row(NamedTuple):
    """The row that an example ends with."""

    series: str
    time: float
    missing: list[str]  # the features for which it has no reading


class Fresh(NamedTuple):
    """The examples whose last row is new, or has changed."""

    examples: Examples
    which: Indices
    rows: list[Row]
    starts: dict[str, float]  # the time of each series' last row, be it in an example or not


class _Past(NamedTuple):
    """What is kept of one series."""

    readings: Table
    rows: Table | None


class LiveExamples:
    """For one model's way of reading data, within one run. Call it from one lane of `Work`."""

    def __init__(self, model: ExportedModel) -> None:
        self._spec, self._purpose, self._path = model.spec(), model.purpose, model.path
        settings = model.settings(stride=1 if "window" in model.usage.data else None)
        self._settings = settings = for_recording(settings).model_copy(update={"target": None})
        if not settings.features or self._spec.others:
            raise FedbusError(f"{model.path} takes arrays, not named readings.")
        self.features, self._window = settings.features, settings.window or 0
        self.interval = settings.interval
        self._kept_rows = self._window + RECENT + 1  # the earlier ones show the pace
        self._most_series = min(MOST_NUMBERS // (self._kept_rows * len(self.features)), MOST_SERIES)
        if not self._most_series:
            raise FedbusError(f"A window of {model.path} has over {MOST_NUMBERS:,} numbers.")
        self.values = self._column_values()
        self._first = defaultdict[str, list[Reading]](list)  # by name
        self._pasts: dict[str, _Past] = {}  # by series; the one heard last comes last

    def _column_values(self) -> ColumnValues:
        return ColumnValues(self._settings, None, dtype_for(self._spec), lambda: ".", self._path)

    def forget(self) -> None:
        self._pasts = {}
        self._first.clear()

    def table_of(self, readings: Sequence[Reading]) -> Table:
        self._find_units(readings)
        return self._table_of(readings)

    def _find_units(self, readings: Sequence[Reading]) -> None:
        """As in a file, a feature's first few values decide its unit, so that one stray cannot."""
        has_more = False
        for reading in readings:
            if len(first := self._first[reading.name]) < UNIT_CELLS:
                first.append(reading)
                has_more = True
        if has_more:
            self.values = self._column_values()
            with suppress(DeviceError):  # each reading's fault is told when it is read for itself
                self._table_of(list(chain.from_iterable(self._first.values())))

    def _table_of(self, readings: Sequence[Reading]) -> Table:
        times, series, names, cells, earlier = zip(*readings, strict=True)
        states = np.array(earlier, np.uint8) * np.uint8(State.EARLIER)
        numbers = {name: at for at, name in enumerate(dict.fromkeys(series))}
        return Table(
            x=self.values.of_readings(names, cells, states, lambda *_: None),
            y=None,
            states=states,
            times=np.array(times),
            series=np.array([numbers[name] for name in series], np.int32),
            series_names=list(numbers),
            is_recording=True,
        )

    def add(self, new: Table) -> Fresh | None:
        """Takes in readings, and gives the examples that end with one of them."""
        return self._advance(new, is_wanted=True)

    def catch_up(self, new: Table) -> None:
        """Takes in readings for which no examples are wanted."""
        self._advance(new, is_wanted=False)

    def _advance(self, new: Table, is_wanted: bool) -> Fresh | None:
        names = new.series_names
        pasts = {at: self._pasts.pop(name) for at, name in enumerate(names) if name in self._pasts}
        readings = stacked([*(_numbered(own.readings, at) for at, own in pasts.items()), new])
        readings = replace(readings, lines=np.arange(len(readings.x), dtype=np.int32))
        laid = Readings(readings, self._settings, self.values.is_label)
        rows = laid.side_by_side(self._path)
        assert rows.lines is not None
        is_fresh = (rows.lines >= len(readings.x) - len(new.x)) & is_wanted
        readings = replace(laid.tail(), lines=None)
        # From here on, a row's line says only whether it is fresh.
        rows = replace(rows, lines=is_fresh.astype(np.int32), series_names=names)
        rows = self._with_earlier_rows(rows, pasts)
        fresh = self._examples(rows) if len(rows.x) else None
        kept_rows = _by_series(rows, len(names), self._kept_rows) if self._window else None
        for at, own in enumerate(_by_series(readings, len(names), len(readings.x))):
            self._pasts[names[at]] = _Past(own, kept_rows[at] if kept_rows else None)
        while len(self._pasts) > self._most_series:
            del self._pasts[next(iter(self._pasts))]
        return fresh

    def _with_earlier_rows(self, rows: Table, pasts: dict[int, _Past]) -> Table:
        """By series. A row that has been laid again takes the place of its earlier self."""
        assert rows.series is not None and rows.times is not None
        tables = []
        for at, past in pasts.items():
            if past.rows is not None and past.rows.times is not None:
                first = int(np.searchsorted(rows.series, at))
                has_rows = first < len(rows.series) and rows.series[first] == at
                end = np.searchsorted(past.rows.times, rows.times[first] if has_rows else np.inf)
                earlier = _numbered(past.rows, at).rows(np.arange(end))
                tables.append(replace(earlier, lines=np.zeros(end, np.int32)))
        if not tables:
            return rows
        joined = replace(stacked([*tables, rows]), series_names=rows.series_names)
        assert joined.series is not None
        return joined.rows(np.argsort(joined.series, kind="stable"))

    def _examples(self, rows: Table) -> Fresh:
        table = in_order(replace(rows, x=rows.x.copy()), self._settings)
        assert table.lines is not None and table.series is not None and table.times is not None
        is_missing = np.isnan(table.x)
        file = make_examples(
            table, self._settings, self._spec, self._path, Positions(), self._purpose
        )
        if self._window and self._settings.gaps == "fill":
            # A gap takes the last reading, however old. The rows before the window pass it on.
            assert rows.series is not None
            later = np.searchsorted(rows.series, rows.series, "right") - np.arange(len(rows.x))
            filled, is_before = table.x[table.states != State.ADDED], later > self._window
            rows.x[is_before] = filled[is_before]
        lasts = file.train + max(self._window - 1, 0)
        which = np.flatnonzero(table.lines[lasts])
        fresh = [
            Row(
                table.series_names[table.series[last]],
                float(table.times[last]),
                [self.features[at] for at in np.flatnonzero(is_missing[last])],
            )
            for last in lasts[which].tolist()
        ]
        ends = np.flatnonzero(np.append(table.series[1:] != table.series[:-1], True))
        starts = {table.series_names[table.series[at]]: float(table.times[at]) for at in ends}
        return Fresh(JoinedExamples([file], self._spec, held_out=False), which, fresh, starts)


def _numbered(table: Table, series: int) -> Table:
    return replace(table, series=np.full(len(table.x), series, np.int32))


def _by_series(table: Table, count: int, most: int) -> list[Table]:
    """A copy of the last `most` rows of each series."""
    assert table.series is not None
    order = np.argsort(table.series, kind="stable")
    ends = np.searchsorted(table.series[order], np.arange(count + 1)).tolist()
    table = replace(table, series_names=())
    return [
        table.rows(order[max(ends[at], ends[at + 1] - most) : ends[at + 1]]) for at in range(count)
    ]
