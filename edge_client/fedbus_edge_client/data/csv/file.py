"""A CSV file as people save it: finds its header and its delimiter, and reads its rows."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path

from fedbus_core.errors import DeviceError
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.csv.cells import folded, listed, quoted, readings

CSV_ENDINGS = (".csv", ".tsv")
DELIMITERS = ",;\t|"
HEADER_LINES = 100  # the header stands within this many lines
HEADER_START = 2**18  # and begins within this many characters
LINE_LENGTH = 2**22  # characters
SUMMARY = re.compile(r'"?((sub|grand )?totals?|sum|summe|gesamt|average|mean):?"?[,;\t|]', re.I)
UNREADABLE = "\N{REPLACEMENT CHARACTER}"
SAVE_AS_UTF8 = "The file is not UTF-8 text; save it as 'CSV UTF-8'."

Row = tuple[int, list[str]]  # a line's number and its cells


def column_key(name: str) -> str:
    """The same for `Oil Temp`, `oil_temp` and ` OIL-TEMP`."""
    return re.sub(r"(?<=\w)[ _-]+(?=\w)", " ", folded(name).removeprefix("#").strip())


def known_names(settings: DataSettings) -> list[str]:
    return [name for name in (settings.target, *(settings.features or ())) if name]


class CsvFile:
    """One CSV file, with its encoding, delimiter and header worked out.

    `wanted` are the column names that the job knows. They help to tell the header from a title.
    """

    def __init__(self, path: Path, wanted: Sequence[str] = ()) -> None:
        self.path = path
        self.header_line = 0
        self._may_sum_up = False
        with path.open("rb") as file:
            self._encoding = json.detect_encoding(file.read(4))
        with self.lines() as lines:
            head = _head(lines)
        self.delimiter, self.header_line, self.names = _find_header(head, wanted)
        # A logger has just made the file, and may be halfway through the header.
        self.is_new = not any(line.endswith("\n") and line.strip() for line in head)
        self._keys = [column_key(name) for name in self.names]
        self._first_name = self.names[0] if self.names else None
        # In a column of times or ids, `Total` marks a summary row. Among words it may be data.
        top = next((line for line in head[self.header_line :] if line.strip()), "")
        self._may_sum_up = re.search(r"\d", top.partition(self.delimiter)[0]) is not None and {
            *self._keys[:1]
        }.isdisjoint(map(column_key, wanted))

    @contextmanager
    def lines(self) -> Iterator[Iterator[str]]:
        """The lines below the header. A summary row, such as `Total`, becomes a blank line."""
        # Bytes of another encoding do no harm in a column that the job does not read.
        with self.path.open(encoding=self._encoding, errors="replace") as file:
            lines = self._whole(iter(partial(file.readline, LINE_LENGTH), ""))
            if self._may_sum_up:
                lines = ("\n" if SUMMARY.match(line) else line for line in lines)
            yield islice(lines, self.header_line, None)

    def _whole(self, lines: Iterator[str]) -> Iterator[str]:
        for line in lines:
            if line[-1] == "\n":
                yield line
            elif len(line) < LINE_LENGTH:
                yield line
                return  # what a logger adds from here on would look like a line of its own
            else:
                raise DeviceError(
                    "bad_file", f"{self.path} has a line of over {LINE_LENGTH:,} characters."
                )

    def ends_its_last_line(self) -> bool:
        with self.lines() as lines:
            return all(line.endswith("\n") for line in lines)

    def rows(self) -> Iterator[Row]:
        """The rows that hold something, without repeats of the header."""
        with self.lines() as lines:
            for line, cells in self.parse(lines, self.header_line):
                if cells and not self.is_header(cells):
                    yield line, cells

    def parse(self, lines: Iterable[str], after: int) -> Iterator[Row]:
        """Yields each row's last line number and its cells, padded to the header's width.

        A blank line or a comment has no cells. `after` is the number of the line before `lines`.
        """
        width, last, ended = len(self.names), after, True

        def watched() -> Iterator[str]:
            nonlocal ended
            for text in lines:
                ended = text.endswith("\n")
                yield text

        reader = csv.reader(watched(), delimiter=self.delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                last = after + reader.line_num
                text = "".join(cells).strip()
                if not text or (text[0] == "#" and len(cells) != width):
                    cells = []
                elif not width:
                    raise DeviceError(
                        "missing_column",
                        f"{self.path} has no header. Add a first line that names the columns.",
                    )
                elif len(cells) != width:
                    if "".join(cells[width:]).strip():
                        raise DeviceError(
                            "bad_row",
                            f"{self.place(last)} has {len(cells)} cells under {width} names. "
                            f"Mend the line, and quote any cell that holds {self.delimiter!r}.",
                        )
                    cells = (cells + [""] * width)[:width]
                yield last, cells
        except csv.Error as error:
            if ended or after + reader.line_num > last + 1:  # else it is still being written
                text = f"{self.place(last + 1)}: {error}. Check the quotes on that line."
                raise DeviceError("bad_row", text) from None

    def is_header(self, cells: list[str]) -> bool:
        """Whether a row repeats the header, as happens when a logger restarts."""
        first = cells[0].lstrip("\N{BYTE ORDER MARK}").strip()
        return first == self._first_name and [c.strip() for c in cells[1:]] == self.names[1:]

    def columns(self, names: Iterable[str]) -> list[int]:
        exact: dict[str, list[int]] = {}
        alike: dict[str, list[int]] = {}
        for at, (name, key) in enumerate(zip(self.names, self._keys, strict=True)):
            exact.setdefault(name, []).append(at)
            alike.setdefault(key, []).append(at)
        columns: dict[int, str] = {}
        for name in names:
            found = exact.get(name) or alike.get(column_key(name))
            if not found:
                cure = "Mend the header, or the name in the job."
                if UNREADABLE in "".join(self.names):
                    cure = SAVE_AS_UTF8
                raise DeviceError(
                    "missing_column",
                    f"{self.path} has no column {quoted(name)}; line {self.header_line or 1} "
                    f"names {listed(self.names) or 'none'}. {cure}",
                )
            if len(found) > 1:
                raise DeviceError(
                    "repeated_column",
                    f"{self.place(self.header_line)} has {len(found)} columns named "
                    f"{quoted(name)}. Rename all but one.",
                )
            if found[0] in columns:
                raise DeviceError(
                    "repeated_column",
                    f"{self.path} has one column for both {quoted(columns[found[0]])} and "
                    f"{quoted(name)}. Name it once in the job.",
                )
            columns[found[0]] = name
        return list(columns)

    def decimal_mark(self, columns: Sequence[int]) -> str:
        """Decides between "." and "," by the first number that is valid with only one of them."""
        usual = "," if self.delimiter == ";" else "."
        doubt = None
        for line, cells in self.rows():
            for at in columns:
                if "." in (cell := cells[at]) or "," in cell:
                    marks = list(readings(cell))
                    if len(marks) == 1:
                        return marks[0]
                    if marks and usual not in cell:
                        doubt = doubt or f"{self.place(line, at)}: {quoted(cell)}"
                    elif marks and self.delimiter == "," and not doubt:
                        return usual
        if doubt:
            raise DeviceError(
                "ambiguous_number",
                f"{doubt} may hold a decimal mark or a thousands separator. "
                'Set decimal = "." or "," under [data] in the job.',
            )
        return usual

    def place(self, line: int, column: int | None = None) -> str:
        where = f"{self.path}, line {line}"
        return where if column is None else f"{where}, column {quoted(self.names[column])}"


def _head(lines: Iterator[str]) -> list[str]:
    """The lines that may be the header, and one more to compare the last of them with."""
    head, length = [], 0
    for line in islice(lines, HEADER_LINES):
        head.append(line)
        if length > HEADER_START:
            break
        length += len(line)
    return head


def _find_header(head: list[str], wanted: Iterable[str]) -> tuple[str, int, list[str]]:
    """Returns the delimiter, and the header's line number and names.

    The header is the row with the most wanted names. On a tie, a row as wide as the next one wins,
    then the row with the most words, then the first.
    """
    keys = {column_key(name) for name in wanted}
    best, found = (0, False, 0), (",", 0, list[str]())
    for delimiter in DELIMITERS:
        if delimiter != "," and not any(delimiter in line for line in head):
            continue
        reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
        rows: list[Row] = []
        with suppress(csv.Error):  # under the wrong delimiter, one cell may be a long line
            rows.extend((reader.line_num, cells) for cells in reader if "".join(cells).strip())
        for at, (line, cells) in enumerate(rows):
            words = [cell for cell in cells if _is_word(cell)]
            fits = all(len(below) == len(cells) for _, below in rows[at + 1 : at + 2])
            hits = len(keys.intersection(map(column_key, cells))) if keys else 0
            score = hits, fits and len(words) > 1, len(words)
            if score > best:
                best, found = score, (delimiter, line, [cell.strip() for cell in cells])
            if hits and hits == len(keys) and len(words) > 1 and fits:
                return found
            if best[1] and len(words) * 2 < len(cells) == len(found[2]) and line > found[1]:
                break  # the data has begun
    return found


def _is_word(cell: str) -> bool:
    return re.match(r"\W*[^\W\d]", cell) is not None and not readings(cell)
