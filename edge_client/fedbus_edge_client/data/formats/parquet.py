"""A Parquet file, read by pyarrow, which is an optional extra."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fedbus_core.errors import DeviceError
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.cells.names import column_key
from fedbus_edge_client.data.cells.numbers import Cells
from fedbus_edge_client.data.formats.columns import (
    CHUNK_CELLS,
    CHUNK_ROWS,
    MOST_NAMES,
    Chunk,
    ColumnFile,
)

FIRST_ROWS = 1024  # that show how long the lists in a column are


class ParquetFile(ColumnFile):
    """One Parquet file. Fields and places in a list are columns: `motor.current`, `axes.0`."""

    row_word = "row"

    def __init__(self, path: Path, settings: DataSettings) -> None:
        self.path = path
        with self._opened() as file:
            from pyarrow import types

            # For each of the file's own columns, the names of those that it holds.
            inner = {field.name: {field.name: None} for field in file.schema_arrow}
            nested = [field.name for field in file.schema_arrow if types.is_nested(field.type)]
            inner |= {name: {} for name in nested}
            wanted = set(map(column_key, settings.file_columns)) - set(map(column_key, inner))
            for batch in _batches(file, nested, FIRST_ROWS) if nested else ():
                for root in nested:
                    inner[root] |= dict.fromkeys(name for name, _ in _flat(root, batch[root]))
                    wanted -= set(map(column_key, inner[root]))
                if not wanted:  # else a list may grow longer further down
                    break
            self._roots = {name: root for root, names in inner.items() for name in names}
            self.names = [name for root in file.schema_arrow.names for name in inner[root]]

    def chunks(self, columns: Sequence[int]) -> Iterator[Chunk]:
        names, first = [self.names[at] for at in columns], 1
        roots = {self._roots[name] for name in names}
        width = sum(root in roots for root in self._roots.values())
        with self._opened() as file:
            for batch in _batches(file, list(roots), max(4 * CHUNK_CELLS // width, CHUNK_ROWS)):
                arrays = dict(pair for root in roots for pair in _flat(root, batch[root]))
                gaps = [None] * len(batch)
                cells = [_cells(arrays[name]) if name in arrays else gaps for name in names]
                yield Chunk(cells, np.arange(first, first + len(batch)))
                first += len(batch)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            import pyarrow.parquet
        except ImportError:
            text = f"{self.path} is a Parquet file. To read it: pip install 'fedbus[parquet]'"
            raise DeviceError("needs_parquet", text) from None
        try:
            with pyarrow.parquet.ParquetFile(
                self.path, buffer_size=2**16, pre_buffer=False
            ) as file:
                yield file
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise DeviceError("bad_file", f"{self.path} cannot be read: {error}") from None


def _batches(file: Any, columns: list[str], rows: int) -> Any:
    return file.iter_batches(rows, columns=columns, use_threads=False)


def _flat(name: str, array: Any) -> Iterator[tuple[str, Any]]:
    """The plain columns within this one, by name. A list that is too short gives a gap."""
    import pyarrow
    from pyarrow import types

    kind = array.type
    if types.is_struct(kind):
        for field, inner in zip(kind, array.flatten(), strict=True):
            yield from _flat(f"{name}.{field.name}", inner)
    elif types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        lengths = array.value_lengths().fill_null(0).to_numpy()
        values, starts = array.flatten(), np.cumsum(lengths) - lengths
        for at in range(min(lengths.max(initial=0), MOST_NAMES)):
            places = pyarrow.array(starts + at, mask=lengths <= at)
            yield from _flat(f"{name}.{at}", values.take(places))
    else:
        yield name, array


def _cells(array: Any) -> Cells:
    from pyarrow import types

    if types.is_floating(array.type) or (types.is_integer(array.type) and not array.null_count):
        return np.asarray(array.to_numpy(zero_copy_only=False))
    if types.is_nested(array.type):
        return list(map(str, array.to_pylist()))
    if types.is_timestamp(array.type):
        array = array.cast(f"timestamp[{array.type.unit}]")  # in UTC
    if types.is_temporal(array.type) or types.is_decimal(array.type):
        array = array.cast("string")
    return list(array.to_pylist())
