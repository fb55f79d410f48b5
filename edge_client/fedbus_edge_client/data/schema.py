"""What a file's columns and labels are, for a job that does not say."""

import re
import string
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import StrEnum

import numpy as np

from fedbus_core.errors import DeviceError
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.cells.labels import label_key
from fedbus_edge_client.data.cells.names import (
    NAME_ENCODING,
    UNREADABLE,
    column_key,
    folded,
    is_integer,
    natural_order,
    quoted,
)
from fedbus_edge_client.data.cells.numbers import (
    NO_LABEL,
    NO_NUMBER,
    TRUTH,
    as_list,
    as_text,
    is_number,
    readings,
)
from fedbus_edge_client.data.cells.times import is_time
from fedbus_edge_client.data.formats.columns import ColumnFile

SAMPLE_CELLS = 200_000
MAX_CLASSES = 1000
STRAY = 0.01  # among whole numbers, a word or a fraction that is rarer than this is no label
FEWEST_COUNTED = 10  # rows that show a column to be a counter
TIME_NAME = re.compile(
    r"_?(time|date|date ?time|ts|millis|epoch|(.* )?time ?stamp)( ?\(.*\)| [mun]?s| utc)?"
)
_MACHINE = "device|subject|user|serial|unit|machine|engine|node|station|site|host|asset|sensor"
ID_NAME = re.compile(
    rf"|(.* )?(id|uuid)|index|table|row(id)?|unnamed: \d+|({_MACHINE})(id)?|\w+ (no|nr|number)\.?"
)
TOTAL_NAME = re.compile(r"(.* )?(t|record|seq\w*|count(er)?|total|uptime|elapsed|sec\w*|ms)\b.*")
UNIX_TIME = re.compile(r"\s*[12]\d{9}(\d{3})*([.,]\d*)?\s*")


class Holds(StrEnum):
    """What a column holds. The values complete "it holds"."""

    NUMBERS = "numbers"
    TEXT = "text"
    TIMES = "times"
    IDS = "ids"
    COUNTER = "a counter"
    NOTHING = "nothing"


