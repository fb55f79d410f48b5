"""Reads every column of a device's files, with no job to say what they are."""

from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import product
from pathlib import Path

import numpy as np

from fedbus_core.errors import DeviceError
from fedbus_core.settings.data import DataSettings
from fedbus_core.stats.holds import Holds
from fedbus_core.stats.location import Readings, without_absurd
from fedbus_core.stats.query import LEAST_ROWS, MOST_COLUMNS, MOST_VALUES, StatsQuery
from fedbus_core.stats.survey import Role, Survey, id_of
from fedbus_edge_client.data.cells.labels import empty_keys, label_key
from fedbus_edge_client.data.cells.names import (
    column_key,
    could_be,
    is_integer,
    quoted,
    shared_name,
)
from fedbus_edge_client.data.cells.numbers import (
    Cells,
    MixedUnits,
    Numbers,
    as_texts,
)
from fedbus_edge_client.data.column_kinds import holds, is_text, sample_columns, sampled
from fedbus_edge_client.data.file_reader import column_files
from fedbus_edge_client.data.formats.columns import ColumnFile
from fedbus_edge_client.data.formats.decimal_mark import decimal_mark
from fedbus_edge_client.data.formats.listing import Listing, is_data_file
from fedbus_edge_client.data.recording.layout import TIME
from fedbus_edge_client.data.recording.wide import WideRecording
from fedbus_edge_client.data.series.interval import usual_interval
from fedbus_edge_client.data.series.named_readings import NamedReadings, with_named_readings
from fedbus_edge_client.data.table import check_unpacked

MOST_SPELLINGS = 10 * MOST_VALUES  # after which a column's values are no longer counted


@dataclass(eq=False)
class WholeColumn:
    """One column, over all files that have it."""

    name: str
    kinds: Counter[Holds] = field(default_factory=Counter)  # sampled cells, by what files hold
    text_cells: int = 0  # those of the sampled cells that are in files where it is text
    is_numeric: bool = False
    in_log: bool = False  # it is a name in a log with one reading on each line
    cells: Counter[str] | None = None  # rows for each spelling, if its values are counted
    filled: int = 0  # cells with a number, or in a column that is not numeric, with any value
    # In a recording, one message may fill many rows. Then this has each message only once.
    once: "WholeColumn | None" = None
    _numbers: bytearray = field(default_factory=bytearray)

    @property
    def holds(self) -> Holds:
        return self.kinds.most_common(1)[0][0]

    @cached_property
    def ordered(self) -> Readings:
        """Its readings, sorted, once all have been added."""
        numbers, self._numbers = self._numbers, bytearray()
        return without_absurd(np.frombuffer(numbers))

    @property
    def has_enough_readings(self) -> bool:
        """Whether it has so many that none can be read off their sums."""
        return len((self.once or self).ordered) >= LEAST_ROWS

    def common_values(self) -> set[str]:
        """The ids of the values in enough rows to be sent. A label counts in each of its rows."""
        return {id for id, (_, rows) in self.values().items() if rows >= LEAST_ROWS}

    def values(self) -> dict[str, tuple[str, int]]:
        """By id, each value's commonest spelling and its rows. Empty if there are too many."""
        found: dict[str, tuple[str, int]] = {}
        for cell, rows in self.cells.most_common() if self.cells else ():
            key = label_key(cell)
            text, before = found.get(id_of(key), (key if is_integer(key) else cell.strip(), 0))
            found[id_of(key)] = text, before + rows
        is_few = len(found) <= MOST_VALUES and len(self.cells or ()) <= MOST_SPELLINGS
        return found if is_few else {}

    def add(self, cells: Cells, numbers: Numbers, codes: tuple[float | str, ...]) -> None:
        if self.is_numeric:
            values = numbers.read(cells)[0]
            is_code = np.isin(values, [code for code in codes if not isinstance(code, str)])
            self._numbers += (values := values[np.isfinite(values) & ~is_code]).tobytes()
            self.filled += len(values)
        is_counted = self.cells is not None and len(self.cells) <= MOST_SPELLINGS
        if is_counted or not self.is_numeric:
            empty = empty_keys(codes)
            texts = Counter(as_texts(cells))
            filled = {cell: n for cell, n in texts.items() if label_key(cell) not in empty}
            self.filled += 0 if self.is_numeric else sum(filled.values())
            if self.cells is not None and is_counted:
                self.cells.update(filled)


