"""The features and the classes of a job that does not list them."""

import re
import string
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from fedbus_core.errors import DeviceError
from fedbus_core.settings.data import DataSettings
from fedbus_core.stats.holds import Holds
from fedbus_edge_client.data.cells.labels import empty_keys, label_key
from fedbus_edge_client.data.cells.names import (
    NAME_ENCODING,
    UNREADABLE,
    column_key,
    folded,
    in_full,
    is_integer,
    natural_order,
    quoted,
)
from fedbus_edge_client.data.cells.numbers import (
    NO_NUMBER,
    TRUTH,
    as_texts,
    is_number,
)
from fedbus_edge_client.data.column_kinds import STRAY, have_suffixes, holds, sample_columns
from fedbus_edge_client.data.formats.columns import ColumnFile

OFFLINE = "unavailable", "unknown"  # what Home Assistant logs for a sensor that gives no reading
MAX_CLASSES = 1000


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
    if not numeric and are_numbered(names := [name for name, _ in found]):
        numeric = names  # such as a lone x1 that rises like a clock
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
    files: Iterable[ColumnFile], columns: Sequence[str], settings: DataSettings
) -> dict[str, dict[str, int] | None]:
    """For each column, the number of rows for each label, sorted by label. None for a quantity.

    Spellings of one label are counted together, under the commonest. The files are read once.
    """
    counting = {column: Counter[str]() for column in columns}
    for file in files if columns else ():
        for column, cells, is_open in _cells_of(file, list(counting), settings):
            if (counts := counting.get(column)) is None:
                continue
            if not is_open or not any(
                own.startswith(cells[0].rstrip(UNREADABLE)) for own in counts
            ):
                counts.update(cells)
            if len(counts) <= MAX_CLASSES:
                continue
            if 2 * sum(map(is_number, counts)) <= len(counts):
                raise DeviceError(
                    "too_many_labels",
                    f"{file.path} has over {MAX_CLASSES} different labels in column "
                    f"{quoted(column)}. Check that it is the column to predict.",
                )
            del counting[column]
            if not counting:
                return dict.fromkeys(columns)
    labels = {column: labels_among(own, column, settings) for column, own in counting.items()}
    return {column: labels.get(column) for column in columns}


def labels_among(
    counts: Counter[str], column: str, settings: DataSettings
) -> dict[str, int] | None:
    """As `count_labels` for one column, from the rows for each spelling."""
    spellings: dict[str, list[str]] = {}
    for label, _ in counts.most_common():
        spellings.setdefault(label_key(in_full(label, counts)), []).append(label)
    for alike in spellings.values():
        alike.sort(key=lambda label: UNREADABLE in label)
    empty = empty_keys(settings.missing_in(column))
    rows = {key: sum(counts[label] for label in spellings[key]) for key in spellings.keys() - empty}
    numbers = [key for key in rows if is_number(key) and folded(key) not in NO_NUMBER]
    if 2 * sum(rows[key] for key in numbers) > sum(rows.values()) and not have_suffixes(rows):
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
    file: ColumnFile, columns: list[str], settings: DataSettings
) -> Iterable[tuple[str, Sequence[str], bool]]:
    """Each column with its cells by chunk, and whether the chunk is a line that may still grow."""
    long_form = [name for name in (settings.values_from, settings.names_from) if name]
    for chunk in file.chunks(file.columns(long_form or columns)):
        texts = list(map(as_texts, chunk.columns))
        if long_form:
            values, names = texts
            keys, readings = {name: column_key(name) for name in set(names)}, defaultdict(list)
            for value, name in zip(values, names, strict=True):
                if value not in OFFLINE:
                    readings[keys[name]].append(value)
            texts = [readings[column_key(column)] for column in columns]
        for column, cells in zip(columns, texts, strict=True):
            if cells:
                yield column, cells, chunk.is_open


def _is_damaged(key: str, rows: dict[str, int]) -> bool:
    """Whether a rare label is a common one that was cut short, or run into the next line."""
    if is_integer(key) or rows[key] > 2:
        return False
    common = [other for other in rows if rows[other] >= 10 * rows[key]]
    is_garbled = UNREADABLE in key or not key.isprintable()
    return (is_garbled and bool(common)) or any(
        other.startswith(key) or re.match(rf"{re.escape(other)}[-\d]", key) for other in common
    )
