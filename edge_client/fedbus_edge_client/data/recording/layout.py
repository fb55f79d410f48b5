"""The files that `agent --record` writes: CSV, with one reading on each line.

A *run* lasts from a start of the agent, or from a moment at which the clock was set back, to the
next. Its times only rise. It is cut into *parts*, so that the oldest readings can be dropped.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.cells.names import column_key
from fedbus_edge_client.data.cells.numbers import as_text
from fedbus_edge_client.data.table import State

FOLDER = "recording"  # within the agent's --data
COLUMNS = TIME, SERIES, NAME, VALUE, EARLIER = "time", "series", "name", "value", "earlier"
# The [data] keys that read a recording, whatever a job says of its other files.
KEYS = {
    "time": TIME,
    "series": SERIES,
    "names_from": NAME,
    "values_from": VALUE,
    "decimal": ".",
    "encoding": None,
}
_PART = re.compile(r"run-(\d{6,12})-part-(\d{6,12})\.csv")


class Reading(NamedTuple):
    """One line of a recording."""

    time: float  # at which the gateway heard it, in whole microseconds
    series: str
    name: str
    value: str  # empty for no value, which ends a label
    earlier: bool = False  # no new reading: it repeats a label that still holds


class Part(NamedTuple):
    """One file of a recording. Parts sort from old to new."""

    run: int
    number: int

    @classmethod
    def named(cls, file_name: str) -> "Part | None":
        match = _PART.fullmatch(file_name)
        return cls(int(match[1]), int(match[2])) if match else None

    @property
    def file_name(self) -> str:
        return f"run-{self.run:06}-part-{self.number:06}.csv"


def is_recording(header: Sequence[str]) -> bool:
    """Whether this is a recording's header, even if its owner has added or respelled columns."""
    return len(header) <= 2 * len(COLUMNS) and set(COLUMNS) <= set(map(column_key, header))


def states_of(earlier: Sequence[Any]) -> NDArray[np.uint8]:
    """The state of each line, from its cell in the column `earlier`."""
    states = {
        cell: State.EARLIER if as_text(cell).strip() else State.SOUND for cell in set(earlier)
    }
    return np.fromiter(map(states.__getitem__, earlier), np.uint8, len(earlier))


def for_recording(settings: DataSettings) -> DataSettings:
    """The settings with `KEYS`, so that a job written for tables also reads a recording."""
    return settings.model_copy(update=KEYS)
