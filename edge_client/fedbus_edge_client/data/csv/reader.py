"""The columns of a CSV file as arrays.

Lines are read a batch at a time. numpy reads a clean batch whole. Any other is read cell by cell,
which gives the same numbers and can say where a fault is.
"""

import math
import re
import statistics
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain, islice

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fedbus_core.errors import DeviceError
from fedbus_edge_client.data.csv.cells import Labels, listed, number, quoted, readings
from fedbus_edge_client.data.csv.file import SAVE_AS_UTF8, UNREADABLE, CsvFile
from fedbus_edge_client.data.table import Table

BATCH_CELLS = 16_384
# numpy reads only "." as a decimal mark, so the text is translated first: for each mark, these
# characters become those. A "." that may not be a decimal mark becomes one that numpy refuses.
SPELLINGS = {".": ("", ""), ",": (",.", ".\x01"), None: (".", "\x01")}


class CsvReader:
    """Reads a CSV file's feature columns and target column into a `Table`."""

    def __init__(
        self,
        file: CsvFile,
        features: Sequence[str],
        target: str | None = None,
        labels: Labels | None = None,
        decimal: str | None = None,
        *,
        is_live: bool = False,
    ) -> None:
        """`is_live` says that the file has been seen to grow, so its last line may be partial."""
        self._file = file
        self._is_live = is_live
        self._used = file.columns([*features, *([target] if target else [])])
        self._features = len(features)
        self._labels = labels if target else None
        self._numeric = self._used if self._labels is None else self._used[:-1]
        self._mark = decimal  # found when the first number needs it
        self._breaks = 0
        self._label = cache(self._restored_label)

    def read(self, dtype: DTypeLike = np.float32) -> Table:
        # A bytearray grows in place, where joining arrays would hold the data twice.
        x, y, whole = bytearray(), bytearray(), bytearray()
        for batch in self._batches():
            with np.errstate(over="ignore"):
                values = batch.astype(dtype)
            x += values[:, : self._features].tobytes()
            y += values[:, self._features :].tobytes()
            whole += np.isfinite(values).all(axis=1).tobytes()
        return Table(
            x=np.frombuffer(x, dtype).reshape(len(whole), self._features),
            y=np.frombuffer(y, dtype) if len(self._used) > self._features else None,
            whole=np.frombuffer(whole, np.bool_),
            skipped_rows=whole.count(0) - self._breaks,
        )

    def _batches(self) -> Iterator[NDArray[np.float64]]:
        size, line = BATCH_CELLS // len(self._file.names) + 1, self._file.header_line
        recent: deque[str] = deque(maxlen=100)
        with self._file.lines() as lines:
            while batch := list(islice(lines, size)):
                recent.extend(batch[-100:])
                values = self._at_once(batch)
                if values is None:
                    values, line = self._by_cell(batch, lines, line, recent)
                else:
                    line += len(batch)
                yield values

    def _at_once(self, batch: list[str]) -> NDArray[np.float64] | None:
        """The batch parsed by numpy in one call, or None if it must be read cell by cell."""
        count, width = len(batch) - batch.count("\n"), len(self._file.names)
        if not count or not batch[-1].endswith("\n") or batch[-1].count('"') % 2:
            return None
        if self._mark == self._file.delimiter:
            return None
        if self._mark != ".":
            batch = "".join(batch).translate(str.maketrans(*SPELLINGS[self._mark])).split("\n")
        converters: dict[int | str, Callable[[str], float]]
        converters = dict.fromkeys(set(range(width)) - set(self._used), len)  # any text will do
        if self._labels is not None:
            converters[self._used[-1]] = self._label
        with suppress(ValueError):
            values = np.loadtxt(
                batch,
                delimiter=self._file.delimiter,
                quotechar='"',
                comments=None,
                converters=converters,
                ndmin=2,
            )
            if values.shape == (count, width):
                return values[:, self._used]
        return None

    def _restored_label(self, cell: str) -> float:
        assert self._labels is not None
        written, shown = SPELLINGS[self._mark]
        return self._labels[cell.translate(str.maketrans(shown, written))]

    def _by_cell(
        self, batch: list[str], rest: Iterator[str], after: int, recent: deque[str]
    ) -> tuple[NDArray[np.float64], int]:
        """The batch's rows and the last line read, which is further on if a quote runs over."""
        end, line = after + len(batch), after
        unended = None if batch[-1].endswith("\n") else end
        empty = [math.nan] * len(self._used)
        rows = []
        for line, cells in self._file.parse(chain(batch, rest), after):
            if cells and self._file.is_header(cells):
                self._breaks += 1
                rows.append(empty)
            elif cells and line != unended:
                rows.append(self._values(line, cells))
            elif cells:
                with suppress(DeviceError):
                    values = self._values(line, cells)
                    if not math.isnan(sum(values)) and self._looks_finished(cells, recent):
                        rows.append(values)
            if line >= end:
                break
        return np.array(rows, np.float64).reshape(-1, len(self._used)), line

    def _values(self, line: int, cells: list[str]) -> list[float]:
        values = []
        for at in self._numeric:
            cell = cells[at]
            if self._mark is None and ("." in cell or "," in cell):
                self._mark = self._file.decimal_mark(self._numeric)
                self._label.cache_clear()
            try:
                values.append(number(cell, self._mark or "."))
            except ValueError:
                raise self._not_a_number(line, at, cell) from None
        if self._labels is not None:
            at = self._used[-1]
            try:
                values.append(self._labels[cells[at]])
            except ValueError:
                raise unknown_label(self._file.place(line, at), cells[at], self._labels) from None
        return values

    def _not_a_number(self, line: int, at: int, cell: str) -> DeviceError:
        cure = "Write a plain number or nothing there, or leave the column out of features."
        if readings(cell):
            cure = f"The file's decimal mark is {self._mark!r}; use it throughout."
        elif at not in self._used[: self._features]:
            cure = "If the column holds labels, list them as classes under [data]."
        text = f"{self._file.place(line, at)}: {quoted(cell)} is not a number. {cure}"
        return DeviceError("bad_number", text)

    def _looks_finished(self, cells: list[str], recent: deque[str]) -> bool:
        """Guesses whether a last line without a line end is complete, or still being written."""
        at = max(column for column, cell in enumerate(cells) if cell.strip())
        if at not in self._used or recent[-1].endswith((self._file.delimiter, '"')):
            return True
        if at < len(cells) - 1:
            return False
        if at not in self._numeric:
            return self._labels is not None and not self._labels.begins_another(cells[at])
        if self._is_live:
            return False
        above = [_digits(line.rsplit(self._file.delimiter)[-1]) for line in list(recent)[:-1]]
        above = [digits for digits in above if any(digits)]
        before, behind = _digits(cells[at])
        return not above or (
            behind >= min(behind for _, behind in above)
            and (behind > 0 or before >= statistics.median_low(before for before, _ in above))
        )


def _digits(cell: str) -> tuple[int, int]:
    """The number of digits before the decimal mark, and the number of characters after it."""
    match = re.match(r"[^\d.,]*(\d*)[.,]?([\deE+-]*)", cell)
    return (len(match[1]), len(match[2])) if match else (0, 0)


def unknown_label(place: str, label: str, labels: Labels) -> DeviceError:
    cure = 'List every label as classes under [data], or set loss = "mse" to predict a quantity.'
    return DeviceError(
        "unknown_label",
        f"{place}: {quoted(label)} is none of the classes {listed(labels.classes)}. "
        + (SAVE_AS_UTF8 if UNREADABLE in label else cure),
    )
