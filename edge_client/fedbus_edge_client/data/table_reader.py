"""Reads the job's columns of any file into a table, and marks the rows that are damaged."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.cells.labels import Labels
from fedbus_edge_client.data.cells.numbers import (
    Cells,
    Numbers,
    as_list,
    as_text,
)
from fedbus_edge_client.data.column_values import ColumnValues
from fedbus_edge_client.data.formats.columns import Chunk, ColumnFile
from fedbus_edge_client.data.formats.decimal_mark import decimal_mark
from fedbus_edge_client.data.recording.layout import EARLIER, for_recording, is_recording, states_of
from fedbus_edge_client.data.series.long_form import Readings
from fedbus_edge_client.data.series.order import in_order
from fedbus_edge_client.data.table import MostlyDamaged, State, Table, check_unpacked, lacks_classes
from fedbus_edge_client.data.time_columns import TimeColumns


class TableReader:
    """Reads one file's `features` and `target`, as the settings name them."""

    def __init__(
        self, file: ColumnFile, settings: DataSettings, labels: Labels | None, dtype: DTypeLike
    ) -> None:
        self._is_recording = is_recording(file.names)
        settings = for_recording(settings) if self._is_recording else settings
        self._file, self._settings, self._dtype = file, settings, np.dtype(dtype)
        long_form = [name for name in (settings.names_from, settings.values_from) if name]
        long_form += [EARLIER] * self._is_recording
        self._places = file.columns(long_form or [*(settings.features or ()), *settings.targets])
        mark = cache(lambda: settings.decimal or decimal_mark(file, self._numeric_places()))
        self._values = ColumnValues(settings, labels, dtype, mark, file.path)
        is_series = bool(settings.window or settings.interval or long_form)
        self._times = file.columns(settings.times) if is_series else []
        self._series = file.columns([settings.series]) if is_series and settings.series else []
        self._clock = TimeColumns(file, self._times, self._mark_of_times())
        self._series_names: dict[str, int] = {}
        self._complaints: dict[int, str] = {}  # about the first row of each kind of damage

    def read(self, *, numbered: bool = False) -> Table:
        """Raises if most rows are damaged. With `numbered`, the table has each row's line."""
        table, settings, path = self.lines(numbered=numbered), self._settings, self._file.path
        if settings.names_from or (settings.interval and self._times):
            readings = Readings(table, settings, self._values.is_label)
            readings.check_names(path)
            if not self._is_recording:
                readings.check_one_machine(path)
            table = readings.side_by_side(path)
        return in_order(table, settings)

    def lines(self, *, numbered: bool = False) -> Table:
        """A row for each line, as the file has them."""
        # A bytearray grows in place, where joining arrays would hold the data twice.
        x, y, states, series, lines = (bytearray() for _ in range(5))
        is_long, used = bool(self._settings.names_from), len(self._places)
        width = 2 if is_long else len(self._settings.features or ())
        for chunk in self._file.chunks([*self._places, *self._times, *self._series]):
            own = np.zeros(len(chunk.lines), np.uint8)
            values = self._values_of(chunk, own)
            for at, state in chunk.states.items():
                own[at] = state
                if state not in self._complaints:
                    self._complaints[state] = (
                        f"{self._file.place(chunk.lines[at])} is cut short or has too many cells. "
                        "Check its separators and quotes."
                    )
            if chunk.is_open and not self._is_finished(chunk, values, own):
                continue
            x += values[:, :width].tobytes()
            y += values[:, width:].tobytes()
            states += own.tobytes()
            lines += chunk.lines.astype(np.int32).tobytes() if numbered else b""
            if self._times:
                self._clock.add(chunk.columns[used : used + len(self._times)], chunk.lines[0])
            if self._series:
                series += self._series_places(chunk.columns[-1]).tobytes()
            check_unpacked(self._file.path, len(x) + len(y))

        rows, targets = len(states), 0 if is_long else len(self._settings.targets)
        ys = np.frombuffer(y, self._dtype).reshape(rows, targets)
        table = Table(
            x=np.frombuffer(x, self._dtype).reshape(rows, width),
            y=None if not targets else ys[:, 0] if targets == 1 else ys,
            states=np.frombuffer(states, np.uint8),
            lines=np.frombuffer(lines, np.int32) if numbered else None,
            times=self._clock.seconds() if self._times else None,
            series=np.frombuffer(series, np.int32) if self._series else None,
            series_names=list(self._series_names),
            is_recording=self._is_recording,
        )
        if table.times is not None:
            table.states[np.isnan(table.times) & (table.states == State.SOUND)] = State.BAD_TIME
            self._complaints[State.BAD_TIME] = self._clock.complaint
        self._check_damage(table.states)
        return table

    def _values_of(self, chunk: Chunk, states: NDArray[np.uint8]) -> NDArray[Any]:
        is_long = bool(self._settings.names_from)

        def complain(state: State, row: int, column: int, text: str) -> None:
            where = self._file.place(chunk.lines[row], self._places[1 if is_long else column])
            self._complaints.setdefault(state, f"{where}: {text}")

        if not is_long:
            return self._values.of_rows(chunk.columns, states, complain)
        if self._is_recording:
            states[:] = states_of(as_list(chunk.columns[2]))
        names, cells = map(as_list, chunk.columns[:2])
        return self._values.of_readings(names, cells, states, complain)

    def _series_places(self, cells: Cells) -> NDArray[np.int32]:
        """-1 stands for an empty cell. In a recording that is a series like any other."""
        known, places = self._series_names, {}
        for cell in dict.fromkeys(cells := as_list(cells)):
            name = as_text(cell).strip()
            places[cell] = known.setdefault(name, len(known)) if name or self._is_recording else -1
        return np.fromiter(map(places.__getitem__, cells), np.int32, len(cells))

    def _is_finished(self, chunk: Chunk, values: NDArray[Any], states: NDArray[np.uint8]) -> bool:
        """Whether a last line without a line end is whole, and not still being written."""
        if states[0] or np.isnan(values).any() or not all(c[0] for c in chunk.columns):
            return False
        last = len(self._file.names) - 1
        return not any(
            isinstance(column, Labels) and place == last and column.begins_another(cells[0])
            for column, place, cells in zip(
                self._values.columns, self._places, chunk.columns, strict=False
            )
        )

    def _check_damage(self, states: NDArray[np.uint8]) -> None:
        damaged = states[states >= State.BAD_ROW]
        rows = len(damaged) + int(((states == State.SOUND) | (states == State.EARLIER)).sum())
        if 2 * len(damaged) > rows:
            state = State(int(np.bincount(damaged).argmax()))
        elif lacks_classes(self._settings, self._values.unknown_targets, rows):
            state = State.UNKNOWN_LABEL
        else:
            return
        text = f"{self._complaints[state]} {len(damaged):,} of {rows:,} rows are unusable."
        raise MostlyDamaged(state, text, rows)

    def _numeric_places(self) -> list[int]:
        if self._settings.names_from:
            return self._places[1:2]
        pairs = zip(self._places, self._values.columns, strict=True)
        return [place for place, column in pairs if isinstance(column, Numbers)]

    def _mark_of_times(self) -> Callable[[], str]:
        file = self._file
        places = [*self._times, *self._numeric_places()]
        return lambda: self._settings.decimal or decimal_mark(file, places)
