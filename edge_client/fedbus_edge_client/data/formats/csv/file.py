"""A CSV file as loggers and people write it.

A block of lines is split into cells at once. Only the lines that stand out are looked at singly.
"""

from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np

from fedbus_core.errors import DeviceError
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.cells.names import listed
from fedbus_edge_client.data.formats.columns import Chunk, ColumnFile
from fedbus_edge_client.data.formats.csv.block import Block, whole_lines
from fedbus_edge_client.data.formats.csv.cut_numbers import cut_numbers, may_grow
from fedbus_edge_client.data.formats.csv.layout import HEADER_LINES, find_layout, is_word, stripped
from fedbus_edge_client.data.formats.text import BLOCK, ERASED, GLANCE, TextFile
from fedbus_edge_client.data.table import State

_SUMS = "total", "totals", "subtotal", "grand total", "sum", "summe", "gesamt", "average", "mean"
_CASES = str.lower, str.upper, str.title, str.capitalize
SUMMARIES = {case(word) + colon for word in _SUMS for case in _CASES for colon in ("", ":")}

# The lines of a block that are not sound. None marks one that is no row: empty, or a comment.
Verdicts = dict[int, State | None]


class CsvFile(ColumnFile):
    """One CSV file. `is_live` says that it has been seen to grow."""

    def __init__(self, text: TextFile, settings: DataSettings, is_live: bool = False) -> None:
        self.path, self._text, self._is_live = text.path, text, is_live
        layout = find_layout(text.head(HEADER_LINES), settings.file_columns, settings.columns)
        self._layout, self.names, self.separator = layout, layout.names, layout.dialect.separator
        if layout.data and not layout.has_header and not (layout.names and layout.fits):
            raise DeviceError(
                "no_header",
                f"{self.path} has no header, and lines of {layout.width} cells: "
                f"{listed(layout.data[0])}. "
                "Name each with `fedbus init --columns A,B,C`, or with columns under [data].",
            )
        self._width = max(layout.width, len(self.names))
        self._mixed = settings.values_from
        self._words = set(filter(is_word, self.names))
        self._preamble = {tuple(stripped(row)) for row in layout.preamble}
        # In a column of times or ids, `Total` marks a summary row. Among words it may be data.
        has_figures = layout.data and any(map(str.isdigit, layout.data[0][0]))
        self._summaries = SUMMARIES if has_figures else set()
        firsts = {"", *self.names, *(row[0] for row in layout.preamble)}
        # The first cells that make a line stand out.
        self._signs = firsts | self._summaries | {"\N{BYTE ORDER MARK}" + own for own in firsts}

    def names_may_be_data(self) -> bool:
        return self._layout.header_may_be_data()

    def glance(self, columns: Sequence[int]) -> Iterator[Chunk]:
        return self.chunks(columns, GLANCE)

    def chunks(self, columns: Sequence[int], first_block: int = BLOCK) -> Iterator[Chunk]:
        names, width = self.names, self._width
        wanted, above = [names[at] for at in columns], list[str]()
        places: Sequence[int | None] = columns
        for line, lines, ended in self._blocks(first_block):
            while lines:
                block = Block(lines, self.separator, width)
                verdicts, count, header = self._judge(block, names, wanted)
                cells = [[""] * count if at is None else block.column(at, count) for at in places]
                for at, column in zip(places, cells, strict=True):
                    if at is not None and names[at] == self._mixed:
                        continue  # one sensor's short number is not another's long one, cut
                    # A power cut can shorten only the number that ends a line.
                    ends = [row for row, own in block.odd.items() if len(own) - 1 == at]
                    cut = cut_numbers(column, None if at == width - 1 else ends)
                    verdicts |= dict.fromkeys(cut, State.BAD_ROW)
                if not ended:
                    *before, last = block.row(0) or [""]
                    if verdicts or (len(before) in places and may_grow(last, above, self._is_live)):
                        return
                above = block.column(width - 1)[-100:]
                if chunk := _chunk(cells, line, count, verdicts, is_open=not ended):
                    yield chunk
                if header:
                    names, width = header, len(header)
                    places = [names.index(name) if name in names else None for name in wanted]
                line, lines = line + count, lines[count:]

    def _blocks(self, first_block: int) -> Iterator[tuple[int, list[str], bool]]:
        """The lines of data in blocks, each with its first number and whether it is ended."""
        line, held = 1, list[str]()
        for lines, ended in self._text.blocks(first_block):
            skipped = min(len(lines), max(0, len(self._layout.preamble) + 1 - line))
            line, lines = line + skipped, lines[skipped:]
            if self.separator == " ":
                lines = list(map(self._layout.dialect.tidy, lines))
            if not ended:
                yield line, held, True
                yield line + len(held), lines, False
                return
            whole = whole_lines(lines := held + lines, self.separator, self._width)
            lines, held = lines[:whole], lines[whole:]
            yield line, lines, True
            line += len(lines)
        yield line, held, True

    def _judge(
        self, block: Block, names: list[str], wanted: list[str]
    ) -> tuple[Verdicts, int, list[str] | None]:
        """The verdicts, and how many lines were judged: all, or those up to a new header."""
        firsts, suspects = block.column(0), set(block.odd)
        if not self._signs.isdisjoint(firsts) or "#" in "".join(firsts):
            suspects |= {at for at, own in enumerate(firsts) if own in self._signs or own[0] == "#"}
        for spare in range(len(names), block.width):
            suspects.update(compress(range(len(firsts)), block.column(spare)))
        verdicts: Verdicts = {}
        for at in sorted(suspects):
            row = block.row(at)
            cells = stripped(row)
            state = self._state(cells, len(row), named=len(names))
            if state == State.SOUND:
                block.put(at, row)
                continue
            block.put(at, [])
            verdicts[at] = state
            if state == State.RESTART and _is_new_header(cells, names, wanted, self._words):
                return verdicts, at + 1, cells
        return verdicts, len(firsts), None

    def _state(self, cells: list[str], width: int, *, named: int) -> State | None:
        """`width` also counts the empty cells at the row's end, which `cells` lacks."""
        if not cells or cells[0] in self._summaries:
            return None
        if tuple(cells) in self._preamble:
            return State.RESTART
        if cells[0].startswith("#") and not (width == named and cells[0][1:2].isalnum()):
            return None
        if _has_most(cells, self._words):  # with figures, it follows a line that was cut
            return State.RESTART if all(map(is_word, filter(None, cells))) else State.BAD_ROW
        if self.separator == " " and width < named:
            return State.BAD_ROW  # spaces do not show which cell is the empty one
        return State.BAD_ROW if len(cells) > named or cells == [ERASED] else State.SOUND


def _has_most(cells: list[str], words: set[str]) -> bool:
    return 2 * len(words.intersection(cells)) > len(words)


def _is_new_header(cells: list[str], names: list[str], wanted: list[str], words: set[str]) -> bool:
    """Whether the logger's columns have changed, and this is not the old header with damage."""
    if cells == names or not _has_most(cells, words):
        return False
    return set(wanted) <= set(cells) or (
        len(cells) != len(names) and cells[-len(names) :][1:] != names[1:]
    )


def _chunk(
    columns: list[list[str]], line: int, count: int, verdicts: Verdicts, *, is_open: bool
) -> Chunk | None:
    kept = np.ones(count, np.bool_)
    for at, state in verdicts.items():
        kept[at] = state is not None
        for column in columns:
            column[at] = ""
    if not len(rows := np.flatnonzero(kept)):
        return None
    if len(rows) < count:
        columns = [list(compress(column, kept.tolist())) for column in columns]
    states = {int(np.searchsorted(rows, at)): state for at, state in verdicts.items() if state}
    return Chunk(list(columns), rows + line, states, is_open)
