"""A Parquet file, read by pyarrow, which is an optional extra."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fedbus_core.errors import DeviceError
from fedbus_edge_client.data.cells.numbers import Cells
from fedbus_edge_client.data.formats.columns import CHUNK_CELLS, Chunk, ColumnFile


class ParquetFile(ColumnFile):
    """One Parquet file. The fields of a struct are columns, as `struct.field`."""

    row_word = "row"

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._opened() as file:
            self.names = _flat(file.schema_arrow.empty_table()).column_names

    def chunks(self, columns: Sequence[int]) -> Iterator[Chunk]:
        names, first = [self.names[at] for at in columns], 1
        with self._opened() as file:
            import pyarrow

            size = 4 * CHUNK_CELLS // len(names) + 1
            for batch in file.iter_batches(size, columns=list(set(names)), use_threads=False):
                table = _flat(pyarrow.Table.from_batches([batch]))
                cells = [_cells(table.column(name).combine_chunks()) for name in names]
                yield Chunk(cells, np.arange(first, first + len(table)))
                first += len(table)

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


def _flat(table: Any) -> Any:
    while (flatter := table.flatten()).column_names != table.column_names:
        table = flatter
    return table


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
