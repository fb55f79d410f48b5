"""Finds the column that tells the machines in one file apart, or asks for it."""

import re

import numpy as np
from numpy.typing import NDArray

from fedbus_core.errors import DeviceError
from fedbus_core.stats.holds import Holds
from fedbus_edge_client.data import counters
from fedbus_edge_client.data.cells.labels import label_key
from fedbus_edge_client.data.cells.names import column_key, is_integer, listed
from fedbus_edge_client.data.column_kinds import CALENDAR_NAME, Sample, hashed_cells
from fedbus_edge_client.data.formats.columns import ColumnFile

Groups = NDArray[np.int64]  # for each row, a number that it shares with the rest of its group

INFLUX_TABLE = "table"  # numbers the parts of an export from InfluxDB, and names no machine
FEWEST_ROWS = 5  # of a machine, on average
FEW = 0.05  # of the rows: repeated times or empty cells that any log may have
# A column with more values than this, times the most rows that share a time, names no machines.
MACHINES_FOR_A_TIME = 4
SPLIT = 1.5  # values for each time, on average, in a column that may name machines
DAYS = {"mon", "tue", "wed", "thu", "fri", "sat", "sun"}
LIKELIEST_FIRST = Holds.IDS, Holds.TEXT, Holds.COUNTER, Holds.NUMBERS


def machine_column(
    logs: list[ColumnFile],
    time: list[str],
    sample: Sample,
    kinds: dict[str, Holds],
    *,
    names_from: str | None,
    window: int | None = None,
) -> list[str]:
    """One of the columns in `kinds`, or none if each file is of one machine."""
    names = [n for kind in LIKELIEST_FIRST for n in kinds if kinds[n] == kind]
    names = [n for n in names if _could_name(n, sample[n], kinds[n])]
    if not names:
        return []
    sensor = [names_from] if names_from else []
    tables = [hashed_cells(file, [*names, *sensor, *time]) for file in logs]
    files = np.repeat(np.arange(len(tables)), [table.shape[1] for table in tables])
    cells = np.concatenate(tables, axis=1)
    is_timed = cells[len(names) :].all(axis=0)
    files, cells = files[is_timed], cells[:, is_timed]
    # A column that is the same all through a file, or for each sensor, names no machine.
    whole = _groups(files, *cells[len(names) :][: len(sensor)])
    least = max(window or 0, FEWEST_ROWS)
    columns = {}
    for name, own in zip(names, cells, strict=False):
        known = own != 0
        varies = _count(whole[known], own[known]) > _count(whole[known])
        if varies and known.mean() > 1 - FEW and _count(own) * least <= len(own):
            columns[name] = _groups(files, own)
    if not columns:
        return []

    found: list[str] = []
    doubtful: list[str] = []
    if time:
        found, doubtful = _by_times(
            columns, _groups(files, *cells[len(names) :]), kinds, len(tables)
        )
    if not found and not doubtful:
        found, doubtful = _by_order(columns, files == files[0], sample, kinds)
        doubtful = [] if time else doubtful  # times that go on show one machine's phases
    found = [name for name in found if kinds[name] == kinds[found[0]]]
    # Of a site and its devices, or of a device's name and its number, one column tells all.
    for name in found:
        if all(_count(columns[name], columns[other]) == _count(columns[name]) for other in found):
            return [name]
    if unclear := found or doubtful:
        raise DeviceError(
            "several_machines",
            f"{logs[0].path} may hold several machines, told apart by {listed(unclear)}. "
            'Give --series the one column that names the machine, or "" if there is only one.',
        )
    return []


def _could_name(name: str, cells: list[str], kind: Holds) -> bool:
    values = set(cells)
    if not name or name == INFLUX_TABLE or len(values) * FEWEST_ROWS > len(cells):
        return False
    if CALENDAR_NAME.fullmatch(column_key(name)) or {v.strip()[:3].lower() for v in values} <= DAYS:
        return False  # the days of the week come in turns, as machines do
    return kind in (Holds.IDS, Holds.TEXT) or all(is_integer(label_key(own)) for own in values)


def _by_times(
    columns: dict[str, Groups], times: Groups, kinds: dict[str, Holds], files: int
) -> tuple[list[str], list[str]]:
    """The columns under which no time repeats; and those that only lessen the repeats."""
    rows, distinct = len(times), _count(times)
    if rows - distinct <= FEW * rows:
        return [], []
    most = MACHINES_FOR_A_TIME * np.bincount(times).max() * files
    pairs = {
        name: _count(times, own)
        for name, own in columns.items()
        if kinds[name] == Holds.IDS or _count(own) <= most
    }
    if found := [name for name in pairs if rows - pairs[name] <= FEW * (rows - distinct)]:
        return found, []
    # The times are coarse, or it takes two columns to name a machine.
    split = [n for n in pairs if pairs[n] >= SPLIT * distinct and kinds[n] != Holds.NUMBERS]
    return (split, []) if [kinds[name] for name in split] == [Holds.IDS] else ([], split)


def _by_order(
    columns: dict[str, Groups],
    in_first_file: NDArray[np.bool_],
    sample: Sample,
    kinds: dict[str, Holds],
) -> tuple[list[str], list[str]]:
    """The columns of ids, or of names in turns or numbered; and other names that never return."""
    found: list[str] = []
    doubtful: list[str] = []
    for name, own in columns.items():
        if kinds[name] == Holds.IDS:
            found.append(name)
        elif kinds[name] == Holds.TEXT:
            if counters.come_in_turns(own[in_first_file]):
                found.append(name)
            elif counters.come_in_blocks(own):
                stems = {re.sub(r"\d+", "0", cell.strip()) for cell in set(sample[name])}
                (found if len(stems) == 1 else doubtful).append(name)
    return found, doubtful


def _groups(*columns: NDArray[np.int64]) -> Groups:
    """Numbers from 0, equal for the rows that agree in all the columns."""
    groups = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        values, places = np.unique(column, return_inverse=True)
        groups = np.unique(groups * len(values) + places, return_inverse=True)[1]
    return groups


def _count(*columns: NDArray[np.int64]) -> int:
    return int(_groups(*columns).max(initial=-1)) + 1
