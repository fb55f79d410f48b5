"""The file that a run partitions: reads its columns, and writes each device's rows to a file."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbus_core.errors import FedbusError
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.csv.cells import listed, quoted
from fedbus_edge_client.data.csv.file import CsvFile, known_names
from fedbus_edge_client.data.npz import HOLDOUT, load_arrays

Rows = NDArray[np.intp]


class _Lines(list[str]):
    """A list of lines that `csv.writer` can write to."""

    write = list.append


class CsvSource:
    """A CSV file to partition, held in memory as lines."""

    ending = ".csv"

    def __init__(self, path: Path, settings: DataSettings) -> None:
        self._file = file = CsvFile(path, known_names(settings))
        self._target = settings.target
        self.is_series = settings.window is not None
        self.breaks: list[int] = []  # rows that do not follow on from the row before
        self._lines = _Lines()  # lines take a tenth of the memory that their cells would
        writer = csv.writer(self._lines, delimiter=file.delimiter, lineterminator="\n")
        writer.writerow(file.names)
        self._header = self._lines.pop()
        with file.lines() as lines:
            for _, cells in file.parse(lines, file.header_line):
                if cells and file.is_header(cells):
                    self.breaks.append(len(self._lines))
                elif cells:
                    writer.writerow(cells)
        # A last line without a line end is copied so. The device's reader decides if it is whole.
        self.last_is_open = bool(self._lines) and not file.ends_its_last_line()
        if self.last_is_open:
            self._lines[-1] = self._lines[-1].removesuffix("\n")

    def __len__(self) -> int:
        return len(self._lines)

    def targets(self) -> NDArray[Any]:
        if not self._target:
            raise FedbusError("This --split goes by label. Set target under [data] in the job.")
        return self.column(self._target)

    def column(self, name: str) -> NDArray[Any]:
        (at,) = self._file.columns([name])
        rows = csv.reader(self._lines, delimiter=self._file.delimiter)
        return np.array([cells[at].strip() for cells in rows], np.dtypes.StringDType())

    def write(self, path: Path, rows: Rows) -> None:
        with path.open("w", encoding="utf-8", newline="") as file:
            file.write(self._header)
            file.writelines(self._lines[row] for row in rows.tolist())


class NpzSource:
    """An .npz file to partition.

    Its own held-out rows are numbered after the others, and stay held out in each device's file.
    """

    ending = ".npz"
    last_is_open = False

    def __init__(self, path: Path, settings: DataSettings) -> None:
        self._path = path
        self._arrays = arrays = load_arrays(path)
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

    def write(self, path: Path, rows: Rows) -> None:
        main, held = rows[rows < self._main], rows[rows >= self._main] - self._main
        part: dict[str, Any] = {}
        for name, array in self._arrays.items():
            own, length = (held, self._held) if name.endswith(HOLDOUT) else (main, self._main)
            part[name] = array[own] if array.shape[:1] == (length,) else array
        np.savez(path, **part)
