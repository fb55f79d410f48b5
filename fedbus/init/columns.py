"""What `fedbus init` makes of each column: a target, a feature, the time, or nothing."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedbus.init.options import InitOptions, split_names
from fedbus_core.errors import DeviceError, FedbusError
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.arrays import data_settings
from fedbus_edge_client.data.cells.names import (
    UNREADABLE,
    column_key,
    could_be,
    is_integer,
    listed,
    quoted,
    shared_name,
)
from fedbus_edge_client.data.cells.numbers import as_list, as_text, is_number, readings
from fedbus_edge_client.data.cells.times import is_time
from fedbus_edge_client.data.formats.columns import ColumnFile
from fedbus_edge_client.data.reader import decimal_mark
from fedbus_edge_client.data.schema import (
    MAX_CLASSES,
    Holds,
    count_labels,
    filled,
    holds,
    sample_columns,
)
from fedbus_edge_client.data.tables import column_files

MOST_CODES = 20  # a target of more whole numbers than this is a quantity
MOST_CATEGORIES = 50  # a column of more texts than this is no feature, unless the user says so
COMPARED_FILES = 20
NAMES = re.compile(
    r"_?(entity id|field|name|sensor( name| id)?|topic|metric|key|tag|variable|parameter)"
)
VALUES = re.compile(r"_?(value|val|state|reading|payload)")

Sample = dict[str, list[str]]  # some cells of each column


@dataclass
class Columns:
    """The [data] keys that name columns, and what to tell the user about them."""

    keys: dict[str, Any]
    files: list[ColumnFile]
    labels: dict[str, int] | None = None  # rows for each; None if the target is a quantity
    left_out: dict[str, str] = field(default_factory=dict)  # a column, and what it holds
    notes: list[str] = field(default_factory=list)

    @property
    def settings(self) -> DataSettings:
        return data_settings(self.keys)


def choose_columns(data: Path, options: InitOptions) -> Columns:
    chosen = _open(data, options)
    file, keys = chosen.files[0], chosen.keys
    cells = sample_columns(file)
    sample = dict(zip(file.names, cells, strict=True))
    kinds = {name: holds(name, own) for name, own in sample.items()}
    if not options.target:
        raise FedbusError(f"Name the column to predict with --target: {listed(file.names)}.")
    has_readings = _find_long_form(chosen, options.target, sample, kinds)
    _find_series(chosen, options, sample, kinds)
    if has_readings:
        sample = _readings(file, keys["names_from"], keys["values_from"])
        kinds = {name: holds(name, own) for name, own in sample.items()}
    else:
        kinds |= dict.fromkeys(_device_numbers(chosen.files, sample, kinds), Holds.IDS)

    targets = _found(options.target, sample, file)
    used = {*(() if options.horizon else targets), *chosen.keys.get("time", ()), keys.get("series")}
    excluded = _found(options.exclude, sample, file)
    asked = _found(options.features, sample, file)
    features, categories = [], {}
    reading = data_settings(keys | {"features": ["?"]})
    for name in asked or [name for name in sample if name not in used]:
        kind = kinds[name]
        is_text = 2 * sum(map(is_number, sample[name][:100])) < len(sample[name][:100])
        if name in excluded:
            continue
        if is_text and (asked or (kind == Holds.TEXT and _repeats(sample[name]))):
            values = list(count_labels(chosen.files, name, reading) or ())
            if asked or 1 < len(values) <= MOST_CATEGORIES:
                categories[name] = values
        if asked or name in categories or name in targets or kind == Holds.NUMBERS:
            features.append(name)
        else:
            chosen.left_out[name] = kind
    if not features:
        left_out = ", ".join(f"{quoted(n)} holds {what}" for n, what in chosen.left_out.items())
        raise FedbusError(
            f"{file.path} has no column of numbers to learn from"
            + (f": {left_out}. Name any that is one with --features." if left_out else ".")
        )
    if not has_readings:
        _check_numbers(chosen, [n for n in [*features, *targets] if n not in categories], sample)

    chosen.labels = _labels(chosen, targets, reading, data)
    keys["target"] = targets if len(targets) > 1 else targets[0]
    keys |= {"features": features, "categories": categories, "classes": list(chosen.labels or ())}
    chosen.keys = _with_shared_names({key: value for key, value in keys.items() if value}, sample)
    if any(UNREADABLE in name for name in [*features, *targets]):
        chosen.notes.append("The file is not UTF-8. For its names in full, add --encoding cp1252.")
    return chosen


def _open(data: Path, options: InitOptions) -> Columns:
    if options.horizon and not options.window:
        raise FedbusError("--horizon needs --window: the rows that a forecast is made from.")
    codes = [next(iter(readings(code).values()), code) for code in options.missing]
    keys = {
        "columns": split_names(options.columns),
        "missing": [code for code in codes if isinstance(code, str) or abs(code) < 1e38],
        **{key: getattr(options, key) for key in ("decimal", "encoding", "table")},
        **{key: getattr(options, key) for key in ("window", "horizon")},
    }
    keys = {key: value for key, value in keys.items() if value}
    # The target's name helps to tell the header from a title, and the table from other tables.
    for target in options.target, split_names(options.target), None:
        try:
            files = column_files(data, data_settings(keys | {"target": target or None}))
            break
        except DeviceError:
            if target is None:
                raise
    if not files:
        raise FedbusError(f"{data} holds no rows. Give --data a table, such as a CSV file.")
    return Columns(keys, files)


def _found(text: str | None, sample: Sample, file: ColumnFile) -> list[str]:
    """The columns that an option names, as the sample spells them."""
    found = []
    for name in split_names(text, list(sample)):
        alike = (
            own for own in sample if column_key(own) == column_key(name) or could_be(own, name)
        )
        if (own := name if name in sample else next(alike, None)) is None:
            raise FedbusError(
                f"{file.path} has no column {quoted(name)}; it has {listed(list(sample))}."
            )
        found.append(own)
    return list(dict.fromkeys(found))


def _find_long_form(chosen: Columns, target: str, sample: Sample, kinds: dict[str, Holds]) -> bool:
    """Whether the file has one reading on each line, and if so which columns name and hold it."""
    file = chosen.files[0]
    wanted = {column_key(name) for name in [target, *split_names(target)]}
    texts = [n for n in sample if kinds[n] in (Holds.TEXT, Holds.IDS) and _repeats(sample[n])]
    numbers = [name for name in sample if kinds[name] in (Holds.NUMBERS, Holds.COUNTER)]
    values = [name for name in sample if VALUES.fullmatch(column_key(name))]
    values = values or (numbers if len(numbers) == 1 else [])
    if not values or not texts or Holds.TIMES not in kinds.values():
        return False
    if not wanted.isdisjoint(map(column_key, sample)):
        names = [n for n in texts if NAMES.fullmatch(column_key(n)) and len(set(sample[n])) > 1]
        if names and column_key(values[0]) in wanted and {*numbers} <= {values[0], "table"}:
            raise FedbusError(
                f"{file.path} has one reading on each line. Give --target the name of one: "
                f"{listed(sorted(set(sample[names[0]])))}."
            )
        return False
    for name in sorted(texts, key=lambda name: not NAMES.fullmatch(column_key(name))):
        known = {column_key(own) for own in _readings(file, name, values[0])}
        if not wanted.isdisjoint(known) or NAMES.fullmatch(column_key(name)):
            chosen.keys |= {"names_from": name, "values_from": values[0]}
            chosen.notes.append(f"Each line has one reading, named by {quoted(name)}.")
            return True
    return False


def _readings(file: ColumnFile, names_from: str, values_from: str) -> Sample:
    sample: Sample = {}
    for chunk in file.chunks(file.columns([names_from, values_from])):
        for name, cell in zip(*map(as_list, chunk.columns), strict=True):
            if name and len(own := sample.setdefault(as_text(name).strip(), [])) < 2000:
                own.append(as_text(cell))
        if len(sample) > MAX_CLASSES:
            break
    # A name that stands once among thousands is that of a damaged line.
    least = min(3, max(map(len, sample.values()), default=0) // 10)
    return {name: filled(cells) for name, cells in sorted(sample.items()) if len(cells) >= least}


def _find_series(
    chosen: Columns, options: InitOptions, sample: Sample, kinds: dict[str, Holds]
) -> None:
    """Finds the columns of the time and of the machine, unless the options name them."""
    file, keys = chosen.files[0], chosen.keys
    time, series = _found(options.time, sample, file), _found(options.series, sample, file)
    if options.window or options.interval or "names_from" in keys:
        time = time or _time_columns(sample, kinds)
        taken = {keys.get("names_from"), keys.get("values_from"), *time}
        if "names_from" not in keys:
            taken |= {
                *_found(options.target, sample, file),
                *_found(options.features, sample, file),
            }
        times = list(zip(*(sample[name] for name in time), strict=False))
        # Where times repeat, a column of text may name the machines too.
        is_shared = 1.5 * len(set(times)) < len(times) and "names_from" not in keys
        for kind in (Holds.IDS, Holds.TEXT)[: 1 + is_shared]:
            series += [
                name
                for name, cells in sample.items()
                if kinds[name] == kind and name and name not in {*taken, "table"}
                if len(set(cells)) * max(options.window or 0, 5) <= len(cells)
            ]
    if options.interval and not time:
        raise FedbusError("--interval needs a column of times. Name it with --time.")
    keys |= {"time": time} if time else {}
    keys |= {"series": series[0]} if series else {}
    keys |= {"interval": options.interval} if options.interval else {}


def _time_columns(sample: Sample, kinds: dict[str, Holds]) -> list[str]:
    """The finest column of times, after the column of dates if it has only the time of day."""
    names = [
        name
        for name, cells in sample.items()
        if kinds[name] == Holds.TIMES
        and 2 * sum(is_time(c) or is_number(c) for c in cells[:20]) > len(cells[:20])
    ]
    clocks = [
        n
        for n in names
        if re.fullmatch(r"\d\d?[:.]\d\d([:.]\d\d\S*)?( ?[AP]M)?", sample[n][0].strip())
    ]
    clocks = [name for name in clocks if is_time(sample[name][0])]
    dates = [name for name in names if name not in clocks and is_time(sample[name][0])]
    if clocks and dates and ":" not in sample[dates[0]][0]:
        return [dates[0], clocks[0]]
    return sorted(names, key=lambda name: -len(set(sample[name])))[:1]


def _device_numbers(files: list[ColumnFile], sample: Sample, kinds: dict[str, Holds]) -> list[str]:
    """The columns that have one value in each file, and another in each: a device's number."""
    names = [name for name, cells in sample.items() if len(cells) > 4 and len(set(cells)) == 1]
    names = [n for n in names if kinds[n] == Holds.TEXT or is_integer(sample[n][0].strip())]
    found = []
    for name in names if len(files) > 1 else ():
        with suppress(DeviceError):
            chunks = [next(file.chunks(file.columns([name]))) for file in files[:COMPARED_FILES]]
            values = [set(filled(map(as_text, as_list(chunk.columns[0])))) for chunk in chunks]
            if {len(own) for own in values} == {1} and len(set().union(*values)) == len(values):
                if all(float(cell) >= 0 for own in values for cell in own if is_integer(cell)):
                    found.append(name)
    return found