@dataclass(frozen=True)
class WholeTable:
    """All of a device's files."""

    rows: int  # that are sound
    columns: dict[str, WholeColumn]  # by id
    is_partial: bool  # a file is left out, since its first line may be data
    # Of logs with one reading on each line: their own columns, and the seconds between readings.
    # A recording is shown as a table, so it names only its column of times.
    roles: dict[Role, str] = field(default_factory=dict)
    interval: float | None = None

    def suits(self, survey: Survey) -> bool:
        """Whether it has read as numbers just those columns whose numbers the fleet sums."""
        return all(
            own.is_numeric == bool(column.location)
            for column in survey.columns
            if not column.is_private and (own := self.columns.get(column.id))
        )


def read_whole_columns(
    path: Path, settings: DataSettings, query: StatsQuery, numeric: Container[str] | None = None
) -> WholeTable:
    """`numeric` are the ids of the columns to read as numbers. By default their cells decide."""
    columns: dict[str, WholeColumn] = {}
    files, unnamed = _files(path, settings)
    files = with_named_readings(files, settings, query)
    always, if_text = ({*map(_id, names)} for names in (query.count, query.count_if_text))
    if query.for_job:
        files = _with_target(path, files, query.count, unnamed)
    places = [_find_columns(file, columns) for file in files]
    if query.for_job:
        having = Counter(column for own in places for column in own.values())
        columns = {id: column for id, column in columns.items() if having[column] == len(files)}
        places = [{at: c for at, c in own.items() if having[c] == len(files)} for own in places]
    for id, column in columns.items():
        has_numbers = column.kinds.total() > 2 * column.text_cells
        column.is_numeric = has_numbers if numeric is None else id in numeric
        if id in always or (id in if_text and column.text_cells and not column.is_numeric):
            column.cells = Counter()
    for file, own in zip(files, places, strict=True):
        for column in _repeating(file, own).values():
            column.once = WholeColumn(column.name, is_numeric=True) if column.is_numeric else None
    rows = sum(_read(*own, settings) for own in zip(files, places, strict=True))
    is_partial = any(is_data_file(file.path.name) for file in unnamed)
    if not (logs := [file for file in files if isinstance(file, NamedReadings)]):
        is_recorded = any(isinstance(file, WideRecording) for file in files)
        return WholeTable(rows, columns, is_partial, {Role.TIME: TIME} if is_recorded else {})
    log = logs[0].settings
    roles = {Role.NAMES: log.names_from, Role.VALUES: log.values_from, Role.SERIES: log.series}
    roles |= zip((Role.TIME, Role.CLOCK), log.times, strict=False)
    interval = _interval(logs, columns, query) if log.times else None
    named = {role: name for role, name in roles.items() if name}
    return WholeTable(rows, columns, is_partial, named, interval)


def _interval(
    logs: list[NamedReadings], columns: dict[str, WholeColumn], query: StatsQuery
) -> float:
    """The seconds between the readings that the job is likely to use, in logs like the first."""
    names = [column.name for column in columns.values() if column.holds == Holds.NUMBERS]
    alike = [own.log for own in logs if own.settings == logs[0].settings]
    used = [*query.count, *(query.count_if_text or names)]
    return usual_interval(sampled(alike), logs[0].settings, used)


def _id(name: str) -> str:
    return id_of(column_key(name))


def _files(path: Path, settings: DataSettings) -> tuple[list[ColumnFile], list[ColumnFile]]:
    """The files whose column names may be sent, and those whose first line may be data."""
    files = column_files(path, settings) if path.exists() else []
    if not files:
        raise DeviceError("no_data", f"{path} holds no table with rows. Check --data.")
    # One file that shows a line to be a header shows it for all that begin with that line.
    if not (headers := {tuple(file.names) for file in files if not file.names_may_be_data()}):
        raise _no_header(files[0])
    named = [file for file in files if tuple(file.names) in headers]
    return named, [file for file in files if tuple(file.names) not in headers]


