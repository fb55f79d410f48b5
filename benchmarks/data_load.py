"""Time and memory for a device to load its data: python benchmarks/data_load.py [ROWS] [STYLE...]

Each file is loaded in a fresh process. Memory is the growth of its peak over the load (Linux).
Then a folder of many small files is loaded, rotated and loaded again.
"""

import gzip
import json
import re
import sqlite3
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.source import DataSource

FEATURES = [f"sensor_{n}" for n in range(10)]
NAMES = ["time", *FEATURES, "state"]
WINDOWS = {"window": 64, "stride": 8}
STYLES = {
    "clean": {},
    "decimal commas": {},
    "spaces": {},
    "quoted times": {},
    "gzip": {},
    "1% empty cells": {},
    "1% damaged lines": {},
    "windows": WINDOWS,
    "windows, gaps filled": WINDOWS | {"gaps": "fill"},
    "windows by time": WINDOWS | {"time": "time"},
    "a reading on each line": {
        "time": "time",
        "names_from": "name",
        "values_from": "value",
        "interval": 1,
    },
    "JSON Lines": {},
    "SQLite": {},
    "Parquet": {},
    "npz": {},
}


def batches(rows: int, style: str) -> Iterator[list[list]]:
    random = np.random.default_rng(0)
    for start in range(0, rows, 10_000):
        x = random.normal(size=(min(10_000, rows - start), len(FEATURES))).round(4)
        if "empty" in style or "gaps" in style:
            x[random.random(x.shape) < 0.01] = np.nan
        times = (np.datetime64("2026-01-01T00:00:00") + np.arange(start, start + len(x))).astype(
            str
        )
        yield [[at, *row, "ok"] for at, row in zip(times.tolist(), x.tolist(), strict=True)]


def text(rows: list[list], style: str) -> str:
    if style == "JSON Lines":
        return "".join(json.dumps(dict(zip(NAMES, row, strict=True))) + "\n" for row in rows)
    if style == "a reading on each line":  # as many lines as the other files have
        rows = rows[: len(rows) // (len(NAMES) - 1)]
        pairs = ((row[0], *pair) for row in rows for pair in zip(NAMES[1:], row[1:], strict=True))
        return "".join(f"{at},{name},{value}\n" for at, name, value in pairs)
    pattern = ('"%s",' if style == "quoted times" else "%s,") + "%.4f," * len(FEATURES) + "%s\n"
    lines = [pattern % tuple(row) for row in rows]
    if style == "1% damaged lines":
        lines[::200] = [line[:40] + line for line in lines[::200]]
        lines[100::200] = [line.replace(".", "ERR", 1) for line in lines[100::200]]
    return "".join(lines).replace("nan", "")


def write(folder: Path, rows: int, style: str) -> Path:
    path = folder / ("log.npz" if style == "npz" else "log")
    path.unlink(missing_ok=True)
    if style == "npz":
        x = np.random.default_rng(0).standard_normal((rows, len(FEATURES)), np.float32)
        np.savez(path, x=x, y=np.zeros(rows, np.int8))
    elif style == "SQLite":
        with closing(sqlite3.connect(path)) as database, database:
            database.execute(f"CREATE TABLE log ({', '.join(NAMES)})")
            for batch in batches(rows, style):
                database.executemany(f"INSERT INTO log VALUES (?{', ?' * (len(NAMES) - 1)})", batch)
    elif style == "Parquet":
        import pyarrow.parquet

        parts = [
            pyarrow.table(list(map(list, zip(*b, strict=True))), NAMES)
            for b in batches(rows, style)
        ]
        pyarrow.parquet.write_table(pyarrow.concat_tables(parts), path)
    else:
        header = {"JSON Lines": "", "a reading on each line": "time,name,value\n"}
        with gzip.open(path, "wt", 1) if style == "gzip" else path.open("w") as file:
            parts = (text(batch, style) for batch in batches(rows, style))
            for part in header.get(style, ",".join(NAMES) + "\n"), *parts:
                if style == "decimal commas":
                    part = part.replace(",", ";").replace(".", ",")
                file.write(part.replace(",", " ") if style == "spaces" else part)
    return path


def peak_mib() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def source(path: Path, **keys: object) -> DataSource:
    keys |= {"mean": [0] * len(FEATURES), "scale": [1] * len(FEATURES)}
    settings = DataSettings(target="state", features=FEATURES, classes=["ok", "fault"], **keys)
    return DataSource(path, settings, None)


def measure(path: Path, style: str) -> tuple[float, float, float]:
    data = source(path, **STYLES[style])
    before, start = peak_mib(), time.process_time()
    data.load()
    loaded = time.process_time()
    data.load()
    return loaded - start, time.process_time() - loaded, peak_mib() - before


def rotate(folder: Path, count: int) -> tuple[float, float, float]:
    """The time to load the files; after each is renamed; and after each is written anew."""
    rows = [row for batch in batches(40 * count, "clean") for row in batch]
    texts = [
        ",".join(NAMES) + "\n" + text(rows[40 * n : 40 * n + 40], "clean") for n in range(count)
    ]
    data, seconds = source(folder, window=8, stride=2), []
    for step in "write", "rename", "write":
        for n in reversed(range(count)):
            if step == "rename":
                (folder / f"log.csv.{n}").rename(folder / f"log.csv.{n + 1}")
            else:
                (folder / f"log.csv.{n + bool(seconds)}").write_text(texts[n])
        start = time.process_time()
        data.load()
        seconds.append(time.process_time() - start)
    return seconds[0], seconds[1], seconds[2]


def main(rows: int, styles: list[str]) -> None:
    print(f"{rows:,} rows; x and y take {rows * (len(FEATURES) + 1) * 4 / 2**20:.0f} MiB")
    print(f"{'file':24}{'CPU s':>8}{'unchanged, ms':>16}{'peak MiB':>10}")
    with tempfile.TemporaryDirectory() as folder:
        for style in styles or STYLES:
            path = write(Path(folder), rows, style)
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                first, again, memory = pool.submit(measure, path, style).result()
            print(f"{style:24}{first:8.2f}{again * 1000:16.2f}{memory:10.0f}", flush=True)
    for count in () if styles else (rows // 1000, rows // 100):
        with tempfile.TemporaryDirectory() as folder:
            first, renamed, written = rotate(Path(folder), count)
        print(f"{count:,} files: {first:.2f} s; renamed {renamed:.2f} s; rewritten {written:.2f} s")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000, sys.argv[2:])