def _repeats(cells: list[str]) -> bool:
    """Whether a column of text has a few values, and is no free text."""
    return 2 * sum(count for count in Counter(cells).values() if count > 2) > len(cells)


def _check_numbers(chosen: Columns, names: list[str], sample: Sample) -> None:
    """Settles the decimal mark if every number has one, as no thousands separator would."""
    file = chosen.files[0]
    places = file.columns(dict.fromkeys(names))
    if "decimal" in chosen.keys:
        return
    try:
        decimal_mark(file, places)
    except DeviceError:
        columns = [own for name in names if (own := list(filter(is_number, sample[name][:500])))]
        marks = [m for m in ".," if all(cell.count(m) == 1 for own in columns for cell in own)]
        if not marks or len(columns) < 2 or min(map(len, columns)) < 10:
            raise
        chosen.keys["decimal"] = marks[0]
        chosen.notes.append(
            f"Every number has one {marks[0]!r}, so that is the decimal mark. "
            "If it is not, add --decimal."
        )


def _labels(
    chosen: Columns, targets: list[str], settings: DataSettings, data: Path
) -> dict[str, int] | None:
    counted = [count_labels(chosen.files, target, settings) for target in targets]
    if len(targets) > 1:
        for target, labels in zip(targets, counted, strict=True):
            if labels and not any(map(is_number, labels)):
                raise FedbusError(f"Several targets must be numbers, and {quoted(target)} is text.")
        return None
    (labels,) = counted
    if labels and all(map(is_integer, labels)):
        # Whole numbers that are forecast, or are many, measure something.
        if len(labels) > (2 if settings.horizon else MOST_CODES):
            return None
    if labels is not None and len(labels) < 2:
        raise FedbusError(
            f"Column {quoted(targets[0])} of {data} holds only {listed(list(labels)) or 'blanks'}. "
            "Give a sample in which every label occurs."
        )
    return labels


def _with_shared_names(keys: dict[str, Any], sample: Sample) -> dict[str, Any]:
    """Takes a logger's serial number off the names, where they stay different without it."""
    count = Counter(map(shared_name, sample))

    def shared(name: str) -> str:
        return shared_name(name) if count[shared_name(name)] == 1 else name

    for key in {"target", "features", "time", "series"} & keys.keys():
        names = [shared(n) for n in ([keys[key]] if isinstance(keys[key], str) else keys[key])]
        keys[key] = names if key == "features" or len(names) > 1 else names[0]
    if "categories" in keys:
        keys["categories"] = {shared(name): own for name, own in keys["categories"].items()}
    return keys
