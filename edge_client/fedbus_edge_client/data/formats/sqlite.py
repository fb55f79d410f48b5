"""A table of an SQLite file, which a logger may be writing to."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from fedbus_core.errors import DeviceError
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.cells.names import column_key, listed
from fedbus_edge_client.data.formats.columns import CHUNK_CELLS, CHUNK_ROWS, Chunk, ColumnFile

TABLES = """
    SELECT name, type FROM sqlite_master
    WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite!_%' ESCAPE '!'
"""


class SqliteFile(ColumnFile):
    """The table that has the job's columns, or the one that the job names."""

    row_word = "row"

    def __init__(self, path: Path, settings: DataSettings) -> None:
        self.path = path
        with self._connection() as database:
            kinds = dict(database.execute(TABLES))
            tables = {
                name: [row[1] for row in database.execute(f"PRAGMA table_info({_name(name)})")]
                for name in kinds
                if settings.table is None or name.lower() == settings.table.lower()
            }
        wanted = set(map(column_key, settings.file_columns))
        fit = {
            name: (len(wanted.intersection(map(column_key, columns))), kinds[name] == "table")
            for name, columns in tables.items()
        }
        best = [name for name in fit if fit[name] == max(fit.values())]
        if kinds and len(best) != 1:
            raise DeviceError(
                "which_table",
                f"{path} has the tables {listed(best or list(kinds))}. "
                "Name one with `fedbus init --table`, or with table under [data].",
            )
        self._table = str(best[0]) if best else ""
        self.names = tables.get(self._table, [])

    def chunks(self, columns: Sequence[int]) -> Iterator[Chunk]:
        names = ", ".join(_name(self.names[at]) for at in columns)
        with self._connection() as database:
            # An index that covers the columns would give the rows in its own order.
            cursor = database.execute(f"SELECT {names} FROM {_name(self._table)} NOT INDEXED")
            first = 1
            while rows := cursor.fetchmany(max(CHUNK_CELLS // len(columns), CHUNK_ROWS)):
                yield Chunk(list(zip(*rows, strict=True)), np.arange(first, first + len(rows)))
                first += len(rows)

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        try:
            address = f"{self.path.absolute().as_uri()}?mode=ro"
            with closing(sqlite3.connect(address, uri=True)) as database:
                database.text_factory = lambda text: text.decode(errors="replace")
                yield database
        except sqlite3.Error as error:
            raise DeviceError("bad_file", f"{self.path} cannot be read: {error}.") from None


def _name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
