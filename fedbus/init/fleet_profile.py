"""What `fedbus init` makes of the fleet's statistics, in place of a sample."""

from collections import Counter
from typing import Any

import numpy as np

from fedbus.client.statistics import devices_have
from fedbus.init.columns import COMPARED_FILES, classes_among, no_features
from fedbus.init.data_profile import DataProfile
from fedbus.init.fleet_scaling import FleetColumn
from fedbus.init.missing import find_missing
from fedbus.init.options import InitOptions, reading_keys, split_names
from fedbus.init.sample import named_columns
from fedbus_core.errors import FedbusError
from fedbus_core.settings.data import DataSettings
from fedbus_core.stats.findings import ColumnStats, Findings
from fedbus_core.stats.holds import Holds
from fedbus_core.stats.query import LEAST_ROWS, MOST_VALUES
from fedbus_core.stats.survey import CUT, Role, Survey
from fedbus_edge_client.data.arrays import data_settings
from fedbus_edge_client.data.cells.labels import label_key
from fedbus_edge_client.data.cells.names import in_full, listed, natural_order, quoted
from fedbus_edge_client.data.column_kinds import STRAY
from fedbus_edge_client.data.schema import labels_among
from fedbus_edge_client.data.series.interval import without_jitter
from fedbus_edge_client.data.table import MOST_CODES

FLEET = "The fleet"


def profile_fleet(found: Findings, options: InitOptions) -> DataProfile:
    survey, notes = found.survey, list[str]()
    assert survey
    columns = {column.about.name: column for column in found.columns}
    if not options.target:
        raise FedbusError(f"Name the column to predict with --target: {listed(list(columns))}.")
    targets = named_columns(options.target, columns, FLEET)
    keys = reading_keys(options)
    if is_log := survey.logs > 0:
        keys |= _log_keys(survey, options)
        notes.append(f"Each line has one reading, named by {quoted(keys['names_from'])}.")
    else:
        keys |= _series_keys(survey, columns, options, targets)
    used: set[str | None] = set() if options.horizon else {*targets}
    if not is_log:
        used |= {*data_settings(keys).times, keys.get("series")}
    features, left_out = _features(found, options, used, targets)
    for name in *features, *targets:
        if not columns[name].count:
            raise FedbusError(
                f"{quoted(name)} is empty, or too few devices fill it for masks to hide "
                "their figures. Leave it out, or add --plain."
            )
    keys |= {"target": targets if len(targets) > 1 else targets[0], "features": features}
    settings = data_settings(keys)
    labels = _labels([columns[name] for name in targets], options, settings)
    texts = [columns[name] for name in features if not columns[name].numbers]
    categories = {own.about.name: _categories(own, found.rows, settings, notes) for own in texts}
    keys |= {
        key: own for key, own in (("categories", categories), ("classes", [*(labels or ())])) if own
    }

    names = [*features, *targets]
    pooled = {
        name: FleetColumn(numbers)
        for name in (features if labels else names)
        if (numbers := columns[name].numbers)
    }
    samples = {name: own.sample.astype(np.float32) for name, own in pooled.items()}
    if missing := find_missing(samples, names, keys.get("missing", []), notes):
        keys["missing"] = missing
    settings = data_settings(keys)
    spreads: dict[str, tuple[float, float]] = {}
    fullest = max(columns[name].count for name in names)  # an empty row is no gap
    has_gaps = any(columns[name].count < fullest for name in features)
    for name, own in pooled.items():
        codes = [code for code in settings.missing_in(name) if not isinstance(code, str)]
        spreads[name] = own.mean_and_scale(codes)
        has_gaps |= name in features and bool(np.isin(own.sample, codes).any())
        if own.broken:
            devices = devices_have(own.broken, own.broken_among(columns[name].farthest))
            notes.append(
                f"{devices} {quoted(name)} far from the others'. That is left out of the "
                "scaling. Check those sensors."
            )
    mean, scale = map(list, zip(*(spreads.get(name, (0, 1)) for name in names), strict=True))
    width = len(features)
    keys |= {"mean": mean[:width], "scale": scale[:width]}
    if settings.window or is_log or categories or has_gaps:
        keys["gaps"] = "keep"
    if Holds.TEXT in left_out.values():
        notes.append("Text stays on the devices unless you name its column with --features.")
    # In a log, a label holds until the next.
    examples = fullest if is_log and labels else min(columns[name].count for name in targets)
    return DataProfile(keys, labels, left_out, mean[width:], scale[width:], None, examples, notes)


