"""What a device remembers of its series, so that it can number their rows once old ones are cut.

An agent keeps this in the file `landmarks` of its state folder.
"""

import threading
from collections.abc import Collection, Iterable
from typing import ClassVar, NamedTuple

import msgpack

from fedbus_core.machine.folder import Folder
from fedbus_edge_client.state import keep_state_file, read_state_file

FILE = "landmarks"
MOST = 50_000  # beyond this, those that were read longest ago are forgotten


class Landmark(NamedTuple):
    """A run of rows that occurs only once in a series, and its place there."""

    key: int  # a hash of the rows
    row: int  # counted from the first row that the series ever had
    first: int  # rows that had been cut from the series' head
    phase: float  # picks the series' held-out stretches
    path: int  # a hash of the file's path

    @property
    def series(self) -> tuple[int, float, int]:
        """Equal for the landmarks from one read of a series."""
        return self.path, self.phase, self.first


class Landmarks:
    """The landmarks of the series that have been read. Without a folder, only in memory."""

    # Of the agent that this process runs. It is global because a user's trainer calls `load_data`
    # with only a path and settings, and must get the same split as the built-in one.
    of_agent: ClassVar["Landmarks | None"] = None

    def __init__(self, folder: Folder | None = None) -> None:
        self._folder, self._lock = folder, threading.Lock()
        stored = read_state_file(folder, FILE, _decode) if folder else None
        self._known = dict.fromkeys(stored or ())  # an ordered set, the most recently read last

    def all(self) -> list[Landmark]:
        with self._lock:
            return list(self._known)

    def replace(self, old: Iterable[Landmark], new: Collection[Landmark]) -> None:
        """`new` take the place of all landmarks of the series that `old` belong to."""
        outdated, fresh = {landmark.series for landmark in old}, set(new)
        with self._lock:
            is_changed = not fresh <= self._known.keys()
            kept = (own for own in self._known if own.series not in outdated and own not in fresh)
            self._known = dict.fromkeys([*kept, *new][-MOST:])
            if is_changed and self._folder:
                keep_state_file(self._folder, FILE, msgpack.packb(list(self._known)))


def _decode(content: bytes) -> list[Landmark]:
    return [Landmark(*fields) for fields in msgpack.unpackb(content)]
