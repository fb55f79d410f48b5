"""The file that a run partitions: reads its columns, and writes each device's rows to a file."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbus_core.errors import FedbusError
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.cells.names import listed, quoted
from fedbus_edge_client.data.cells.numbers import as_texts
from fedbus_edge_client.data.formats.decimal_mark import decimal_mark
from fedbus_edge_client.data.formats.detection import open_columns
from fedbus_edge_client.data.formats.npz import HOLDOUT, load_arrays
from fedbus_edge_client.data.formats.text import ERASED
from fedbus_edge_client.data.recording.layout import is_recording
from fedbus_edge_client.data.table import State
from fedbus_edge_client.data.time_columns import TimeColumns

Rows = NDArray[np.intp]


class _Lines(list[str]):
    """A list of lines that `csv.writer` can write to."""

    write = list.append


class TableSource:
    """A table to partition, in any format, held in memory as lines of CSV."""

    ending = ".csv"

    def __init__(self, path: Path, settings: DataSettings) -> None:
        self._file = file = open_columns(path, settings)
        if is_recording(file.names):
            raise FedbusError(
                f"{path} is a part of a recording, which cannot be split. Give --data a folder "
                "with each device's recording in a subfolder."
            )
        self._settings = settings
        self.is_series = settings.window is not None
        self.breaks: list[int] = []  # rows that do not follow on from the row before
        self.damaged: list[int] = []  # rows that stay damaged, so that a device counts them
        self.last_is_open = False  # it has no line end; the device decides if it is whole
        self._lines = _Lines()  # lines take a tenth of the memory that their cells would
        numbers = [np.empty(0, np.intp)]
        self._separator = "\t" if file.separator == " " else file.separator
        writer = csv.writer(self._lines, delimiter=self._separator)
        writer.writerow(file.names)
        self._header = self._lines.pop()
        for chunk in file.chunks(range(len(file.names))) if file.names else ():
            columns = map(as_texts, chunk.columns)
            for at, cells in enumerate(zip(*columns, strict=True)):
                if (state := chunk.states.get(at)) == State.RESTART:
                    self.breaks.append(len(self._lines))
                    continue
                if state:
                    self.damaged.append(len(self._lines))
                writer.writerow([*cells, ERASED] if state else cells)
            restarts = [at for at, state in chunk.states.items() if state == State.RESTART]
            numbers.append(np.delete(chunk.lines, restarts))
            self.last_is_open = chunk.is_open
        self._numbers = np.concatenate(numbers)  # each row's line in the file
        if self.last_is_open:
            self._lines[-1] = self._lines[-1].removesuffix("\r\n")

    def __len__(self) -> int:
        return len(self._lines)

    def targets(self) -> NDArray[Any]:
        if not self._settings.target:
            raise FedbusError("This --split goes by label. Set target under [data] in the job.")
        if self._settings.names_from:
            raise FedbusError("This --split goes by label, and most lines have none. Use another.")
        return self.column(self._settings.targets[0])

    def column(self, name: str) -> NDArray[Any]:
        """A damaged row has the cell of the row above it."""
        (at,) = self._file.columns([name])
        rows = csv.reader(self._lines, delimiter=self._separator)
        cells = np.array([cells[at].strip() for cells in rows], np.dtypes.StringDType())
        for row in self.damaged:
            cells[row] = cells[row - 1]
        return cells

    def in_order(self) -> Rows:
        """The rows, one machine's after another's, and in a log of single readings by time."""
        settings = self._settings
        keys: list[NDArray[Any]] = [np.arange(len(self))]
        if settings.names_from or settings.interval:
            file, places = self._file, self._file.columns(settings.times)
            clock = TimeColumns(
                file, places, lambda: settings.decimal or decimal_mark(file, places)
            )
            clock.add([self.column(name).tolist() for name in settings.times], self._numbers[0])
            keys.append(clock.seconds())
        if settings.series:
            keys.append(np.unique(self.column(settings.series), return_inverse=True)[1])
        return np.lexsort(keys)

    def lines_in_a_row(self) -> int:
        """How many lines make one row of readings, about."""
        if not (names := self._settings.names_from):
            return 1
        return max(len(np.unique(self.column(names))), 1)

    def write(self, path: Path, rows: Rows) -> Rows:
        """Returns, for each line that is written, its line in the source."""
        encoding, rows = self._settings.encoding or "utf-8", np.sort(rows)
        lines = [self._header, *(self._lines[row] for row in rows.tolist())]
        with path.open("w", encoding=encoding, errors="replace", newline="") as file:
            file.writelines(lines)
        heights = [line.count("\n", 0, -1) + 1 for line in lines]  # a cell may hold line ends
        return np.repeat(np.append(0, self._numbers[rows]), heights)


class NpzSource:
    """An .npz file to partition.

    Its own held-out rows are numbered after the others, and stay held out in each device's file.
    """

    ending = ".npz"
    last_is_open = False

    def __init__(self, path: Path, settings: DataSettings) -> None:
        self._path = path
        self._arrays = arrays = load_arrays(path)[0]
        self._names = {name.lower(): name for name in arrays} | {name: name for name in arrays}
        self._main = self._length("x", (name for name in arrays if not name.endswith(HOLDOUT)))
        self._held = self._length("x" + HOLDOUT, (n for n in arrays if n.endswith(HOLDOUT)))
        x = arrays.get(self._names.get("x", ""))
        self.is_series = settings.window is not None and (x is None or x.ndim <= 2)
        self.breaks = [self._main] if self._held else []
        if "y" in self._names:
            self.targets()  # raises if `y` has another length than `x`

    def _length(self, name: str, others: Iterable[str]) -> int:
        names = [self._names[name]] if name in self._names else others
        return max((len(self._arrays[n]) for n in names if self._arrays[n].ndim), default=0)

    def __len__(self) -> int:
        return self._main + self._held

    def in_order(self) -> Rows:
        return np.arange(len(self))

    def lines_in_a_row(self) -> int:
        return 1

    def targets(self) -> NDArray[Any]:
        y = self.column("y")
        return y.reshape(len(y), -1).argmax(axis=1) if y.size > len(y) else y.ravel()

    def column(self, name: str) -> NDArray[Any]:
        parts = []
        for key, length in (name, self._main), (name + HOLDOUT, self._held):
            array = self._arrays.get(self._names.get(key, ""))
            if array is not None and array.shape[:1] == (length,):
                parts.append(array)
            elif length or key == name:
                raise FedbusError(
                    f"{self._path} needs an array {quoted(key)} with {length} rows. "
                    f"It holds {listed([f'{n} {list(a.shape)}' for n, a in self._arrays.items()])}."
                )
        return np.concatenate(parts)

    def write(self, path: Path, rows: Rows) -> Rows:
        """Returns, for each row that may be held out, its number in the source's array."""
        main, held = rows[rows < self._main], rows[rows >= self._main] - self._main
        part: dict[str, Any] = {}
        for name, array in self._arrays.items():
            own, length = (held, self._held) if name.endswith(HOLDOUT) else (main, self._main)
            part[name] = array[own] if array.shape[:1] == (length,) else array
        np.savez(path, **part)
        return (held if self._held else main) + 1
