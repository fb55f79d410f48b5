"""What `fedbus init` makes of each column: a target, a feature, the time, or nothing."""

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedbus.init.options import InitOptions, split_names
from fedbus.init.sample import Columns, Sample, named_columns, repeats
from fedbus.init.series import find_long_form, find_series, readings_by_name
from fedbus_core.errors import DeviceError, FedbusError
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.arrays import data_settings
from fedbus_edge_client.data.cells.names import (
    UNREADABLE,
    is_integer,
    listed,
    quoted,
    shared_name,
)
from fedbus_edge_client.data.cells.numbers import as_list, as_text, is_number, readings
from fedbus_edge_client.data.file_reader import column_files
from fedbus_edge_client.data.formats.columns import ColumnFile
from fedbus_edge_client.data.schema import (
    Holds,
    count_labels,
    filled,
    holds,
    sample_columns,
)
from fedbus_edge_client.data.table_reader import decimal_mark

MOST_CODES = 20  # a target of more whole numbers than this is a quantity
MOST_CATEGORIES = 50  # a column of more texts than this is no feature, unless the user says so
COMPARED_FILES = 20


def choose_columns(data: Path, options: InitOptions) -> Columns:
    chosen = _open(data, options)
    file, keys = chosen.files[0], chosen.keys
    cells = sample_columns(file)
    sample = dict(zip(file.names, cells, strict=True))
    kinds = {name: holds(name, own) for name, own in sample.items()}
    if not options.target:
        raise FedbusError(f"Name the column to predict with --target: {listed(file.names)}.")
    has_readings = find_long_form(chosen, options.target, sample, kinds)
    find_series(chosen, options, sample, kinds)
    if has_readings:
        sample = readings_by_name(file, keys["names_from"], keys["values_from"])
        kinds = {name: holds(name, own) for name, own in sample.items()}
    else:
        kinds |= dict.fromkeys(_device_numbers(chosen.files, sample, kinds), Holds.IDS)

    targets = named_columns(options.target, sample, file)
    used = {*(() if options.horizon else targets), *chosen.keys.get("time", ()), keys.get("series")}
    excluded = named_columns(options.exclude, sample, file)
    asked = named_columns(options.features, sample, file)
    features, categories = [], {}
    reading = data_settings(keys | {"features": ["?"]})
    for name in asked or [name for name in sample if name not in used]:
        kind = kinds[name]
        is_text = 2 * sum(map(is_number, sample[name][:100])) < len(sample[name][:100])
        if name in excluded:
            continue
        if is_text and (asked or (kind == Holds.TEXT and repeats(sample[name]))):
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
