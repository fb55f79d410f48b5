"""A CSV file as loggers and people write it.

A block of lines is split into cells at once. Only the lines that stand out are looked at singly.
"""

import csv
from collections.abc import Iterator, Sequence
from itertools import chain, compress, repeat

import numpy as np

from fedbus_core.errors import DeviceError
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.cells.names import listed
from fedbus_edge_client.data.formats.columns import Chunk, ColumnFile
from fedbus_edge_client.data.formats.csv_header import HEADER_LINES, find_layout, split, tidy
from fedbus_edge_client.data.formats.cut_numbers import cut_numbers, may_grow
from fedbus_edge_client.data.formats.text import ERASED, TextFile
from fedbus_edge_client.data.table import State

QUOTED_LINES = 100  # that one cell may run over
_SUMS = "total", "totals", "subtotal", "grand total", "sum", "summe", "gesamt", "average", "mean"
_CASES = str.lower, str.upper, str.title, str.capitalize
SUMMARIES = {case(word) + colon for word in _SUMS for case in _CASES for colon in ("", ":")}

Odd = dict[int, list[str]]  # the cells of the lines that stand out, by their place in a block


class CsvFile(ColumnFile):
    """One CSV file. `is_live` says that it has been seen to grow."""

    def __init__(self, text: TextFile, settings: DataSettings, is_live: bool = False) -> None:
        self.path, self._text, self._is_live = text.path, text, is_live or text.is_packed
        head = text.head(HEADER_LINES)
        self._layout = layout = find_layout(head, settings.file_columns, settings.columns)
        self.names, self.separator = layout.names, layout.separator
        data = [line for line in head[len(layout.preamble) :] if line.strip()]
        if data and (
            not self.names or (self.names == list(settings.columns or ()) and not self._fits(data))
        ):
            cells = split(tidy(data[-1], self.separator, layout.joins_times), self.separator)
            raise DeviceError(
                "no_header",
                f"{self.path} has no header, and lines of {len(cells)} cells: {listed(cells)}. "
                "Name each with `fedbus init --columns A,B,C`, or with columns under [data].",
            )
        self._preamble = {tuple(_stripped(row)) for row in layout.preamble}
        # In a column of times or ids, `Total` marks a summary row. Among words it may be data.
        top = data[0].partition(self.separator)[0] if data else ""
        self._summaries = SUMMARIES if any(map(str.isdigit, top)) else set()
        firsts = {"", *self.names, *(row[0] for row in layout.preamble)}
        self._signs = firsts | self._summaries | {"\ufeff" + first for first in firsts}

    def _fits(self, data: list[str]) -> bool:
        """Whether the names are as many as the cells of some line."""
        rows = (
            split(tidy(line, self.separator, self._layout.joins_times), self.separator)
            for line in data
        )
        return any(len(_stripped(row)) <= len(self.names) <= len(row) for row in rows)

    def chunks(self, columns: Sequence[int]) -> Iterator[Chunk]:
        names, width, above = self.names, self._layout.width, list[str]()
        for line, lines, ended in self._blocks():
            while lines:
                cells, odd = self._split(lines, width)
                count, states, kept, header = len(lines), {}, [True] * len(lines), None
                for at, row in sorted(self._stand_out(cells, odd, len(names), width).items()):
                    state = self._judge(row, len(names))
                    whole = (row + [""] * width)[:width] if state == State.SOUND else [""] * width
                    cells[at * width : (at + 1) * width], kept[at] = whole, state is not None
                    if state:
                        states[at] = state
                    if state == State.RESTART and self._is_header(row) and _stripped(row) != names:
                        count, header = at + 1, _stripped(row)  # the logger's columns have changed
                        break
                places = columns if names is self.names else _moved(columns, self.names, names)
                found = [
                    cells[at : count * width : width] if at >= 0 else [""] * count for at in places
                ]
                for at, column in zip(places, found, strict=True):
                    # A power cut can shorten only the number that ends a line.
                    ends = [row for row in odd if row < count and len(odd[row]) == at + 1]
                    for cut in cut_numbers(column, None if at == width - 1 else ends):
                        states[cut] = State.BAD_ROW
                if not ended:
                    last = len(odd[0]) - 1 if 0 in odd else width - 1
                    kept[0] &= not states and not (
                        last in places and may_grow(cells[last], above, self._is_live)
                    )
                above = cells[width - 1 :: width][-100:]
                if any(kept[:count]):
                    yield _chunk(found, line, kept[:count], states, not ended)
                if header:
                    names, width = header, len(header)
                line, lines = line + count, lines[count:]

    def _blocks(self) -> Iterator[tuple[int, list[str], bool]]:
        """The lines below the header, each block with its first line's number."""
        line, held, layout = 1, list[str](), self._layout
        for lines, ended in self._text.blocks():
            skipped = min(len(lines), max(0, len(layout.preamble) + 1 - line))
            line, lines = line + skipped, lines[skipped:]
            if self.separator == " ":
                lines = [tidy(own, " ", layout.joins_times) for own in lines]
            if held and not ended:
                yield line, held, True
                line, held = line + len(held), []
            lines, held = held + lines, []
            if ended and len(lines) < 2**16 and "".join(lines[-QUOTED_LINES:]).count('"') % 2:
                lines, held = lines[:-QUOTED_LINES], lines[-QUOTED_LINES:]  # a cell may run on
            yield line, lines, ended
            line += len(lines)
        yield line, held, True

    def _split(self, lines: list[str], width: int) -> tuple[list[str], Odd]:
        """`width` cells for each line, end to end. Those of a line of another width are empty."""
        separator, text = self.separator, self.separator.join(lines)
        marked = [at for at, line in enumerate(lines) if ERASED in line] if ERASED in text else []
        odd = dict.fromkeys(marked, [ERASED])  # noqa: RUF024
        if '"' in text:
            rows = _quoted_rows(lines, separator, width)
            odd = {at: row for at, row in enumerate(rows) if len(row) != width} | odd
            for at in odd:
                rows[at] = [""] * width
            return list(chain.from_iterable(rows)), odd
        counts = np.fromiter(map(str.count, lines, repeat(separator)), np.intp, len(lines))
        odd = {
            at: lines[at].split(separator) for at in np.flatnonzero(counts != width - 1).tolist()
        } | odd
        if odd:
            lines = lines.copy()
            for at in odd:
                lines[at] = separator * (width - 1)
            text = separator.join(lines)
        return text.split(separator), odd

    def _stand_out(self, cells: list[str], odd: Odd, named: int, width: int) -> Odd:
        """Adds the lines that begin as no row of data does, or have cells past the last name."""
        firsts, found = cells[::width], list[int]()
        if not self._signs.isdisjoint(firsts) or "#" in "".join(firsts):
            found = [
                at for at, first in enumerate(firsts) if first in self._signs or first[0] == "#"
            ]
        for spare in range(named, width):
            found += compress(range(len(firsts)), cells[spare::width])
        return {at: cells[at * width : (at + 1) * width] for at in found} | odd

    def _judge(self, row: list[str], named: int) -> State | None:
        """None for a line that is no row: an empty one, a comment or a summary."""
        if not (cells := _stripped(row)):
            return None
        if self._is_header(row) or tuple(cells) in self._preamble:
            return State.RESTART
        if cells[0] in self._summaries:
            return None
        if cells[0].startswith("#") and (len(row) != named or not cells[0][1:2].isalnum()):
            return None
        return State.BAD_ROW if len(cells) > named or cells == [ERASED] else State.SOUND

    def _is_header(self, row: list[str]) -> bool:
        names = set(self.names) - {""}
        return 2 * len(names.intersection(_stripped(row))) > len(names)


