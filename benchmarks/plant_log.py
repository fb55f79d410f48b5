"""A made-up log of a plant's pumps, in each data format, as untidy as such logs are.

It has times, four pumps in turn, columns of text, counters, readings on many scales, and gaps.
"""

import csv
import gzip
import json
import sqlite3
from contextlib import closing

import numpy as np
import pyarrow.parquet

PUMPS, SENSORS, TARGET = 4, 20, "state"
ENDINGS = {
    "CSV": ".csv",
    "gzipped CSV": ".csv.gz",
    "JSON Lines": ".jsonl",
    "SQLite": ".sqlite",
    "Parquet": ".parquet",
    ".npz": ".npz",
}


def readings(rows, seed):
    """The sensors' values, and the class that follows from them."""
    random = np.random.default_rng(seed)
    x = random.standard_t(5, (rows, SENSORS))
    wear = x[:, 0] + x[:, 1] * x[:, 2] + random.normal(0, 0.3, rows)
    places = np.arange(SENSORS)
    return (x * 10.0 ** (places % 5 - 1) + 50 * places).round(3), np.digitize(wear, [0.5, 2])


def columns(rows, seed):
    random, (x, y), row = np.random.default_rng([seed, 1]), readings(rows, seed), np.arange(rows)
    sensors = x.astype(object)
    sensors[:, -3:][random.random((rows, 3)) < 0.01] = None
    table = {
        "time": (np.datetime64("2026-03-01T00:00:00") + 10 * (row // PUMPS)).astype(str),
        "pump": np.char.add("pump ", (row % PUMPS).astype(str)),
        "mode": random.choice(["idle", "run", "flush, hot"], rows),
        "starts": random.poisson(3, rows),
        **{f"sensor {n} [bar]": sensors[:, n] for n in range(SENSORS)},
        TARGET: np.array(["good", "worn", "failing"])[y],
    }
    return {name: cells.tolist() for name, cells in table.items()}


def write_log(path, rows, seed=0):
    """The path's ending chooses the format. An .npz file has only the sensors and the class."""
    if path.suffix == ".npz":
        x, y = readings(rows, seed)
        np.savez(path, x=x, y=y)
        return
    table = columns(rows, seed)
    lines = zip(*table.values(), strict=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.table(table), path)
    elif path.suffix == ".sqlite":
        with closing(sqlite3.connect(path)) as database, database:
            database.execute(f"CREATE TABLE log ({', '.join(map(json.dumps, table))})")
            database.executemany(f"INSERT INTO log VALUES ({', '.join('?' * len(table))})", lines)
    elif path.suffix == ".jsonl":
        with path.open("w") as file:
            file.writelines(
                json.dumps(dict(zip(table, line, strict=True))) + "\n" for line in lines
            )
    else:
        with gzip.open(path, "wt", 1) if path.suffix == ".gz" else path.open("w") as file:
            csv.writer(file).writerows([list(table), *lines])
