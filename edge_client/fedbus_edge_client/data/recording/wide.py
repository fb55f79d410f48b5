"""A recording as an ordinary table, for what looks at data without a job: `init` and `stats`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.cells.names import column_key
from fedbus_edge_client.data.cells.numbers import (
    NO_NUMBER,
    Cells,
    as_list,
    as_text,
    is_number,
    plain_numbers,
)
from fedbus_edge_client.data.formats.columns import CHUNK_CELLS, Chunk, ColumnFile
from fedbus_edge_client.data.recording.layout import COLUMNS, TIME, Part, for_recording, states_of
from fedbus_edge_client.data.series.long_form import Readings
from fedbus_edge_client.data.table import MOST_CODES, State, Table, stacked
from fedbus_edge_client.data.time_columns import TimeColumns

Values = NDArray[np.floating]

# Texts share an array with the numbers: the nth text is stored as n times this, which is far above
# any number that a model can take.
TEXT = 2.0**200


class WideRecording(ColumnFile):
    """A column for each name, and a row for each cycle of a machine's sensors."""

    row_word = "row"

    def __init__(self, parts: Sequence[ColumnFile]) -> None:
        self.path = parts[0].path if len(parts) == 1 else parts[0].path.parent
        self._places: dict[str, int] = {}  # by a name's key
        self._spellings: list[str] = []
        self._machines: dict[tuple[object, str], int] = {}  # by run and series
        self._texts = {"": 0}
        self._runs: dict[object, list[Table]] = {}
        for part in parts:
            run = (Part.named(part.path.name) or [part.path])[0]
            with suppress(FileNotFoundError):  # the recorder has just dropped it
                chunks = [self._read(part, run, own) for own in part.chunks(part.columns(COLUMNS))]
                self._runs.setdefault(run, []).append(stacked(chunks))
        self._tables = [table for tables in self._runs.values() for table in tables]
        self._is_label = list(map(self._holds_labels, self._places.values()))
        for table in self._tables:
            is_label = np.isin(table.x[:, 0], np.flatnonzero(self._is_label))
            table.x[(table.states == State.EARLIER) & ~is_label, 0] = np.nan
        self.narrow()

    def narrow(
        self, targets: Sequence[str] = (), least_lines: int = 1, asked: Sequence[str] = ()
    ) -> None:
        """Shows only the machines that have one of the `targets`, if any has, and their names.

        A name on fewer than `least_lines` is left out, unless it is among those `asked` for.
        """
        self._is_kept = is_kept = np.zeros(len(self._machines), np.bool_)
        lines, is_present = np.zeros((2, len(self._places)), np.intp)
        for table in self._tables:
            assert table.series is not None
            is_kept[table.series[np.isin(table.x[:, 0], self._places_of(targets))]] = True
        is_kept |= not is_kept.any()
        for table in self._tables:
            is_counted = is_kept[table.series] & ~np.isnan(table.x[:, 0])
            places = table.x[is_counted, 0].astype(np.intp)
            lines += np.bincount(places[table.states[is_counted] == State.SOUND], None, len(lines))
            is_present[places] = True  # a label's own line may have been dropped
        lines = np.maximum(lines, is_present)
        least = dict.fromkeys(self._places_of(asked), 1)
        self._shown = [at for at, count in enumerate(lines) if count >= least.get(at, least_lines)]
        self.names = [TIME, *(self._spellings[at] for at in self._shown)]

    def chunks(self, columns: Sequence[int]) -> Iterator[Chunk]:
        texts, size, line = np.array([*self._texts], object), CHUNK_CELLS // len(columns) + 1000, 1
        for readings, is_wanted in self._pieces():
            for first in range(0, len(is_wanted), size):
                if len(kept := np.flatnonzero(is_wanted[rows := slice(first, first + size)])):
                    cells = [
                        _cells(readings.column(self._shown[at - 1], rows)[kept], texts)
                        if at
                        else readings.times[rows][kept]
                        for at in columns
                    ]
                    yield Chunk(cells, np.arange(line, line := line + len(kept)))

    def messages(self, column: int) -> Iterator[Cells]:
        """The readings of a name, each once. `chunks` repeats a reading until the next comes."""
        texts = np.array([*self._texts], object)
        for table in self._tables:
            is_new = (table.states == State.SOUND) & self._is_kept[table.series]
            if (is_own := is_new & (table.x[:, 0] == self._shown[column - 1])).any():
                yield _cells(table.x[is_own, 1], texts)

    def _pieces(self) -> Iterator[tuple[Readings, NDArray[np.bool_]]]:
        """The rows of each part, and which of them are shown and not laid again with the next."""
        settings = for_recording(DataSettings(features=tuple(self._spellings) or None))
        for tables in self._runs.values():
            tail: list[Table] = []
            for table in tables:
                readings = Readings(stacked([*tail, table]), settings, self._is_label)
                is_whole = ~readings.is_open | (table is tables[-1])
                yield readings, is_whole & self._is_kept[readings.series]
                tail = [readings.tail()]

    def _read(self, part: ColumnFile, run: object, chunk: Chunk) -> Table:
        times, series, names, cells, earlier = map(as_list, chunk.columns)
        (clock := TimeColumns(part, part.columns([TIME]), lambda: ".")).add([times], chunk.lines[0])
        x = np.full((len(names), 2), np.nan)
        if not chunk.is_open:  # the recorder ends each line, so this one is cut short
            places = {name: self._place_of(name) for name in dict.fromkeys(names)}
            x[:, 0], x[:, 1] = [places[name] for name in names], plain_numbers(cells)
        for at in np.flatnonzero(~(np.abs(x[:, 1]) < TEXT)).tolist():
            number = self._texts.setdefault(as_text(cells[at]).strip(), len(self._texts))
            x[at, 1] = TEXT * number or np.nan  # text 0 is the empty cell
        known = self._machines
        machines = {own: known.setdefault((run, own), len(known)) for own in dict.fromkeys(series)}
        numbered = np.fromiter(map(machines.__getitem__, series), np.int32)
        return Table(x, None, states_of(earlier), times=clock.seconds(), series=numbered)

    def _place_of(self, cell: Any) -> float:
        if (key := column_key(name := as_text(cell).strip())) in ("", TIME):
            return np.nan
        if key not in self._places:
            self._places[key] = len(self._spellings)
            self._spellings.append(name)
        return self._places[key]

    def _places_of(self, names: Sequence[str]) -> list[int]:
        return [self._places[key] for key in map(column_key, names) if key in self._places]

    def _holds_labels(self, place: int) -> bool:
        """Whether a name's values are mostly words, or a few whole numbers."""
        values = np.concatenate([[], *(own.x[own.x[:, 0] == place, 1] for own in self._tables)])
        values = values[~np.isnan(values)]
        some = as_list(_cells(values[:: len(values) // 50 + 1], np.array([*self._texts], object)))
        some = [cell for cell in map(str, some) if cell.lower() not in NO_NUMBER]
        if 2 * sum(map(is_number, some)) < len(some):
            return True
        return len(np.unique(values)) <= MOST_CODES and not (values % 1).any()


def _cells(values: Values, texts: NDArray[Any]) -> Cells:
    if not (is_text := values >= TEXT).any():
        return values
    cells = texts[np.where(is_text, values / TEXT, 0).astype(np.intp)]
    is_plain = np.abs(values) < TEXT
    cells[is_plain] = values[is_plain].astype(str)
    return list(cells)
