"""Lets statistics read a log with one reading on each line as if each name had a column.

The names are cells, and leave the device as those of columns. So a file is read this way only if
its header says that they name sensors, or the operator has named their column or one of them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from fedbus_core.errors import DeviceError
from fedbus_core.settings.data import DataSettings
from fedbus_core.stats.holds import Holds
from fedbus_core.stats.query import LEAST_ROWS, MOST_COLUMNS, StatsQuery
from fedbus_edge_client.data.cells.names import column_key
from fedbus_edge_client.data.cells.numbers import as_list, as_text
from fedbus_edge_client.data.column_kinds import Sample, holds, sample_columns, sampled
from fedbus_edge_client.data.formats.columns import Chunk, ColumnFile
from fedbus_edge_client.data.formats.detection import open_columns
from fedbus_edge_client.data.recording.wide import WideRecording
from fedbus_edge_client.data.schema import OFFLINE
from fedbus_edge_client.data.series import log_columns
from fedbus_edge_client.data.series.machines import machine_column

MOST_SPELLINGS = 10 * MOST_COLUMNS  # of names in one file, with those of damaged lines
WIDEST = 32  # columns in such a log


class NamedReadings(ColumnFile):
    """A log, with a column for each of `names`. Its columns differ in length."""

    def __init__(self, log: ColumnFile, settings: DataSettings, names: list[str]) -> None:
        assert settings.names_from and settings.values_from
        self.log, self.settings, self.path, self.names = log, settings, log.path, names
        self.names_at, self.values_at = log.columns([settings.names_from, settings.values_from])

    def chunks(self, columns: Sequence[int]) -> Iterator[Chunk]:
        keys, key_of = [column_key(self.names[at]) for at in columns], cache(column_key)
        for chunk in self.log.chunks([self.names_at, self.values_at]):
            cells = defaultdict[str, list[object]](list)
            for name, cell in zip(*map(as_list, chunk.columns), strict=True):
                if cell not in OFFLINE:
                    cells[key_of(as_text(name))].append(cell)
            yield replace(chunk, columns=[cells[key] for key in keys])


def with_named_readings(
    files: list[ColumnFile], settings: DataSettings, query: StatsQuery
) -> list[ColumnFile]:
    """The files, with `NamedReadings` in the place of each log."""
    by_header = defaultdict[tuple[str, ...], list[ColumnFile]](list)
    found: list[ColumnFile] = []
    for file in files:
        if isinstance(file, WideRecording):  # its names are values too, so rare ones stay here
            asked = [*query.count, *query.count_if_text]
            file.narrow(query.count if query.for_job else (), LEAST_ROWS, asked)
        is_table = isinstance(file, WideRecording) or len(file.names) > WIDEST
        (found if is_table else by_header[tuple(file.names)]).append(file)
    for alike in by_header.values():
        reading = _log_settings(alike, settings, query)
        found += _laid_out(alike, reading, query) if reading else alike
    return found


def _log_settings(
    files: list[ColumnFile], settings: DataSettings, query: StatsQuery
) -> DataSettings | None:
    """The settings that read these files as logs, or None if they are ordinary tables."""
    largest = max(files, key=lambda file: file.path.stat().st_size)
    if not _may_be_log(largest.names, query):
        return None
    sample = dict(zip(largest.names, sample_columns(largest), strict=True))
    kinds = {name: holds(name, cells) for name, cells in sample.items()}
    if not (columns := _names_and_values(files, sample, kinds, query)):
        return None
    keys: dict[str, object] = {"names_from": columns[0], "values_from": columns[1]}
    if query.for_job:
        time = [largest.names[at] for at in largest.columns(query.time)]
        time = time or log_columns.time_columns(sample, kinds)
        series = [largest.names[at] for at in largest.columns(filter(None, [query.series]))]
        if query.series is None:
            free = {name: kind for name, kind in kinds.items() if name not in {*columns, *time}}
            series = machine_column(sampled(files), time, sample, free, names_from=columns[0])
        keys |= {"time": tuple(time), "series": series[0] if series else None}
    return settings.model_copy(update=keys)


def _may_be_log(header: list[str], query: StatsQuery) -> bool:
    """Most tables are ruled out by their header, which spares a look at their cells."""
    keys = set(map(column_key, header))
    asks_for_reading = not keys.issuperset(map(column_key, query.count))
    patterns = log_columns.NAMES, log_columns.VALUES
    return asks_for_reading or all(any(map(own.fullmatch, keys)) for own in patterns)


def _names_and_values(
    files: list[ColumnFile], sample: Sample, kinds: dict[str, Holds], query: StatsQuery
) -> tuple[str, str] | None:
    if not (columns := log_columns.long_form_columns(sample, kinds)):
        return None
    (texts, values), counted = columns, set(map(column_key, query.count))
    texts = [name for name in texts if name != values]
    in_header = counted & set(map(column_key, sample))
    for name in texts if counted - in_header and not (query.for_job and in_header) else ():
        known = (column_key(own) for file in sampled(files) for own in _lines(file, name))
        if not (counted - in_header).isdisjoint(known):
            return name, values
    is_bare = not log_columns.has_other_numbers(sample, kinds, values)
    for name in texts if is_bare and log_columns.VALUES.fullmatch(column_key(values)) else ():
        key = column_key(name)
        is_asked = key in counted and not query.for_job and log_columns.NAMES.fullmatch(key)
        if (is_asked or log_columns.SENSORS.fullmatch(key)) and in_header <= {key}:
            return name, values
    return None


def _laid_out(
    files: list[ColumnFile], settings: DataSettings, query: StatsQuery
) -> list[NamedReadings]:
    """A name is a value, so it is left out unless it is on enough lines, or was asked for."""
    assert settings.names_from
    logs = [open_columns(file.path, settings) for file in files]
    lines, spellings = Counter[str](), dict[str, str]()
    keys: list[set[str]] = []  # of each file
    for log in logs:
        if len(own := _lines(log, settings.names_from)) > MOST_SPELLINGS:
            text = f"Statistics take {MOST_COLUMNS:,} names of readings at most."
            raise DeviceError("too_many_columns", text)
        for name, count in own.most_common():
            lines[key := column_key(name)] += count
            spellings.setdefault(key, name)
        keys.append(set(map(column_key, own)))
    sent = {key for key, count in lines.items() if count >= LEAST_ROWS}
    sent |= set(map(column_key, (*query.count, *query.count_if_text)))
    names = (sorted(spellings[key] for key in own & sent) for own in keys)
    return [NamedReadings(log, settings, own) for log, own in zip(logs, names, strict=True) if own]


def _lines(file: ColumnFile, column: str) -> Counter[str]:
    """For each name in the column. It stops once there are too many."""
    lines = Counter[str]()
    for chunk in file.chunks(file.columns([column])):
        lines.update(as_text(cell).strip() for cell in as_list(chunk.columns[0]))
        del lines[""]
        if len(lines) > MOST_SPELLINGS:
            break
    return lines
