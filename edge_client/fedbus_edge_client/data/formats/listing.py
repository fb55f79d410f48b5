"""Which files of a folder hold data, and whether one has changed."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fedbus_edge_client.data.cells.names import listed
from fedbus_edge_client.data.formats.patterns import Levels, Patterns

NAMED = 10  # unreadable files that are reported one by one. Any more are only counted
# How the names of lock files and other litter begin.
HIDDEN = (".", "~$", "__MACOSX", "Thumbs.db", "desktop.ini")
SIDE_FILES = ("-wal", "-shm", "-journal")  # SQLite's own
_ROTATED = r"([-._]?\d[-._\dt:]*)?(\.gz)?$"
_DATA = re.compile(r"\.npz$|\.(csv|tsv|jsonl|ndjson|parquet|pq|sqlite3?|db3?)" + _ROTATED, re.I)
_PERHAPS_DATA = re.compile(r"\.(txt|dat|data|log|tab|json|asc|prn)" + _ROTATED + r"|\.gz$", re.I)


class FileVersion(NamedTuple):
    """Identifies one state of a file on disk. Versions sort from old to new."""

    modified: int
    path: str
    size: int
    inode: int

    @classmethod
    def of(cls, path: str) -> "FileVersion":
        status = os.stat(path)
        modified, size = status.st_mtime_ns, status.st_size
        with suppress(FileNotFoundError):  # SQLite keeps its newest rows in a file beside it
            if (log := os.stat(path + "-wal")).st_size:
                modified, size = max(modified, log.st_mtime_ns), size + log.st_size
        return cls(modified, path, size, status.st_ino)

    @property
    def content(self) -> "FileVersion":
        """Stays the same when the file is renamed, where the file system numbers its files."""
        return self._replace(path="") if self.inode else self


class Listing(NamedTuple):
    """What is at a device's data path: the files that may hold data, oldest first, and the rest."""

    versions: list[FileVersion]
    others: list[str]

    @classmethod
    def of(cls, path: Path, patterns: Sequence[str] = ()) -> "Listing":
        """Patterns only select among the names that are found, so none can reach outside."""
        wanted = Patterns.of(patterns)
        if not path.is_dir():
            version = FileVersion.of(str(path))
            return cls([version] if wanted.selects(path.name) else [], [])
        versions, others = [], []
        for name in sorted(_below(path, wanted)):
            with suppress(FileNotFoundError):  # it has just been rotated away
                if may_be_data_file(name) and os.path.isfile(name):
                    versions.append(FileVersion.of(name))
                else:
                    others.append(os.path.relpath(name, path))
        return cls(sorted(versions), others)

    @property
    def paths(self) -> list[Path]:
        """The files that may hold data, sorted by name."""
        return [Path(name) for name in sorted(version.path for version in self.versions)]

    def notes(self, errors: Sequence[Exception]) -> list[str]:
        """Says which files are not used: the others, and those that gave these errors."""
        notes = [f"Passed over: {error}" for error in errors[:NAMED]]
        if len(errors) > NAMED:
            notes.append(f"Passed over {len(errors) - NAMED:,} more files that cannot be read.")
        if self.others:
            notes.append(
                f"Passed over {listed(self.others)}: "
                "data is in CSV, JSON Lines, SQLite, Parquet or .npz files, named as such."
            )
        return notes


def is_data_file(name: str) -> bool:
    """Whether the name is that of a table, or of a rotated one such as `log.csv.2.gz`."""
    return _DATA.search(name) is not None


def may_be_data_file(name: str) -> bool:
    """Also true for a name such as `log.txt`, where only the content can tell."""
    return is_data_file(name) or _PERHAPS_DATA.search(name) is not None


def _below(path: Path, patterns: Patterns) -> Iterator[str]:
    """A folder that links give several names is read once for each pattern, and a file once."""
    tried = defaultdict[str, set[Levels]](set)  # by real folder
    taken, wanted_in = set(), {str(path): patterns}
    for folder, folders, names in os.walk(path, onerror=_fail, followlinks=True):
        real = os.path.realpath(folder)
        wanted = Patterns(wanted_in.pop(folder).rests - tried[real])
        tried[real] |= wanted.rests
        below = {name: wanted.below(name) for name in folders if not name.startswith(HIDDEN)}
        folders[:] = sorted(name for name in below if below[name].rests)
        wanted_in |= {os.path.join(folder, name): below[name] for name in folders}
        for name in filter(wanted.selects, names):
            is_litter = name.startswith(HIDDEN) or name.endswith(SIDE_FILES)
            if not is_litter and (real, name) not in taken:
                taken.add((real, name))
                yield os.path.join(folder, name)


def _fail(error: OSError) -> None:
    raise error