def _quoted_rows(lines: list[str], separator: str, width: int) -> list[list[str]]:
    """A row for each line. It is empty where a cell runs on, and erased for a stray quote."""
    rows: list[list[str]] = []
    while (start := len(rows)) < len(lines):
        rest = (lines[at] + "\n" for at in range(start, len(lines)))
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            for row in reader:
                if more := start + reader.line_num - len(rows) - 1:
                    if len(row) != width or more > QUOTED_LINES:
                        raise csv.Error
                rows += [row, *repeat(list[str](), more)]
        except csv.Error:
            rows.append([ERASED])
    return rows


def _stripped(row: list[str]) -> list[str]:
    cells = [cell.strip(" \t\ufeff") for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _moved(columns: Sequence[int], old: list[str], new: list[str]) -> list[int]:
    places = {name: at for at, name in enumerate(new)}
    return [places.get(old[at], -1) for at in columns]


def _chunk(
    columns: list[list[str]], line: int, kept: list[bool], states: dict[int, State], is_open: bool
) -> Chunk:
    for at in states:
        for column in columns:
            column[at] = ""
    if all(kept):
        return Chunk(list(columns), np.arange(line, line + len(kept)), states, is_open)
    rows = np.flatnonzero(kept)
    moved = {int(np.searchsorted(rows, at)): state for at, state in states.items() if kept[at]}
    return Chunk([list(compress(column, kept)) for column in columns], rows + line, moved, is_open)
