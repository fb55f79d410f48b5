"""Cells that hold numbers, as people write them: with decimal commas, groups or a unit."""

import math
import re
import struct
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import SchemaValidator, core_schema

from fedbus_core.errors import DeviceError
from fedbus_edge_client.data.cells.names import folded, quoted

# Some cells of one column: text, or the numbers and None of a format that has types.
Cells = Sequence[Any] | NDArray[Any]

NO_LABEL = frozenset(["", "na", "n/a", "#n/a", "nan", "null"])
# "none" and "-" may well be classes, so they stand only for a missing number.
NO_NUMBER = NO_LABEL | {"none", "-", "--", "---", "\N{EN DASH}", "\N{EM DASH}", "?"}
NO_NUMBER |= {"unavailable", "unknown", "undefined"}
TRUTH = {"false": 0.0, "true": 1.0}
GROUPERS = " '\N{RIGHT SINGLE QUOTATION MARK}"

_NUMBER = {
    mark: re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}([{other}{GROUPERS}]\d{{3}})+)([{mark}]\d*)?(e[+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_USUAL = re.compile(r"-?[0-9]+(\.[0-9]+)?")  # most numbers, which need no closer look
_PLAIN = {mark: str.maketrans(mark, ".", other + GROUPERS) for mark, other in (".,", ",.")}
_WITH_UNIT = re.compile(r"(.{0,30}\d)\s?((?:[%‰°;\ufffd]|[^\W\d_])[^\s\d.,:]{0,7}(?:/\w{1,3})?)")
_JOINER = "\x1f"
FEW_UNITS = 3  # cells in another unit that may be damage. With more, the column mixes units
COUNTED_UNITS = 1000
UNIT_CELLS = 9  # the first of a column, which decide its unit


def _reader(*, strict: bool) -> Callable[[Sequence[Any]], list[float]]:
    """Reads plain numbers in compiled code, and gives NaN for any other cell."""
    plain = core_schema.float_schema(strict=strict)
    or_nan = core_schema.with_default_schema(plain, default=math.nan, on_error="default")
    return SchemaValidator(core_schema.list_schema(or_nan)).validate_python


plain_numbers, _read_typed = _reader(strict=False), _reader(strict=True)


def as_list(cells: Cells) -> Sequence[Any]:
    return cells.tolist() if isinstance(cells, np.ndarray) else cells


def as_text(cell: Any) -> str:
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    return "" if cell is None else str(cell).lower() if isinstance(cell, bool) else str(cell)


def as_texts(cells: Cells) -> Sequence[str]:
    """`as_text` of each. Most columns are text already, which is quicker to see than to convert."""
    cells = as_list(cells)
    return cells if set(map(type, cells)) == {str} else list(map(as_text, cells))


def number(cell: str, mark: str) -> float:
    """The number, with `mark` as the decimal mark. NaN for an empty cell; else `ValueError`."""
    if ("," if mark == "." else ".") not in cell and "_" not in cell:
        with suppress(ValueError):
            return float(cell.replace(",", "."))
    text = folded(cell).replace("\N{MINUS SIGN}", "-")
    if text in NO_NUMBER:
        return math.nan
    if text in TRUTH:
        return TRUTH[text]
    if negative := re.fullmatch(r"\(([\d.,' ]+)\)|([\d.,' ]+)-", text):  # as accountants write
        text = f"-{negative[1] or negative[2]}"
    if not _NUMBER[mark].fullmatch(text):
        raise ValueError(cell)
    return float(text.translate(_PLAIN[mark]))


def readings(cell: str) -> dict[str, float]:
    """The cell's value for each decimal mark under which it is a valid number."""
    found = {}
    for mark in ".,":
        with suppress(ValueError):
            found[mark] = number(cell, mark)
    return found


def split_unit(cell: str) -> tuple[str, str]:
    """`23.8` and `°C` for `23.8 °C`. The unit is empty if the cell is no number with a unit."""
    match = _WITH_UNIT.fullmatch(cell.strip())
    return (match[1], match[2]) if match and readings(match[1]) else (cell, "")


def is_number(cell: str) -> bool:
    return bool(_USUAL.fullmatch(cell) or readings(split_unit(cell)[0]))


def needs_decimal_comma(cell: str) -> bool:
    return not _USUAL.fullmatch(cell) and [*readings(split_unit(cell)[0])] == [","]


class MixedUnits(Exception):
    """A column changes its unit, as from 900 W to 1.1 kW, or from 950 to 2.1 K."""

    def error(self, path: Path, column: str) -> DeviceError:
        return DeviceError(
            "mixed_units",
            f"{path} gives {quoted(column)} with both {self}. Export plain numbers, in one unit.",
        )


class Numbers:
    """Reads one column's numbers. A unit may follow them, if it is the same all through."""

    def __init__(self, find_mark: Callable[[], str], missing: Sequence[float | str] = ()) -> None:
        """`find_mark` gives the file's decimal mark. It is asked only once a cell has one."""
        self._find_mark, self._mark = find_mark, ""
        self._empty = {"", *(folded(code) for code in missing if isinstance(code, str))}
        # These numbers mean the same with any unit, or with none.
        self._unitless = [0, *(code for code in missing if not isinstance(code, str))]
        self._unit: str | None = None  # None until the column has a value
        self._other_units = Counter[str]()

    def read(self, cells: Cells) -> tuple[NDArray[np.float64], list[int]]:
        """The values, with NaN for an empty cell, and the cells that hold no number."""
        if isinstance(cells, np.ndarray):
            return cells.astype(np.float64), []
        values = np.frombuffer(bytearray(struct.pack(f"{len(cells)}d", *self._plain(cells))))
        if self._unit is None and self._need_unit(values).any():
            self._unit = ""  # a format with types gave them as numbers
        bad = []
        for at in np.flatnonzero(np.isnan(values)).tolist():
            if (cell := cells[at]) not in ("", None):
                try:
                    values[at] = self._one(cell)
                except ValueError:
                    bad.append(at)
        if self._unit:
            for at in self._without_unit(cells, values):
                self._count_other_unit("")
                values[at] = math.nan
                bad.append(at)
        return values, bad

    def complaint(self, cell: str) -> str:
        if self._unit and readings(cell):
            return f"lacks the column's unit, {quoted(self._unit)}."
        if readings(cell):
            return f"does not go with the file's decimal mark, {self._mark!r}."
        return (
            "is not a number. Under [data], list it as missing, or the column's labels as classes "
            "or categories, or leave the column out."
        )

    def _plain(self, cells: Sequence[Any]) -> list[float]:
        try:
            written = text = _JOINER.join(cells)
        except TypeError:
            return _read_typed(cells)
        if not self._mark and ("." in text or "," in text):
            self._mark = self._find_mark()
        if self._unit is None:
            self._find_unit(cells)
        if self._unit:
            text = f"{text}{_JOINER}".replace(self._unit + _JOINER, _JOINER)[:-1]
        if self._mark == ",":
            text = text.replace(".", "?").replace(",", ".")
        text = text.replace("_", "?")  # the library would read 9_80 as 980
        plain = cells if text is written else text.split(_JOINER)
        return plain_numbers(plain if len(plain) == len(cells) else [""] * len(cells))

    def _find_unit(self, cells: Sequence[Any]) -> None:
        """The commonest unit, unless most of the first numbers have none."""
        units = []
        for cell in filter(None, cells):
            if isinstance(cell, str) and any(map(str.isdigit, cell[:40])):
                units.append(split_unit(cell)[1])
                if len(units) == UNIT_CELLS or units == ["", ""]:
                    break
        if units:
            self._unit = max(units, key=units.count) if 2 * units.count("") < len(units) else ""

    def _one(self, cell: Any) -> float:
        if isinstance(cell, bool):
            return float(cell)
        if self._unit is None:
            self._find_unit([cell])
        text, unit = split_unit(as_text(cell)) if self._unit else (as_text(cell), "")
        if folded(text) in self._empty:
            return math.nan
        if unit not in ("", self._unit):
            self._count_other_unit(unit)
            raise ValueError(cell)
        if not self._mark and ("." in text or "," in text):
            self._mark = self._find_mark()
        try:
            return number(text, self._mark or ".")
        except ValueError:
            if not self._unit and (unit := split_unit(text)[1]):
                self._count_other_unit(unit)
            raise

    def _need_unit(self, values: NDArray[np.float64]) -> NDArray[np.bool_]:
        return np.asarray(np.isfinite(values) & ~np.isin(values, self._unitless))

    def _without_unit(self, cells: Sequence[Any], values: NDArray[np.float64]) -> list[int]:
        """The cells that hold a bare number, in a column that has a unit."""
        unit, numbers = self._unit or "", np.flatnonzero(self._need_unit(values)).tolist()
        return [at for at in numbers if not str(cells[at]).rstrip().endswith(unit)]

    def _count_other_unit(self, unit: str) -> None:
        """Raises once it is clear that the cell is no damage. An empty `unit` stands for none."""
        own = self._unit or ""
        if len(self._other_units) >= COUNTED_UNITS:  # or live garbage could fill the memory
            self._other_units.clear()
        self._other_units[unit] += 1
        differs_in_prefix = own and unit and (unit[1:] or unit) in (own, own[1:])
        if differs_in_prefix or self._other_units[unit] > FEW_UNITS:
            raise MixedUnits(" and ".join(quoted(u) if u else "no unit" for u in (own, unit)))