def _no_header(file: ColumnFile) -> DeviceError:
    return DeviceError(
        "no_header",
        f"The first line of {file.path} may be data, so it is not sent as names. "
        "Name the columns with --columns A,B,C.",
    )


def _with_target(
    path: Path, files: list[ColumnFile], targets: tuple[str, ...], unnamed: list[ColumnFile]
) -> list[ColumnFile]:
    """The files that a job would train on. A device that could not train has no say in the job."""

    def has_target(file: ColumnFile) -> bool:
        pairs = product(file.names, targets)
        return any(_id(name) == _id(target) or could_be(name, target) for name, target in pairs)

    if not (usable := list(filter(has_target, files))):
        if doubted := next(filter(has_target, unnamed), None):
            raise _no_header(doubted)
        raise DeviceError("no_target", f"No table in {path} has a column {quoted(targets[0])}.")
    others = (file for file in {*files} - {*usable} if is_data_file(file.path.name))
    if _bytes(others) > _bytes(usable):  # by which rule a device refuses to train
        raise DeviceError(
            "other_tables",
            f"Most of {path} is in tables without {quoted(targets[0])}. Choose some with --files.",
        )
    return usable


def _bytes(files: Iterable[ColumnFile]) -> int:
    """The path of a recording is that of its folder."""
    return sum(version.size for file in files for version in Listing.of(file.path).versions)


def _find_columns(file: ColumnFile, columns: dict[str, WholeColumn]) -> dict[int, WholeColumn]:
    """The file's columns by place. Those that no earlier file had are added to `columns`."""
    places, ids = {}, list(map(_id, file.names))
    if len(columns.keys() | ids) > MOST_COLUMNS:
        raise DeviceError("too_many_columns", f"Statistics take {MOST_COLUMNS:,} columns at most.")
    repeated = {id for id, times in Counter(ids).items() if times > 1}
    for place, cells in enumerate(sample_columns(file)):
        name, id = file.names[place], ids[place]
        if not name:
            continue
        if id in repeated:  # such as `t` and `T`, or the sensors of one logger
            file.columns([name])  # refuses a name that stands twice
            id = id_of(name)
        places[place] = column = columns.setdefault(
            id, WholeColumn(name if ids[place] in repeated else shared_name(name))
        )
        column.in_log |= isinstance(file, NamedReadings)
        column.kinds[kind := holds(name, cells)] += len(cells)
        column.text_cells += len(cells) if kind != Holds.NUMBERS and is_text(cells) else 0
    return places


def _read(file: ColumnFile, columns: dict[int, WholeColumn], settings: DataSettings) -> int:
    numeric = [place for place, column in columns.items() if column.is_numeric]
    marked = (file.log, [file.values_at]) if isinstance(file, NamedReadings) else (file, numeric)
    mark = cache(lambda: settings.decimal or decimal_mark(*marked))
    readers = {at: Numbers(mark, settings.missing_in(own.name)) for at, own in columns.items()}

    def add(column: WholeColumn | None, place: int, cells: Cells) -> None:
        try:
            if column:
                column.add(cells, readers[place], settings.missing_in(column.name))
        except MixedUnits as units:
            raise units.error(file.path, columns[place].name) from None

    rows, repeating = 0, _repeating(file, columns)
    for chunk in file.chunks(list(columns)) if columns else ():
        rows += len(chunk.lines) - len(chunk.states)  # the cells of a damaged row are empty
        for (place, column), cells in zip(columns.items(), chunk.columns, strict=True):
            add(column, place, cells)
            if place not in repeating:
                add(column.once, place, cells)
        check_unpacked(file.path, 4 * rows * len(marked[1]))
    if isinstance(file, WideRecording):
        for place, column in repeating.items():
            for cells in file.messages(place):
                add(column.once, place, cells)
    return rows


def _repeating(file: ColumnFile, columns: dict[int, WholeColumn]) -> dict[int, WholeColumn]:
    """The columns in which one message may fill many rows: a recording's, except its times."""
    is_recording = isinstance(file, WideRecording)
    return {place: own for place, own in columns.items() if is_recording and place > 0}