def _log_keys(survey: Survey, options: InitOptions) -> dict[str, Any]:
    """For logs with one reading on each line, whose own columns the devices have found."""
    roles = survey.roles
    if survey.logs < survey.devices:
        raise FedbusError(
            f"Only {survey.logs:,} of the {survey.devices:,} devices have a log with one reading "
            "on each line. Choose one kind of file with --tag or --files."
        )
    if not (time := [roles[role] for role in (Role.TIME, Role.CLOCK) if role in roles]):
        raise FedbusError("The logs need a column of times. Name it with --time.")
    if not (interval := options.interval or without_jitter(survey.interval or 0)):
        raise FedbusError("Too few devices have said how often readings come. Add --interval.")
    return {
        "time": time[0] if len(time) == 1 else time,
        "names_from": roles[Role.NAMES],
        "values_from": roles[Role.VALUES],
        "interval": interval,
    } | ({"series": roles[Role.SERIES]} if Role.SERIES in roles else {})


def _series_keys(
    survey: Survey, columns: dict[str, ColumnStats], options: InitOptions, targets: list[str]
) -> dict[str, Any]:
    # A recording has its own clock and series, whatever times and ids the sensors send.
    recorded = [name for name in columns if name == survey.roles.get(Role.TIME)]
    time, series = (named_columns(own, columns, FLEET) for own in (options.time, options.series))
    if not time and (options.window or options.interval):
        time = recorded or [
            n for n in columns if columns[n].about.holds == Holds.TIMES and n not in targets
        ]
        if len(time) > 1:
            raise FedbusError(f"{listed(time)} all hold times. Name the one to use with --time.")
    if options.interval and not time:
        raise FedbusError("--interval needs a column of times. Name it with --time.")
    if options.window and options.series is None and not recorded:
        for name, own in columns.items():
            if own.about.holds == Holds.IDS and not _is_constant_on_devices(own):
                raise FedbusError(
                    f"{quoted(name)} may tell several machines on a device apart. If so, give it "
                    'to --series. If not, add --series "".'
                )
    keys = {
        "time": time[0] if len(time) == 1 else time,
        "series": series and series[0],
        "interval": options.interval,
    }
    return {key: value for key, value in keys.items() if value}


def _features(
    found: Findings, options: InitOptions, used: set[str | None], targets: list[str]
) -> tuple[list[str], dict[str, str]]:
    """Those to read, and what each of the other columns holds."""
    assert found.survey
    columns = {column.about.name: column for column in found.columns}
    asked, excluded = (
        named_columns(n, columns, FLEET) for n in (options.features, options.exclude)
    )
    features, left_out = [], dict[str, str]()
    having = Counter[str]()  # devices, with those that cannot decode some letters of the name
    for name, column in columns.items():
        having[in_full(name, columns)] += column.about.devices
    for name in asked or [name for name in columns if name in having and name not in used]:
        about, is_wanted = columns[name].about, bool(asked) or name in targets
        if name in excluded:
            continue
        if is_wanted:
            features.append(name)
        elif (absent := found.survey.devices - having[name]) > 0:
            left_out[name] = f"nothing on {absent:,} of the devices, where it is absent"
        elif about.is_private:
            left_out[name] = "nothing on all but a few devices"
        elif name.endswith(CUT):
            left_out[name] = "readings under a name that is too long to be sent"
        elif about.holds != Holds.NUMBERS or not columns[name].numbers:
            left_out[name] = about.holds
        elif _is_device_number(columns[name]):
            left_out[name] = Holds.IDS
        else:
            features.append(name)
    if not features:
        raise no_features(FLEET, left_out)
    return features, left_out


