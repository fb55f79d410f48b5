"""What `fedbus init` makes of each column: a target, a feature, the time, or nothing."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedbus.init.long_form import find_long_form, readings_by_name
from fedbus.init.options import InitOptions, reading_keys, split_names
from fedbus.init.sample import Columns, lacking, merged, named_columns
from fedbus.init.series import find_series
from fedbus_core.errors import DeviceError, FedbusError
from fedbus_core.settings.data import DataSettings
from fedbus_core.stats.holds import Holds
from fedbus_edge_client.data.arrays import data_settings
from fedbus_edge_client.data.cells.names import (
    UNREADABLE,
    column_key,
    is_integer,
    listed,
    quoted,
    shared_name,
)
from fedbus_edge_client.data.cells.numbers import as_list, as_text, as_texts, is_number
from fedbus_edge_client.data.column_kinds import (
    MOST_CATEGORIES,
    STRAY,
    Sample,
    filled,
    have_suffixes,
    is_text,
    repeats,
    sample_columns,
)
from fedbus_edge_client.data.file_reader import column_files
from fedbus_edge_client.data.formats.columns import ColumnFile
from fedbus_edge_client.data.formats.decimal_mark import decimal_mark
from fedbus_edge_client.data.formats.detection import is_npz
from fedbus_edge_client.data.schema import count_labels
from fedbus_edge_client.data.series.interval import usual_interval
from fedbus_edge_client.data.table import MOST_CODES

COMPARED_FILES = 20


def choose_columns(data: Path, options: InitOptions) -> Columns:
    chosen = _open(data, options)
    file, keys = chosen.files[0], chosen.keys
    if not options.target:
        raise FedbusError(f"Name the column to predict with --target: {listed(file.names)}.")
    samples = [dict(zip(f.names, sample_columns(f), strict=True)) for f in chosen.sampled_files]
    sample, kinds = merged(samples)
    headers = {own.path: own.names for own in chosen.files}
    absent = lacking(sample, headers)
    shared = {name: cells for name, cells in sample.items() if name not in absent}
    has_readings = find_long_form(chosen, options.target, shared, kinds)
    find_series(chosen, options, sample, {name: kinds[name] for name in shared})
    if has_readings:
        long_form = keys["names_from"], keys["values_from"]
        by_file = {own.path: readings_by_name(own, *long_form) for own in chosen.sampled_files}
        sample, kinds = merged(list(by_file.values()))
        absent = lacking(sample, {path: list(own) for path, own in by_file.items()})
    else:
        first = {name: cells for name, cells in samples[0].items() if name in shared}
        kinds |= dict.fromkeys(_device_numbers(chosen.files, first, kinds), Holds.IDS)

    targets = named_columns(options.target, sample, file)
    used = {*(() if options.horizon else targets), *chosen.keys.get("time", ()), keys.get("series")}
    excluded = named_columns(options.exclude, sample, file)
    asked = named_columns(options.features, sample, file)
    features, categories = [], {}
    # Counting labels needs neither the features nor the interval, which are not known yet.
    reading = data_settings(keys | {"features": ["?"]} | ({"interval": 1} if has_readings else {}))
    names = [n for n in asked or [n for n in sample if n not in used] if n not in excluded]
    partly_absent = set() if asked else absent.keys() - set(targets)
    texts = {
        name: tuple(own for own in chosen.files if own.path not in absent.get(name, ()))
        for name in names
        if name not in partly_absent and is_text(sample[name])
        if asked or (kinds[name] == Holds.TEXT and repeats(sample[name]))
    }
    labels = _text_values(texts, reading)
    for name in names:
        kind = kinds[name]
        if name in partly_absent:
            others = listed([path.name for path in absent[name]])
            chosen.left_out[name] = f"nothing in {others}, where it is absent"
            continue
        if name in texts:
            values = list(labels[name] or ())
            if len(values) == 1 and not has_readings and _is_often_blank(texts[name], name):
                values.insert(0, "")  # such as an alarm, which is written only when it is on
            if asked or 1 < len(values) <= MOST_CATEGORIES:
                categories[name] = values
        if asked or name in categories or name in targets or kind == Holds.NUMBERS:
            features.append(name)
        else:
            chosen.left_out[name] = kind
    if not features:
        raise no_features(str(file.path), chosen.left_out)
    if not has_readings:
        unfit = {path for name in [*features, *targets] for path in absent.get(name, ())}
        chosen.files = [own for own in chosen.files if own.path not in unfit] or chosen.files
        _check_numbers(chosen, [n for n in [*features, *targets] if n not in categories], sample)
    elif "interval" not in keys:
        keys["interval"] = usual_interval(chosen.sampled_files, reading, [*features, *targets])

    chosen.labels = _labels(chosen, targets, reading, data)
    keys["target"] = targets if len(targets) > 1 else targets[0]
    keys |= {"features": features, "categories": categories, "classes": list(chosen.labels or ())}
    chosen.keys = _with_shared_names({key: value for key, value in keys.items() if value}, sample)
    if options.encoding:
        for spellings in sample, chosen.labels or (), *categories.values():
            _check_one_encoding(spellings, options.encoding)
    if any(UNREADABLE in name for name in [*features, *targets]):
        chosen.notes.append("The file is not UTF-8. For its names in full, add --encoding cp1252.")
    return chosen


def _check_one_encoding(texts: Collection[str], encoding: str) -> None:
    """A UTF-8 file that is read in another encoding would add columns and classes of its own."""
    for text in texts:
        misread = text.encode().decode(encoding, "replace")
        if misread != text and misread in texts:
            raise FedbusError(
                f"Some of the files are UTF-8, and --encoding {encoding} makes {quoted(misread)} "
                f"of their {quoted(text)}. Leave out --encoding, or save all files as UTF-8."
            )


def no_features(source: str, left_out: dict[str, str]) -> FedbusError:
    causes = ", ".join(f"{quoted(name)} holds {what}" for name, what in left_out.items())
    return FedbusError(
        f"{source} has no column of numbers to learn from"
        + (f": {causes}. Name any that is one with --features." if causes else ".")
    )


def _open(data: Path, options: InitOptions) -> Columns:
    keys = reading_keys(options)
    # The target's name helps to tell the header from a title, and the table from other tables.
    for target in options.target, split_names(options.target), None:
        try:
            files = column_files(data, data_settings(keys | {"target": target or None}))
            break
        except DeviceError:
            if target is None:
                raise
    if not files and (patterns := data_settings(keys).patterns):
        raise FedbusError(
            f"No file with rows in {data} matches --files {' '.join(patterns)}. A pattern starts "
            "at --data, so give that as one agent has it."
        )
    if not files and data.is_file() and is_npz(data):
        raise FedbusError(
            f"{data} holds arrays, for which `init` writes only trees. Add --template trees, or "
            "give --data a table, such as a CSV file."
        )
    if not files:
        raise FedbusError(f"{data} holds no rows. Give --data a table, such as a CSV file.")
    return Columns(keys, _of_one_kind(files))


def _of_one_kind(files: list[ColumnFile]) -> list[ColumnFile]:
    """Without a file, such as a summary, that lacks most of the columns that most files have."""
    headers = [set(map(column_key, file.names)) for file in files]
    count = Counter(key for header in headers for key in header)
    usual = {key for key in count if 2 * count[key] > len(files)}
    pairs = zip(files, headers, strict=True)
    return [file for file, header in pairs if 2 * len(header & usual) > len(usual)] or files


def _text_values(
    texts: dict[str, tuple[ColumnFile, ...]], settings: DataSettings
) -> dict[str, dict[str, int] | None]:
    """Each column's labels in its files. Those that are in the same files are read together."""
    labels: dict[str, dict[str, int] | None] = {}
    for files in dict.fromkeys(texts.values()):
        labels |= count_labels(files, [name for name in texts if texts[name] == files], settings)
    return labels


