"""Writes logs in each format, and reads them back as a device does."""

import gzip
import json
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from fedbus_core.onnx.plan import X, Y
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.source import DataSource

FORMATS = "csv", "csv.gz", "txt", "jsonl", "jsonl.gz", "db", "parquet"


def write(path, names, rows):
    """In the format that the name ends in. None is a gap."""
    kind = path.name.removesuffix(".gz").rpartition(".")[2]
    if kind == "db":
        with closing(sqlite3.connect(path)) as database, database:
            database.execute(f"CREATE TABLE log ({', '.join(map(json.dumps, names))})")
            database.executemany(f"INSERT INTO log VALUES ({','.join('?' * len(names))})", rows)
    elif kind == "parquet":
        arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        parquet.write_table(arrow.table(list(map(list, zip(*rows, strict=True))), names), path)
    else:
        separator, gap = ("  ", "NaN") if kind == "txt" else (",", "")
        lines = [separator.join(gap if c is None else str(c) for c in r) for r in [names, *rows]]
        if kind == "jsonl":
            lines = [json.dumps(dict(zip(names, row, strict=True))) for row in rows]
        content = "".join(line + "\n" for line in lines).encode()
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def load(path, spec=None, **keys):
    return DataSource(path, DataSettings(**{"holdout": 0} | keys), spec).load()


def arrays(examples):
    batch = examples.take(np.arange(len(examples)))
    return batch[X], batch.get(Y)
