"""Cells that hold times, as seconds."""

import math
import re
from datetime import UTC, date, datetime
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbus_edge_client.data.cells.numbers import Cells, Numbers, as_list, as_text, is_number

DAY = 86_400
COMPLAINT = "is no time. Write times as 2026-01-31 14:05:00, or as numbers."
_EPOCH = datetime(1970, 1, 1)
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_COMPACT = re.compile(  # as weather services write 2026013114
    r"((?:19|20)\d\d)(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([01]\d|2[0-3])?([0-5]\d)?([0-5]\d)?"
)
_SPELLED = re.compile(
    r"(?:(?:[a-z]{3,9}, )?(\d{1,4}|[a-z]{3,9})[-/. ]+(\d\d?|[a-z]{3,9})[-/., ]+(\d{1,4})(?!\d|:))?"
    r"[t,_ ]*(?:(\d{1,4})[:.](\d\d)(?:[:.](\d\d(?:[.,]\d+)?))?\s?([ap]m)?)?"
    r"(?: ?(?:z|[a-z]{2,4}t|utc)?(?: ?([+-])(\d\d):?(\d\d))?)?"
)


def is_time(cell: str) -> bool:
    """Whether the cell spells a date or a time of day. A count of seconds does not."""
    is_count = is_number(cell) and not _COMPACT.fullmatch(cell.strip())
    return not is_count and not math.isnan(_iso_or_spelled(cell)[0])


class Times:
    """Reads a column of times. Whether 1/3/2026 is in March shows only from the whole column."""

    def __init__(self, numbers: Numbers) -> None:
        self._numbers = numbers
        self._is_numeric: bool | None = None
        self._day_first: list[NDArray[np.float64]] = []
        self._month_first: list[NDArray[np.float64]] = []

    def add(self, cells: Cells) -> None:
        if self._is_numeric is None:
            if first := [text for cell in as_list(cells[:50]) if (text := as_text(cell).strip())]:
                compact = sum(bool(_COMPACT.fullmatch(text)) for text in first)
                is_compact = compact > 0.9 * len(first)
                self._is_numeric = 2 * sum(map(is_number, first)) > len(first) and not is_compact
        if self._is_numeric:
            one = other = _from_unix(self._numbers.read(cells)[0])
        else:
            try:
                one = other = np.array(_iso(as_list(cells)))
            except (ValueError, TypeError):
                both = np.array([_iso_or_spelled(cell) for cell in as_list(cells)])
                one, other = both[:, 1].copy(), both[:, 2].copy()
        self._day_first.append(one)
        self._month_first.append(other)

    def seconds(self) -> NDArray[np.float64]:
        """All times so far, and NaN where a cell holds none."""
        times = np.concatenate([[], *self._day_first])
        if any(a is not b for a, b in zip(self._day_first, self._month_first, strict=True)):
            times = min(times, np.concatenate(self._month_first), key=_unevenness)
        known = np.isfinite(times)
        if not self._is_numeric and ((times[known] >= 0) & (times[known] < DAY)).all():
            times[known] = np.unwrap(times[known], period=DAY)  # times of day, past midnight
        return np.where(known, times, np.nan)


def _iso(cells: Any) -> list[float]:
    if len(cells) and _COMPACT.fullmatch(cells[0]):
        raise ValueError  # the library would take the hour's first digit for a separator
    return [
        (time - _EPOCH).total_seconds() if time.tzinfo is None else time.timestamp()
        for time in map(datetime.fromisoformat, cells)
    ]


def _iso_or_spelled(cell: Any) -> tuple[float, float, float]:
    """Any valid reading of the cell; then that with the day first, and with the month first."""
    text = as_text(cell).strip()
    if compact := _COMPACT.fullmatch(text):
        text = "{}-{}-{}T{}:{}:{}".format(*compact.groups("00"))
    elif re.fullmatch(r"\d{4}-\d\d", text):
        text += "-01"
    try:
        return (_iso([text])[0],) * 3
    except ValueError:
        match = _SPELLED.fullmatch(text.lower()) if len(text) < 64 else None
    if not match or not (match[1] or match[4]):
        return (math.nan,) * 3
    hour, minute, second, half, sign, zone_hours, zone_minutes = match.groups("0")[3:]
    hours = int(hour) if half == "0" else int(hour) % 12 + 12 * (half == "pm")
    clock = hours * 3600 + int(minute) * 60 + float(second.replace(",", "."))
    clock -= (int(zone_hours) * 3600 + int(zone_minutes) * 60) * (-1 if sign == "-" else 1)
    one, other = _midnights(*match.groups()[:3]) if match[1] else (0.0, 0.0)
    return (other if math.isnan(one) else one) + clock, one + clock, other + clock


@lru_cache(maxsize=1024)
def _midnights(first: str, second: str, last: str) -> tuple[float, float]:
    if len(first) == 4 and first.isdigit():
        return (_midnight(first, second, last),) * 2
    return _midnight(last, second, first), _midnight(last, first, second)


def _midnight(year: str, month: str, day: str) -> float:
    if len(year) not in (2, 4):  # such as the version 1.2.3
        return math.nan
    try:
        number = int(month) if month.isdigit() else _MONTHS.index(month[:3]) + 1
        start = date(int(year) + 2000 * (len(year) <= 2), number, int(day))
    except ValueError:
        return math.nan
    return float((start - _EPOCH.date()).days * DAY)


def _unevenness(times: NDArray[np.float64]) -> tuple[int, float]:
    """Read the wrong way round, dates are impossible, or some steps are far longer than others."""
    steps = np.abs(np.diff(times[np.isfinite(times)]))
    return int(np.isnan(times).sum()), float(steps.max(initial=0))


def _from_unix(numbers: NDArray[np.float64]) -> NDArray[np.float64]:
    """Unix times in milli-, micro- or nanoseconds become seconds. Smaller numbers stay."""
    units = np.select([numbers > 1e17, numbers > 1e14, numbers > 1e11], [1e9, 1e6, 1e3], 1)
    return np.asarray(numbers / units)


def spelled(seconds: float) -> str | float:
    """ISO 8601 for a date, in UTC if the file gave a zone. A counter of time stays a number."""
    if not 1e8 < seconds < 1e11:
        return seconds
    return datetime.fromtimestamp(round(seconds, 6), UTC).replace(tzinfo=None).isoformat()
