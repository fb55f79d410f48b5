"""Splits many lines into cells at once."""

import csv
from itertools import chain, repeat

import numpy as np

from fedbus_edge_client.data.formats.text import ERASED

QUOTED_LINES = 100  # that one cell may run over


class Block:
    """Some lines as a grid of cells, `width` to a line.

    `odd` has the cells of each line that is of another width, or damaged. In the grid it is empty.
    """

    def __init__(self, lines: list[str], separator: str, width: int) -> None:
        self.width = width
        text = separator.join(lines)
        rows = _quoted_rows(lines, separator, width) if '"' in text else None
        if rows is None:
            counts = np.fromiter(map(str.count, lines, repeat(separator)), np.intp, len(lines))
            others = np.flatnonzero(counts != width - 1).tolist()
            self.odd: dict[int, list[str]] = {at: lines[at].split(separator) for at in others}
        else:
            self.odd = {at: row for at, row in enumerate(rows) if len(row) != width}
        if ERASED in text:
            self.odd |= {at: [ERASED] for at, line in enumerate(lines) if ERASED in line}

        if rows is not None:
            for at in self.odd:
                rows[at] = [""] * width
            self._cells = list(chain.from_iterable(rows))
            return
        if self.odd:
            empty = separator * (width - 1)
            text = separator.join(empty if at in self.odd else own for at, own in enumerate(lines))
        self._cells = text.split(separator)

    def row(self, at: int) -> list[str]:
        if at in self.odd:
            return self.odd[at]
        return self._cells[at * self.width : (at + 1) * self.width]

    def put(self, at: int, row: list[str]) -> None:
        """A short row is padded."""
        padded = (row + [""] * self.width)[: self.width]
        self._cells[at * self.width : (at + 1) * self.width] = padded

    def column(self, at: int, rows: int | None = None) -> list[str]:
        return self._cells[at : rows and rows * self.width : self.width]


def whole_lines(lines: list[str], separator: str, width: int) -> int:
    """How many of the lines come before a quoted cell that may run on past the last."""
    last = range(len(lines))[-QUOTED_LINES:]
    if not any(lines[at].count('"') % 2 for at in last):
        return len(lines)
    rows = _quoted_rows(lines, separator, width)
    return next((at for at in last if rows[at] == [ERASED]), len(lines))


def _quoted_rows(lines: list[str], separator: str, width: int) -> list[list[str]]:
    """A row for each line. It is empty where a cell runs on, and erased for a stray quote."""
    rows: list[list[str]] = []
    while (start := len(rows)) < len(lines):
        rest = (lines[at] + "\n" for at in range(start, len(lines)))
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            for row in reader:
                more = start + reader.line_num - len(rows) - 1
                if more and (len(row) != width or more > QUOTED_LINES):
                    raise csv.Error
                rows.append(row)
                if more:
                    rows += [[]] * more
        except csv.Error:
            rows.append([ERASED])
    return rows
