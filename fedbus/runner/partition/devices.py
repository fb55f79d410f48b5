"""Gives each device of a one-machine run its data."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedbus.runner.partition.partitioners import SourceFile, distinct, groups, partition
from fedbus.runner.partition.source_file import NpzSource, Rows, TableSource
from fedbus_core import limits
from fedbus_core.errors import DeviceError, FedbusError
from fedbus_core.onnx.plan import ExampleSpec
from fedbus_core.settings.data import DataSettings
from fedbus_core.settings.job import Job
from fedbus_edge_client.data.cells.names import natural_order, quoted
from fedbus_edge_client.data.file_reader import column_files
from fedbus_edge_client.data.formats.detection import is_npz
from fedbus_edge_client.data.formats.listing import (
    HIDDEN,
    NAMED,
    SIDE_FILES,
    Listing,
    is_data_file,
    may_be_data_file,
)
from fedbus_edge_client.data.source import DataSource

DEFAULT_DEVICES = 10
NOTES = re.compile(r"(readme|licen[cs]e)(\..*)?|thumbs\.db|desktop\.ini", re.IGNORECASE)


def device_data(
    data: Path, *, devices: int | None, split: str, job: Job, scratch: Path
) -> dict[str, Path]:
    """Each device's id and the path of its data.

    If `data` is a folder, each entry in it is a device. A file is split into a file for each
    device. A time series is split into a folder for each, with a file for every unbroken stretch.
    Where the data names its devices, `devices` keeps only that many of them.
    """
    check_device_count(devices)
    with reading(data):
        if data.is_dir():
            if split != "iid":
                raise FedbusError(f"--split divides one file, and {data} is a folder. Name a file.")
            entries = device_entries(data, job)
            entries = entries[: _at_most(devices, len(entries), f"entries in {data}")]
            names = [entry.name if entry.is_dir() else _stem(entry) for entry in entries]
            return dict(zip(_ids(names), entries, strict=True))

        if not is_npz(data) and not may_be_data_file(data.name) and not job.data.target:
            raise FedbusError(
                f"Only a table or an .npz file can be split, not {data}. "
                "Give --data a folder with an entry for each device."
            )
        return deal(data, job.data, split, devices, job.seed, scratch).paths


class Parts(NamedTuple):
    """One file, dealt out."""

    paths: dict[str, Path]  # each device's data
    lines: dict[Path, Rows]  # for each line of each file that was written, its line in the source


def deal(
    data: Path, settings: DataSettings, split: str, devices: int | None, seed: int, scratch: Path
) -> Parts:
    """Writes each device's share of the file into `scratch`."""
    source = (NpzSource if is_npz(data) else TableSource)(data, settings)
    if not len(source):
        raise FedbusError(f"{data} holds no rows. Check --data.")
    span = (settings.window or 1) + (settings.horizon or 0)
    window = (span if source.is_series else 1) * source.lines_in_a_row()
    place = np.argsort(source.in_order())  # of each row, along its series
    interleaved = False
    if split.startswith("by:"):
        names, parts = _by_column(source, split.removeprefix("by:"), devices)
        parts = [rows[np.argsort(place[rows])] for rows in parts]
        # Where devices' rows are interleaved, another device's row is no gap in a series.
        turns = [len(turn) for rows in parts for turn in _stretches(rows, place, [], False)]
        interleaved = bool(np.median(turns) < window)
    else:
        parts = partition(source, split, devices or DEFAULT_DEVICES, window, seed)
        names = numbered_devices(len(parts))

    scratch.mkdir(parents=True, exist_ok=True)
    paths, files = {}, {}
    for device, rows in zip(_ids(names), parts, strict=True):
        if window == 1:
            paths[device] = scratch / f"{device}{source.ending}"
            files[paths[device]] = rows
        else:
            paths[device] = scratch / device
            paths[device].mkdir()
            for stretch in _stretches(rows, place, source.breaks, interleaved):
                files[paths[device] / f"{stretch[0]:010}{source.ending}"] = stretch
    return Parts(paths, {path: source.write(path, rows) for path, rows in files.items()})


def check_device_count(devices: int | None) -> None:
    if devices is not None and not 1 <= devices <= limits.DEVICES_IN_ROUND:
        raise FedbusError(f"--devices is {devices}. Give 1 to {limits.DEVICES_IN_ROUND:,}.")


def numbered_devices(count: int) -> list[str]:
    """Ids for devices that the data does not name, padded with zeros so that they sort."""
    return [f"device-{number:0{len(str(count))}}" for number in range(1, count + 1)]