def _is_often_blank(files: Sequence[ColumnFile], name: str) -> bool:
    blank = rows = 0
    for file in files[:COMPARED_FILES]:
        for chunk in file.chunks(file.columns([name])):
            cells = as_list(chunk.columns[0])
            blank += sum(not as_text(cell).strip() for cell in cells) - len(chunk.states)
            rows += len(cells)
    return blank > STRAY * rows


def _device_numbers(files: list[ColumnFile], sample: Sample, kinds: dict[str, Holds]) -> list[str]:
    """The columns that have one value in each file, and another in each: a device's number."""
    names = [name for name, cells in sample.items() if len(cells) > 4 and len(set(cells)) == 1]
    names = [n for n in names if kinds[n] == Holds.TEXT or is_integer(sample[n][0].strip())]
    found = []
    for name in names if len(files) > 1 else ():
        with suppress(DeviceError):
            chunks = [next(file.chunks(file.columns([name]))) for file in files[:COMPARED_FILES]]
            values = [set(filled(as_texts(chunk.columns[0]))) for chunk in chunks]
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
    counted = count_labels(chosen.files, targets, settings)
    labels = classes_among([counted[target] for target in targets], targets, settings)
    if labels is not None and len(labels) < 2:
        raise FedbusError(
            f"Column {quoted(targets[0])} of {data} holds only {listed(list(labels)) or 'blanks'}. "
            "Give a sample in which every label occurs."
        )
    return labels


def classes_among(
    counted: list[dict[str, int] | None], targets: list[str], settings: DataSettings
) -> dict[str, int] | None:
    """The rows of each class, from each target's labels. None if the targets are quantities."""
    if len(targets) > 1:
        for target, labels in zip(targets, counted, strict=True):
            if labels and (not any(map(is_number, labels)) or have_suffixes(labels)):
                raise FedbusError(f"Several targets must be numbers, and {quoted(target)} is text.")
        return None
    (labels,) = counted
    if labels and all(map(is_integer, labels)):
        # Whole numbers that are forecast, or are many, measure something.
        if len(labels) > (2 if settings.horizon else MOST_CODES):
            return None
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