def sample_columns(file: ColumnFile) -> list[list[str]]:
    """The first cells of each column that are not empty, as text."""
    width = len(file.names)
    sample, room = [list[str]() for _ in file.names], max(SAMPLE_CELLS // width, 20)
    for chunk in file.chunks(range(width)):
        for own, cells in zip(sample, chunk.columns, strict=True):
            if len(own) < 100 or room > 0:
                own += filled(map(as_text, as_list(cells)))
        room -= len(chunk.lines)
        # A sensor may start late, so a named column that is still empty is read on.
        if room <= 0 and all(own or not name for own, name in zip(sample, file.names, strict=True)):
            break
    return sample


def filled(cells: Iterable[str]) -> list[str]:
    return [cell for cell in cells if cell.strip().lower() not in NO_NUMBER]


def holds(name: str, cells: list[str]) -> Holds:
    key, some = column_key(name), cells[:: len(cells) // 50 + 1]
    if not cells:
        return Holds.NOTHING
    timed = sum(UNIX_TIME.fullmatch(cell) is not None or is_time(cell) for cell in some)
    if TIME_NAME.fullmatch(key) or timed > 0.8 * len(some):
        return Holds.TIMES
    # A column with a few stray words still holds numbers, and the reader skips those rows.
    is_text = 2 * sum(map(is_number, some)) < len(some)
    is_whole = 2 * sum(is_integer(label_key(cell)) for cell in some) > len(some)
    if ID_NAME.fullmatch(key) and (is_text or is_whole or not key):
        return Holds.IDS
    return Holds.TEXT if is_text else _counts(key, cells[:20_000], is_whole) or Holds.NUMBERS


def _counts(key: str, cells: list[str], is_whole: bool) -> Holds | None:
    """Tells a row counter, a running total or the numbers of machines from a measurement."""
    if not is_whole and not TOTAL_NAME.fullmatch(key):
        return None
    known = {cell: next(iter(readings(cell).values()), np.nan) for cell in set(cells)}
    values = np.array([known[cell] for cell in cells])
    values = values[np.isfinite(values)]
    if len(values) < FEWEST_COUNTED or len(distinct := np.unique(values)) < 3:
        return None
    steps = np.diff(values)
    moves = steps[steps != 0]
    if np.mean(steps == np.median(moves)) >= 0.8 or (
        np.mean(steps > 0) >= 0.98 and len(steps) > 50
    ):
        return Holds.COUNTER
    if np.mean(steps > 0) >= 0.8 and TOTAL_NAME.fullmatch(key):
        return Holds.COUNTER
    if len(distinct) == len(values) == distinct[-1] - distinct[0] + 1:
        return Holds.IDS  # a counter whose rows were shuffled
    # Machines come one after another or in turns, and are numbered from 1, or from 101 or so.
    is_numbered = distinct[0] % 100 in (0, 1) and (np.diff(distinct) == 1).all()
    in_turns = (
        len(values) > 3 * len(distinct)
        and (values[len(distinct) :] == values[: -len(distinct)]).all()
    )
    return Holds.IDS if is_numbered and (in_turns or (moves == 1).all()) else None


def find_features(
    file: ColumnFile, settings: DataSettings, also_not: Sequence[str] = ()
) -> list[str]:
    """The columns that hold measurements, but for those to which the settings give another use."""
    taken = [*settings.times, *filter(None, [settings.series])]
    targets = () if settings.horizon else [*settings.targets, *also_not]
    if not settings.target:  # a file to predict for may lack it
        targets = [name for name in targets if name in file.names]
    skip = file.columns([*taken, *targets])
    columns = enumerate(zip(file.names, sample_columns(file), strict=True))
    found = [(name, holds(name, cells)) for at, (name, cells) in columns if at not in skip]
    features = [name for name, what in found if what == Holds.NUMBERS]
    numeric = [name for name, what in found if what in (Holds.NUMBERS, Holds.COUNTER)]
    if not numeric:
        raise DeviceError(
            "no_data",
            f"{file.path} has no column of numbers to learn from. "
            "It needs a line of column names, and rows of measurements below it.",
        )
    stem = numeric[-1].rstrip(string.digits)
    family = [name for name, _ in found if name.rstrip(string.digits) == stem != name]
    if are_numbered(family) and set(features) <= set(family):
        features = family  # their names say that all are inputs, whatever they hold
    file.columns(features)  # refuses a name that stands twice
    return features or numeric


def are_numbered(names: Sequence[str]) -> bool:
    """Whether the names count in order from 0 or 1, as x1, x2 and x3 do."""
    stem = names[0].rstrip(string.digits) if names else ""
    numbers = [name.removeprefix(stem).lstrip("0") or "0" for name in names]
    counts = ([str(first + at) for at in range(len(names))] for first in (0, 1))
    return bool(names) and stem != names[0] and numbers in counts


def count_labels(
    files: Iterable[ColumnFile], column: str, settings: DataSettings
) -> dict[str, int] | None:
    """The number of rows for each label, sorted by label. None if the column is a quantity.

    Spellings of one label are counted together, under the commonest.
    """
    counts = Counter[str]()
    for file in files:
        for cells, is_open in _cells_of(file, column, settings):
            if not is_open or not any(
                own.startswith(cells[0].rstrip(UNREADABLE)) for own in counts
            ):
                counts.update(cells)
            if len(counts) > MAX_CLASSES:
                if 2 * sum(map(is_number, counts)) > len(counts):
                    return None
                raise DeviceError(
                    "too_many_labels",
                    f"{file.path} has over {MAX_CLASSES} different labels in column "
                    f"{quoted(column)}. Check that it is the column to predict.",
                )
    spellings: dict[str, list[str]] = {}
    for label, _ in counts.most_common():
        spellings.setdefault(label_key(label), []).append(label)
    empty = NO_LABEL | {label_key(str(code)) for code in settings.missing or ()}
    rows = {key: sum(counts[label] for label in spellings[key]) for key in spellings.keys() - empty}
    numbers = [key for key in rows if is_number(key) and folded(key) not in NO_NUMBER]
    if 2 * sum(rows[key] for key in numbers) > sum(rows.values()):
        whole = {key for key in numbers if is_integer(key) or key in TRUTH}
        stray = STRAY * sum(rows.values())
        if sum(rows[key] for key in numbers if key not in whole) > stray:
            return None
        rows = {key: count for key, count in rows.items() if key in whole or count > stray}
    keys = sorted((key for key in rows if not _is_damaged(key, rows)), key=natural_order)
    if unreadable := next((key for key in keys if UNREADABLE in key), None):
        text = f"Column {quoted(column)} holds {quoted(unreadable)}. {NAME_ENCODING}"
        raise DeviceError("bad_file", text)
    return {key if is_integer(key) else spellings[key][0].strip(): rows[key] for key in keys}


def _cells_of(
    file: ColumnFile, column: str, settings: DataSettings
) -> Iterable[tuple[list[str], bool]]:
    """The column's cells by chunk, and whether the chunk is a line that may still grow."""
    long_form = [name for name in (settings.values_from, settings.names_from) if name]
    key = column_key(column)
    for chunk in file.chunks(file.columns(long_form or [column])):
        cells = list(map(as_text, as_list(chunk.columns[0])))
        if long_form:
            names = as_list(chunk.columns[1])
            own = {name for name in set(names) if column_key(as_text(name)) == key}
            cells = [cell for cell, name in zip(cells, names, strict=True) if name in own]
            cells = [cell for cell in cells if cell not in ("unavailable", "unknown")]
        if cells:
            yield cells, chunk.is_open


def _is_damaged(key: str, rows: dict[str, int]) -> bool:
    """Whether a rare label is a common one that was cut short, or run into the next line."""
    if is_integer(key) or rows[key] > 2:
        return False
    common = [other for other in rows if rows[other] >= 10 * rows[key]]
    is_garbled = UNREADABLE in key or not key.isprintable()
    return (is_garbled and bool(common)) or any(
        other.startswith(key) or re.match(rf"{re.escape(other)}[-\d]", key) for other in common
    )
