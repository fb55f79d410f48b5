"""JSON Lines: an object on each line. Nested keys are joined by dots."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from pydantic_core import from_json

from fedbus_core.errors import DeviceError
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.cells.names import column_key
from fedbus_edge_client.data.formats.columns import MOST_NAMES, Chunk, ColumnFile
from fedbus_edge_client.data.formats.text import BLOCK, GLANCE, TextFile
from fedbus_edge_client.data.table import State

_NESTED = {dict, list}


class JsonLinesFile(ColumnFile):
    """One JSON Lines file. A key that a line lacks is a gap."""

    def __init__(self, text: TextFile, settings: DataSettings) -> None:
        self.path, self._text = text.path, text
        names: dict[str, Any] = {}
        wanted, has_lines = set(map(column_key, settings.file_columns)), False
        for _, objects in self._objects():  # a sensor may start late, so this reads on for it
            count, has_lines = len(names), True
            for found in filter(None, objects):
                names |= found
            if len(names) > count:
                wanted -= set(map(column_key, islice(names, count, None)))
            if (names and not wanted) or len(names) > MOST_NAMES:
                break
        if has_lines and not names:
            raise DeviceError(
                "unknown_format",
                f"{self.path} looks like JSON, but not like JSON Lines. "
                "Write one whole object on each line.",
            )
        self.names = list(names)

    def glance(self, columns: Sequence[int]) -> Iterator[Chunk]:
        return self.chunks(columns, GLANCE)

    def chunks(self, columns: Sequence[int], first_block: int = BLOCK) -> Iterator[Chunk]:
        keys = [self.names[at] for at in columns]
        for lines, objects in self._objects(first_block):
            states = {at: State.BAD_ROW for at, found in enumerate(objects) if found is None}
            rows = [found or {} for found in objects]
            yield Chunk([[row.get(key) for row in rows] for key in keys], np.array(lines), states)

    def _objects(
        self, first_block: int = BLOCK
    ) -> Iterator[tuple[list[int], list[dict[str, Any] | None]]]:
        """A block of lines that hold something: their numbers, and their objects or None."""
        first = 1
        for lines, ended in self._text.blocks(first_block):
            numbers = [first + at for at, line in enumerate(lines) if line.strip(" \t[],")]
            objects = [_object(lines[number - first]) for number in numbers]
            if objects and (ended or objects[0] is not None):
                yield numbers, objects
            first += len(lines)


def _object(line: str) -> dict[str, Any] | None:
    try:
        found = from_json(line.rstrip(" ,"))  # an array may have an object on each line
    except ValueError:
        return None
    if not isinstance(found, dict):
        return None
    return found if _NESTED.isdisjoint(map(type, found.values())) else dict(flattened(found))


def flattened(
    value: dict[str, Any] | list[Any], prefix: str = "", depth: float = math.inf
) -> Iterator[tuple[str, Any]]:
    """Each plain value, with its keys joined by dots. `RecursionError` past `depth` levels."""
    if depth < 1:
        raise RecursionError
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        if type(inner) in _NESTED:
            yield from flattened(inner, f"{prefix}{key}.", depth - 1)
        else:
            yield f"{prefix}{key}", inner
