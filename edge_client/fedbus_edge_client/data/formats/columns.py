"""What every format of table gives: the names of its columns, and their cells in chunks."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedbus_core.errors import DeviceError
from fedbus_edge_client.data.cells.names import (
    NAME_ENCODING,
    UNREADABLE,
    column_key,
    could_be,
    listed,
    quoted,
)
from fedbus_edge_client.data.cells.numbers import Cells
from fedbus_edge_client.data.table import State

CHUNK_CELLS = 32_768
# The fewest rows in a chunk, even of a wide table. Each column of a chunk takes a few calls,
# however short it is, so with ever fewer rows the time would grow with the square of the width.
CHUNK_ROWS = 128
MOST_NAMES = 10_000  # of columns that nested values are spread over


@dataclass(frozen=True)
class Chunk:
    """Some rows of a file, as the cells of each column that was asked for."""

    columns: list[Cells]
    lines: NDArray[np.intp]  # each row's number in the file
    states: dict[int, State] = field(default_factory=dict)  # of the rows that are not sound
    is_open: bool = False  # it is a last line without a line end, which may still grow


class ColumnFile(ABC):
    """A file of named columns."""

    path: Path
    names: list[str]  # none, if a logger has only just made the file
    separator = ","  # tells which decimal mark is usual
    row_word = "line"

    @abstractmethod
    def chunks(self, columns: Sequence[int]) -> Iterator[Chunk]:
        """All rows, in order. Every chunk has rows, and a damaged row has empty cells."""

    def glance(self, columns: Sequence[int]) -> Iterator[Chunk]:
        """As `chunks`, for a reader that mostly stops after a few rows. They may begin smaller."""
        return self.chunks(columns)

    def has_rows(self) -> bool:
        return bool(self.names) and next(self.glance([0]), None) is not None

    def names_may_be_data(self) -> bool:
        """Whether what is taken for the header could be a first row, in a file that has none."""
        return False

    def columns(self, names: Iterable[str]) -> list[int]:
        """The place of each name among the columns, however the file spells it."""
        exact: dict[str, list[int]] = {}
        alike: dict[str, list[int]] = {}
        for at, name in enumerate(self.names):
            exact.setdefault(name, []).append(at)
        columns: dict[int, str] = {}
        places = []
        for name in names:
            if name not in exact and not alike:
                for at, own in enumerate(self.names):
                    alike.setdefault(column_key(own), []).append(at)
            found = exact.get(name) or alike.get(column_key(name))
            found = found or [at for at, own in enumerate(self.names) if could_be(own, name)]
            if not found:
                cure = "Mend the file, or the name in the job."
                raise DeviceError(
                    "missing_column",
                    f"{self.path} has no column {quoted(name)}; it has {listed(self.names)}. "
                    + (NAME_ENCODING if UNREADABLE in "".join(self.names) else cure),
                )
            if len(found) > 1:
                raise DeviceError(
                    "repeated_column",
                    f"{self.path} has {len(found)} columns named {quoted(name)}. "
                    "Rename all but one.",
                )
            if columns.setdefault(found[0], name) != name:
                raise DeviceError(
                    "repeated_column",
                    f"{self.path} has one column for both {quoted(columns[found[0]])} and "
                    f"{quoted(name)}. Name it once in the job.",
                )
            places.append(found[0])
        return places

    def place(self, line: int, column: int | None = None) -> str:
        where = f"{self.path}, {self.row_word} {line}"
        return where if column is None else f"{where}, column {quoted(self.names[column])}"