@contextmanager
def reading(data: Path) -> Iterator[None]:
    """Turns a fault in reading `data` into an error for the user, who owns the data in a run."""
    try:
        data.stat()
        yield
    except OSError as error:
        raise FedbusError(f"{error.filename or data}: {error.strerror}. Check --data.") from None
    except DeviceError as error:
        raise FedbusError(str(error)) from None


def _stem(file: Path) -> str:
    return Path(file.name.removesuffix(".gz")).stem


def _holds_data(file: Path, job: Job) -> bool:
    """A name such as pump.txt promises nothing, so such a file must have the job's columns."""
    with suppress(DeviceError):
        return is_data_file(file.name) or (
            may_be_data_file(file.name) and bool(column_files(file, job.data))
        )
    return False


def passed_over(data: Path, job: Job, spec: ExampleSpec) -> list[str]:
    """Names the files in a folder of devices that no device uses, since a run shows no logs."""
    if not data.is_dir():
        return []
    used = device_entries(data, job)
    names = sorted(entry.name for entry in set(data.iterdir()).difference(used))
    rest = [name for name in names if not name.startswith(HIDDEN) and not name.endswith(SIDE_FILES)]
    notes = Listing([], rest).notes([])
    for folder in filter(Path.is_dir, used):
        with suppress(DeviceError):  # the device will fail with it
            notes += DataSource(folder, job.data, spec).load().passed_over
    return list(dict.fromkeys(notes))[: 2 * NAMED]


def device_entries(folder: Path, job: Job) -> list[Path]:
    """The files and subfolders that each make a device, in order."""
    entries = [
        entry
        for entry in folder.iterdir()
        if not entry.name.startswith(HIDDEN) and not entry.name.endswith(SIDE_FILES)
        if not NOTES.fullmatch(entry.name)
    ]
    reads_tables = job.model.is_onnx or not job.model.file  # trees and statistics have no file
    if reads_tables and any(is_data_file(e.name) for e in entries):
        entries = [entry for entry in entries if entry.is_dir() or _holds_data(entry, job)]
    if not entries:
        raise FedbusError(f"{folder} is empty. Put a file or a folder in it for each device.")
    return sorted(entries, key=lambda entry: (natural_order(entry.name), entry.name))


def _by_column(
    source: SourceFile, column: str, devices: int | None
) -> tuple[list[str], list[Rows]]:
    values = source.column(column)
    if values.size != len(values):
        raise FedbusError(f"{quoted(column)} has several values in a row. Split by another array.")
    if source.last_is_open and len(values) > 1 and not (values[:-1] == values[-1]).any():
        values = values[:-1]  # the last line may end halfway through a device's name
    names, owners = distinct(values.ravel())
    parts = groups(owners, len(names))
    if "" in names:
        first = parts[names.index("")][0] + 1
        raise FedbusError(f"Row {first} of the data has no {quoted(column)}. Name its device.")
    if devices is None and len(names) > min(limits.DEVICES_IN_ROUND, max(10, len(values) // 2)):
        raise FedbusError(
            f"{quoted(column)} has {len(names):,} different values in {len(values):,} rows. "
            "Split by the column that names the device."
        )
    count = _at_most(devices, len(names), f"different values of {quoted(column)}")
    return names[:count], parts[:count]


def _stretches(rows: Rows, place: Rows, breaks: Sequence[int], interleaved: bool) -> list[Rows]:
    gaps = np.diff(np.searchsorted(breaks, rows, side="right")) > 0
    if not interleaved:
        gaps |= np.diff(place[rows]) > 1
    return np.split(rows, np.flatnonzero(gaps) + 1)


def _at_most(devices: int | None, available: int, what: str) -> int:
    if devices is not None and devices > available:
        raise FedbusError(f"--devices is {devices}, but there are {available} {what}. Lower it.")
    return devices or available


def _ids(names: Sequence[str]) -> list[str]:
    """Makes valid ids of the names. They differ even ignoring case, since they name files."""
    ids, taken, repeats = [], set(), defaultdict[str, int](lambda: 1)
    for name in names:
        letters = unicodedata.normalize("NFKD", name)
        letters = "".join(letter for letter in letters if not unicodedata.combining(letter))
        stem = re.sub(r"[^A-Za-z0-9_.-]+", "-", letters).strip("_.-")[:56] or "device"
        own = name if re.fullmatch(limits.ID_PATTERN, name) else stem
        while own.lower() in taken:
            repeats[stem.lower()] += 1
            own = f"{stem}-{repeats[stem.lower()]}"
        taken.add(own.lower())
        ids.append(own)
    return ids
