"""Finds a CSV file's separator and header among its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fedbus_edge_client.data.cells.names import column_key
from fedbus_edge_client.data.cells.numbers import NO_NUMBER, TRUTH

SEPARATORS = "\t;|, "  # where several fit as well, the first. A space stands for any run of them
HEADER_LINES = 100
_FIGURE = re.compile(r"[-+\N{MINUS SIGN}]?[.,]?\d")
_DATE_THEN_TIME = re.compile(r"(?<=\d[-/.]\d\d) (?=\d\d?:\d\d)|(?<=[/.]\d{4}) (?=\d\d?:\d\d)")


@dataclass(frozen=True)
class Layout:
    """How a file's lines are laid out."""

    separator: str
    names: list[str]  # none if the file has no header
    width: int  # the cells in a usual line
    preamble: list[list[str]]  # the cells of each line above the data: title, header, units
    joins_times: bool = False  # "2026-01-31 14:05" is one cell, though spaces separate cells


def tidy(line: str, separator: str, joins_times: bool = False) -> str:
    """Where spaces separate the cells, leaves one between each two."""
    if separator != " ":
        return line
    line = " ".join(line.split())
    return _DATE_THEN_TIME.sub("T", line) if joins_times else line


def split(line: str, separator: str) -> list[str]:
    if '"' in line and len(line) < csv.field_size_limit():
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return line.split(separator)


def find_layout(head: list[str], wanted: Sequence[str], given: Sequence[str] | None) -> Layout:
    """`wanted` are the names that the job reads, and `given` those for a file with no header."""
    keys, text = set(map(column_key, wanted)), "".join(head)
    best: tuple[tuple[int, ...], Layout] | None = None
    for separator in SEPARATORS:
        if separator == " " and best and best[1].names and best[1].width > 1:
            break
        if separator in text or separator == ",":
            for joins_times in (False, True)[: 1 + (separator == " ")]:
                found = _layout(head, separator, joins_times, keys, given)
                best = found if best is None or found[0] > best[0] else best
    assert best
    return best[1]


def _layout(
    head: list[str], separator: str, joins_times: bool, keys: set[str], given: Sequence[str] | None
) -> tuple[tuple[int, ...], Layout]:
    """The layout under this separator, and a score of how well it fits."""
    lines = [tidy(line, separator, joins_times) for line in head]
    if separator == " ":
        lines = [line.removeprefix("# ") for line in lines]  # as numpy.savetxt writes a header
    rows = [split(line, separator) for line in lines]
    filled = [at for at, row in enumerate(rows) if "".join(row).strip()]
    below = [rows[at] for at in filled[len(filled) // 2 :]]
    width = Counter(map(len, below)).most_common(1)[0][0] if below else 0
    body = [row for row in below if len(row) == width][-5:]
    figures = [at for at in range(width) if 2 * _figures(row[at] for row in body) > len(body)]
    used = max((len(_names(row)) for row in body), default=0)

    best, header, run = (0, False, False, False), None, 0
    for at in filled:
        names = _names(rows[at])
        if len(names) == used - 1 and lines[at][0] == lines[filled[-1]][0] == '"':
            names = ["", *names]  # R gives the rows' own names no heading
        over, words = _cells(names, figures), set(filter(_is_word, names))
        hits = len(keys.intersection(map(column_key, words))) if keys else 0
        # A header has words where the data has figures, or else a name that the job knows.
        is_named = sum(map(_is_word, over)) >= max(_figures(over), 1) or not figures
        if hits and not is_named and best[1] and hits < max(len(keys), 2):
            hits = 0  # the name stands in the data, as in a log with one reading on each line
        is_numbered = width > 1 and names == [str(number) for number in range(width)]
        fits = len(names) >= used
        if (fits and is_named and not given) or is_numbered or hits >= (2 if given else 1):
            # A title repeats one word, or is padded to the header's width.
            is_full = len(names) <= width + 1 and 3 * len(set(names) - {""}) >= 2 * len(names)
            score = hits, fits, not lines[at].startswith("#"), is_full
            if header is None or hits > best[0] or (score > best and not run):
                best, header = score, (at, names)
        run = run + 1 if len(rows[at]) == width and _figures(over) == len(figures) > 0 else 0
        if best[0] == len(keys) > 1 or (run >= 3 and (best[0] or best[1] or not keys)):
            break  # this is the header, or the data has begun

    start, names = (header[0] + 1, header[1]) if header else (0, list(given or ()))
    for at in [at for at in filled if at >= start][: 3 if header else HEADER_LINES]:
        over = _cells(rows[at], figures)
        is_units = len(rows[at]) >= used and sum(map(_is_word, over)) > _figures(over) * 2
        if not is_units and (header or len(rows[at]) == width):
            break
        start = at + 1
    layout = Layout(separator, names, max(width, len(names)), rows[:start], joins_times)
    fits = len(names) in (used, width) or best[1]
    return (best[0], fits and min(len(names), width) > 1, len(names) == width, width > 1), layout


def _cells(row: list[str], columns: list[int]) -> list[str]:
    return [row[at] for at in columns if at < len(row)]


def _names(row: list[str]) -> list[str]:
    names = [cell.strip() for cell in row]
    while names and not names[-1]:
        names.pop()
    return names


def _figures(cells: Iterable[str]) -> int:
    """How many of the cells begin as a number or a time does."""
    return sum(_FIGURE.match(cell.strip()) is not None for cell in cells)


def _is_word(cell: str) -> bool:
    text = cell.strip().lower()
    return text not in NO_NUMBER and text not in TRUTH and not _FIGURE.match(text)
