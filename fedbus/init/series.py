"""Finds how a log is laid out: its times, its machines, and whether a line has one reading."""

import re
from collections.abc import Iterable
from itertools import permutations

from fedbus.init.options import InitOptions, split_names
from fedbus.init.sample import Columns, Sample, named_columns, repeats
from fedbus_core.errors import FedbusError
from fedbus_edge_client.data.cells.names import (
    column_key,
    listed,
    quoted,
)
from fedbus_edge_client.data.cells.numbers import as_list, as_text, is_number
from fedbus_edge_client.data.cells.times import is_time
from fedbus_edge_client.data.formats.columns import ColumnFile
from fedbus_edge_client.data.schema import (
    MAX_CLASSES,
    Holds,
    filled,
)

NAMES = re.compile(
    r"_?(entity id|field|name|sensor( name| id)?|topic|metric|key|tag|variable|parameter)"
)
INFLUX_TABLE = "table"  # numbers the parts of an export from InfluxDB, and names no machine
VALUES = re.compile(r"_?(value|val|state|reading|payload)")


def find_long_form(chosen: Columns, target: str, sample: Sample, kinds: dict[str, Holds]) -> bool:
    """Whether the file has one reading on each line, and if so which columns name and hold it."""
    file = chosen.files[0]
    wanted = {column_key(name) for name in [target, *split_names(target)]}
    texts = [n for n in sample if kinds[n] in (Holds.TEXT, Holds.IDS) and repeats(sample[n])]
    numbers = [name for name in sample if kinds[name] in (Holds.NUMBERS, Holds.COUNTER)]
    values = [name for name in sample if VALUES.fullmatch(column_key(name))]
    values = values or (numbers if len(numbers) == 1 else [])
    if not values or not texts or Holds.TIMES not in kinds.values():
        return False
    if not wanted.isdisjoint(map(column_key, sample)):
        names = [n for n in texts if NAMES.fullmatch(column_key(n)) and len(set(sample[n])) > 1]
        if names and column_key(values[0]) in wanted and {*numbers} <= {values[0]}:
            raise FedbusError(
                f"{file.path} has one reading on each line. Give --target the name of one: "
                f"{listed(sorted(set(sample[names[0]])))}."
            )
        return False
    for name in sorted(texts, key=lambda name: not NAMES.fullmatch(column_key(name))):
        known = {column_key(own) for own in readings_by_name(file, name, values[0])}
        if not wanted.isdisjoint(known) or NAMES.fullmatch(column_key(name)):
            chosen.keys |= {"names_from": name, "values_from": values[0]}
            chosen.notes.append(f"Each line has one reading, named by {quoted(name)}.")
            return True
    return False


def readings_by_name(file: ColumnFile, names_from: str, values_from: str) -> Sample:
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


def find_series(
    chosen: Columns, options: InitOptions, sample: Sample, kinds: dict[str, Holds]
) -> None:
    """Finds the columns of the time and of the machine, unless the options name them."""
    file, keys = chosen.files[0], chosen.keys
    time, series = (
        named_columns(options.time, sample, file),
        named_columns(options.series, sample, file),
    )
    if options.window or options.interval or "names_from" in keys:
        time = time or _time_columns(sample, kinds)
        taken = {keys.get("names_from"), keys.get("values_from"), *time}
        if "names_from" not in keys:
            taken |= {
                *named_columns(options.target, sample, file),
                *named_columns(options.features, sample, file),
            }
        times = list(zip(*(sample[name] for name in time), strict=False))
        # Where times repeat, a column of text may name the machines too.
        is_shared = 1.5 * len(set(times)) < len(times) and "names_from" not in keys
        for kind in (Holds.IDS, Holds.TEXT)[: 1 + is_shared]:
            series += [
                name
                for name, cells in sample.items()
                if kinds[name] == kind and name and name not in {*taken, INFLUX_TABLE}
                if len(set(cells)) * max(options.window or 0, 5) <= len(cells)
            ]
    if options.interval and not time:
        raise FedbusError("--interval needs a column of times. Name it with --time.")
    keys |= {"time": time} if time else {}
    keys |= {"series": series[0]} if series else {}
    keys |= {"interval": options.interval} if options.interval else {}


def _time_columns(sample: Sample, kinds: dict[str, Holds]) -> list[str]:
    """A column of dates with one of times of day, or else the finest column of times."""
    times = {name: cells[:50] for name, cells in sample.items() if kinds[name] == Holds.TIMES}

    def mostly(answers: Iterable[bool]) -> bool:
        return 2 * sum(answers := list(answers)) > len(answers)

    for date, clock in permutations(list(times)[:8], 2):
        pairs = zip(times[date], times[clock], strict=False)
        if mostly(map(is_time, times[date])) and mostly(is_time(f"{a} {b}") for a, b in pairs):
            if not mostly(map(is_number, times[clock])):
                return [date, clock]
    names = [name for name in times if mostly(is_time(c) or is_number(c) for c in times[name])]
    return sorted(names, key=lambda name: -len(set(sample[name])))[:1]
