"""What the text of one cell means: a number, a label, or nothing."""

import math
import re
import unicodedata
from collections.abc import Sequence

NO_LABEL = frozenset(["", "na", "n/a", "#n/a", "nan", "null"])
# "none" and "-" may well be classes, so they stand only for a missing number.
NO_NUMBER = NO_LABEL | {"none", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "?"}
TRUTH = {"false": 0.0, "true": 1.0}

_GROUPERS = " '\N{RIGHT SINGLE QUOTATION MARK}"
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}([{other}{_GROUPERS}]\d{{3}})+)([{mark}]\d*)?(e[+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_PLAIN = {
    mark: str.maketrans(mark, ".", other + _GROUPERS) for mark, other in ((".", ","), (",", "."))
}


def folded(text: str) -> str:
    """The text with case, spacing and Unicode forms normalised, for comparing."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def number(cell: str, mark: str) -> float:
    """The number, with `mark` as the decimal mark. NaN for an empty cell; else `ValueError`."""
    if ("," if mark == "." else ".") not in cell and "_" not in cell:
        try:
            return float(cell.replace(",", "."))
        except ValueError:
            pass
    text = folded(cell).replace("\N{MINUS SIGN}", "-")
    if text in NO_NUMBER:
        return math.nan
    if text in TRUTH:
        return TRUTH[text]
    if not _NUMBER[mark].fullmatch(text):
        raise ValueError(cell)
    return float(text.translate(_PLAIN[mark]))


def readings(cell: str) -> dict[str, float]:
    """The cell's value for each decimal mark under which it is a valid number."""
    found = {}
    for mark in ".,":
        try:
            found[mark] = number(cell, mark)
        except ValueError:
            continue
    return found


def label_key(label: str) -> str:
    """The same for all spellings of a label: `OK`, `ok` and `Ok.`, or `1`, `01` and `1.0`."""
    text = folded(label)
    text = text.removesuffix(".") or text
    if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}([{_GROUPERS}]\d{{3}})+", text):
        text = text.translate(_PLAIN["."])
    if whole := re.fullmatch(r"([+-]?\d{1,18})(,0{1,2}|\.0+)?", text):
        return str(int(whole[1]))
    if re.fullmatch(r"[+-]?\d[.,]\d+e\+0\d", text):  # as numpy.savetxt writes labels
        value = float(text.replace(",", "."))
        return str(int(value)) if value.is_integer() else text
    return text


class Labels(dict[str, float]):
    """Maps a label, in any spelling, to its index among the classes, and an empty cell to NaN."""

    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__({label: float(place) for place, label in enumerate(classes)})
        self.classes = classes
        self._keys = [label_key(label) for label in classes]

    def __missing__(self, label: str) -> float:
        key = label_key(label)
        if label.strip() in self.classes:
            self[label] = self.classes.index(label.strip())
        elif self._keys.count(key) == 1:
            self[label] = self._keys.index(key)
        elif key in NO_LABEL:
            self[label] = math.nan
        elif key in TRUTH and (digit := f"{TRUTH[key]:.0f}") in self._keys:
            self[label] = self._keys.index(digit)
        else:
            raise ValueError(label)
        return self[label]

    def begins_another(self, label: str) -> bool:
        key = label_key(label)
        return any(other != key and other.startswith(key) for other in self._keys)


def quoted(text: str) -> str:
    """For a message: short, on one line, and with no control characters."""
    return repr(text if len(text) <= 40 else text[:40] + "...")


def listed(names: Sequence[str]) -> str:
    return ", ".join(map(quoted, names[:12])) + (", ..." if len(names) > 12 else "")
