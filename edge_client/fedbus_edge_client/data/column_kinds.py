"""What a column holds, by a sample of its cells. A name counts only if the values agree."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from fedbus_core.stats.holds import Holds
from fedbus_edge_client.data import counters
from fedbus_edge_client.data.cells.labels import label_key
from fedbus_edge_client.data.cells.names import column_key, is_integer
from fedbus_edge_client.data.cells.numbers import (
    NO_NUMBER,
    MixedUnits,
    Numbers,
    as_list,
    as_text,
    as_texts,
    is_number,
    needs_decimal_comma,
    split_unit,
)
from fedbus_edge_client.data.cells.times import is_time
from fedbus_edge_client.data.formats.columns import ColumnFile

Sample = dict[str, list[str]]  # some cells of each column

SAMPLE_CELLS, SAMPLED_FILES = 200_000, 8
MOST_CATEGORIES = 50  # a column of more texts than this is no feature, unless the user says so
STRAY = 0.01  # among numbers, a word, a fraction or a suffix that is rarer than this is damage
TIME_NAME = re.compile(
    r"_?(time|date|date ?time|ts|millis|epoch|(.* )?time ?stamp)"
    r"( ?\(.*\)| ?\[.*\]| ([mun]?s|sec|min|h|utc))?"
)
TIME_WORD = re.compile(r"time|date|epoch|\b(ts|t|at|created|updated)\b")
UNIX_TIME = re.compile(r"\s*[12]\d{9}(\d{3})*([.,]\d*)?\s*")
CALENDAR_NAME = re.compile(r"(minute|hour|hr|(week)?day|dow|week|month|quarter)( ?of ?\w+)?")
HOURS = list(range(24)), list(range(1, 25))
DAYS_IN_YEAR = 366
_MACHINE = "device|subject|user|serial|unit|machine|engine|node|station|site|host|asset|sensor"
ID_NAME = re.compile(rf"(.* )?(id|uuid)|index|table|row(id)?|unnamed: \d+|({_MACHINE})id")
MACHINE_NAME = re.compile(rf"(.*\.)?({_MACHINE})|\w+ (no|nr|number)\.?")
# Such a column more often holds a speed or a state than the machine's number.
EQUIPMENT_NAME = re.compile(
    r"pump|turbine|turbofan|motor|fan|compressor|inverter|meter|battery|cell|bearing|robot|vehicle"
)
SWITCH_STATES = {"on", "off", "open", "closed", "running", "stopped", "idle", "ok", "fault"}
TOTAL_NAME = re.compile(r"(.* )?(t|record|seq\w*|count(er)?|total|uptime|elapsed|sec\w*|ms)\b.*")


def sample_columns(file: ColumnFile) -> list[list[str]]:
    """The first cells of each column that are not empty, as text."""
    width = len(file.names)
    sample, room = [list[str]() for _ in file.names], max(SAMPLE_CELLS // width, 20)
    for chunk in file.chunks(range(width)):
        for own, cells in zip(sample, chunk.columns, strict=True):
            if len(own) < 100 or room > 0:
                own += filled(as_texts(cells))
        room -= len(chunk.lines)
        # A sensor may start late, so a named column that is still empty is read on.
        if room <= 0 and all(own or not name for own, name in zip(sample, file.names, strict=True)):
            break
    return sample


def sampled(files: list[ColumnFile]) -> list[ColumnFile]:
    """A few files, from the first to the last."""
    places = {(len(files) - 1) * n // (SAMPLED_FILES - 1) for n in range(SAMPLED_FILES)}
    return [files[at] for at in sorted(places)]


def repeats(cells: list[str]) -> bool:
    """Whether a column of text has a few values, and is no free text."""
    return 2 * sum(count for count in Counter(cells).values() if count > 2) > len(cells)


def hashed_cells(
    file: ColumnFile, names: list[str], spelling: Callable[[str], str] = str.strip
) -> NDArray[np.int64]:
    """For each named column, a number for every row: the same for the same text, 0 for none."""
    parts = [
        np.array([[hash(spelling(as_text(c))) for c in as_list(own)] for own in chunk.columns])
        for chunk in file.chunks(file.columns(names))
    ]
    return np.concatenate(parts, axis=1)


def filled(cells: Iterable[str]) -> list[str]:
    return [cell for cell in cells if cell.strip().lower() not in NO_NUMBER]


def holds(name: str, cells: list[str]) -> Holds:
    key, some = column_key(name), _some(cells)
    if not cells:
        return Holds.NOTHING
    if TIME_NAME.fullmatch(key) or sum(map(is_time, some)) > counters.MOSTLY * len(some):
        return Holds.TIMES
    if not key:
        return Holds.IDS  # the index that pandas and R write
    if is_text(cells):
        is_machine = MACHINE_NAME.fullmatch(key) and not {*map(label_key, some)} <= SWITCH_STATES
        return Holds.IDS if is_machine or ID_NAME.fullmatch(key) else Holds.TEXT
    values = as_numbers(cells)
    if sum(bool(UNIX_TIME.fullmatch(cell)) for cell in some) > counters.MOSTLY * len(some):
        if TIME_WORD.search(key) or counters.is_mostly_in_order(values):
            return Holds.TIMES
    is_whole = 2 * sum(is_integer(label_key(cell)) for cell in some) > len(some)
    return _kind_of_numbers(key, values, is_whole) if len(values) else Holds.NUMBERS


def is_text(cells: list[str]) -> bool:
    """A column with a few stray words still holds numbers, and the reader skips those rows."""
    some = _some(cells)
    return 2 * sum(map(is_number, some)) < len(some) or have_suffixes(Counter(cells))


def have_suffixes(rows: Mapping[str, int]) -> bool:
    """Whether these are a few labels such as 1A, 1B and 2A, and no numbers with a unit.

    `rows` gives the number of rows for each value.
    """
    total = sum(rows.values())
    if len(rows) > min(MOST_CATEGORIES, total // 3):
        return False
    suffixes = Counter[str]()
    for cell, count in rows.items():
        if is_number(cell) and label_key(cell) != "0":  # zero is often written without its unit
            suffixes[split_unit(cell)[1]] += count
    return sum(count > max(STRAY * total, 1) for count in suffixes.values()) > 1


def as_numbers(cells: list[str]) -> counters.Values:
    """The cells that are numbers, as far as a sample tells the decimal mark."""
    has_commas = any(map(needs_decimal_comma, _some(cells)))
    try:
        values, _ = Numbers(lambda: "," if has_commas else ".").read(cells)
    except MixedUnits:  # the reader says so, if the column is used
        return np.empty(0)
    return values[np.isfinite(values)]


def _some(cells: list[str]) -> list[str]:
    return cells[:: len(cells) // 50 + 1]


def _kind_of_numbers(key: str, values: counters.Values, is_whole: bool) -> Holds:
    if is_whole:
        if ID_NAME.fullmatch(key) or (
            MACHINE_NAME.fullmatch(key) and counters.could_be_ids(values)
        ):
            return Holds.IDS
        if EQUIPMENT_NAME.fullmatch(key) and 0 < values.min() < values.max():
            if counters.come_in_blocks(values):
                return Holds.IDS
        if _is_calendar(key, values):
            return Holds.NUMBERS
    if counters.runs_one_way(values):
        return Holds.TIMES if counters.is_clock(values) else Holds.COUNTER
    if is_whole and counters.counts_rows(values):
        return Holds.COUNTER
    if TOTAL_NAME.fullmatch(key) and len(values) >= counters.FEWEST_ROWS:
        if np.mean(np.diff(values) > 0) >= counters.MOSTLY:
            return Holds.COUNTER
    return Holds.IDS if is_whole and counters.are_ids(values) else Holds.NUMBERS


def _is_calendar(key: str, values: counters.Values) -> bool:
    """Whether it is a place in the day, the week or the year, which comes round again in use."""
    if counters.rising_share(values) in (0, 1) and counters.runs_one_way(values):
        return False
    is_named = CALENDAR_NAME.fullmatch(key) and 0 <= values.min() <= values.max() <= DAYS_IN_YEAR
    return bool(is_named) or np.unique(values).tolist() in HOURS