def _is_constant_on_devices(column: ColumnStats) -> bool:
    return bool(column.numbers and column.numbers.constant == sum(column.numbers.rings))


def _is_device_number(column: ColumnStats) -> bool:
    """Whether each device has one whole number, and those are spread as if all differed."""
    if not (numbers := column.numbers) or numbers.fractions or not _is_constant_on_devices(column):
        return False
    devices = min(numbers.constant, COMPARED_FILES)
    differ = np.count_nonzero(numbers.buckets) >= devices > 1
    return bool(differ and numbers.quantiles([0.01])[0] >= 0)


def _rows_by_value(column: ColumnStats) -> Counter[str]:
    """Withheld rows of known values are shared out by how many devices withhold each value."""
    rows, about = Counter(column.values or {}), column.about
    silent = {own.text: max(about.devices - own.devices, 0) for own in about.labels or ()}
    withheld = column.count - rows.total() - column.unlisted
    for text, devices in silent.items():
        rows[text] += withheld * devices // max(sum(silent.values()), 1)
    return +rows


def _is_quantity(column: ColumnStats) -> bool:
    """Whether its numbers show that, where its values are not all known."""
    if not (numbers := column.numbers):
        return False
    low, high = numbers.quantiles([0.01, 0.99])
    is_wide = high - low >= MOST_CODES and column.unlisted > STRAY * column.count
    return is_wide or numbers.fractions > STRAY * column.count


def _labels(
    targets: list[ColumnStats], options: InitOptions, settings: DataSettings
) -> dict[str, int] | None:
    target, names = targets[0], [own.about.name for own in targets]
    if options.classes:
        return _given_classes(target, split_names(options.classes))
    counted = [
        None if _is_quantity(own) else labels_among(_rows_by_value(own), name, settings)
        for own, name in zip(targets, names, strict=True)
    ]
    labels = classes_among(counted, names, settings)
    if labels is not None and target.unlisted:
        known = f"are none of {listed(list(labels))}" if labels else "are not known"
        raise FedbusError(
            f"In {target.unlisted:,} rows, the values of {quoted(names[0])} {known}. "
            "A device sends "
            f"a value only if it has it in {LEAST_ROWS} rows, and has at most {MOST_VALUES} "
            "different ones. List every class with --classes A,B,C."
        )
    if labels is not None and len(labels) < 2:
        raise FedbusError(
            f"{quoted(names[0])} holds only {listed(list(labels))} in the fleet. "
            "List every class with --classes A,B,C."
        )
    return labels


def _given_classes(target: ColumnStats, classes: list[str]) -> dict[str, int]:
    """Those that no device has sent share the rows that are not accounted for."""
    rows, keys = _rows_by_value(target), set(map(label_key, classes))
    if others := [text for text in rows if label_key(text) not in keys]:
        raise FedbusError(f"The fleet also has the label {quoted(others[0])}. Add it to --classes.")
    by_key = {label_key(text): count for text, count in rows.items()}
    unseen = max(target.unlisted // max(len(keys - by_key.keys()), 1), 1)
    return {
        text: by_key.get(label_key(text), unseen) for text in sorted(classes, key=natural_order)
    }


def _categories(
    column: ColumnStats, rows: int, settings: DataSettings, notes: list[str]
) -> list[str]:
    name = column.about.name
    if not (values := list(labels_among(_rows_by_value(column), name, settings) or ())):
        raise FedbusError(
            f"No value of {quoted(name)} is common enough to be sent. Take it out of --features."
        )
    if column.unlisted:
        notes.append(
            f"In {column.unlisted:,} rows, {quoted(name)} has a value that is too rare to be sent. "
            "It counts as a gap, unless you add it to categories in the job."
        )
    is_alarm = len(values) == 1 and rows - column.count > STRAY * rows  # written only when on
    return ["", *values] if is_alarm and not column.about.in_log else values
