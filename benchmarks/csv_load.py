"""Time and memory for a device to load a CSV file: python benchmarks/csv_load.py [ROWS]

Each file is loaded in a fresh process. Memory is the growth of its peak over the load (Linux).
"""

import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from fedbus_core.onnx.plan import ExampleSpec
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.source import DataSource

FEATURES = [f"sensor_{n}" for n in range(10)]
STYLES = "clean", "decimal commas", "1% empty cells", "repeated readings", "windows"


def write(path: Path, rows: int, style: str) -> None:
    random = np.random.default_rng(0)
    pattern = "2026-01-01 10:00:00," + "%.4f," * len(FEATURES) + "ok\n"
    with path.open("w") as file:
        for start in range(0, rows, 10_000):
            x = random.normal(size=(min(10_000, rows - start), len(FEATURES)))
            if style == "1% empty cells":
                x[random.random(x.shape) < 0.01] = np.nan
            if style == "repeated readings":
                x = np.sign(x)
            text = "" if start else ",".join(["time", *FEATURES, "state"]) + "\n"
            text += (pattern * len(x) % tuple(x.ravel().tolist())).replace("nan", "")
            if style == "decimal commas":
                text = text.replace(",", ";").replace(".", ",")
            file.write(text)


def peak_mib() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(path: Path, style: str) -> tuple[float, float, float]:
    window = {"window": 64, "stride": 8} if style == "windows" else {}
    settings = DataSettings(target="state", features=FEATURES, classes=["ok", "fault"], **window)
    shape = (len(FEATURES), 64) if window else (len(FEATURES),)
    spec = ExampleSpec(shape=shape, dtype="float32", target="class", outputs=(2,))
    source = DataSource(path, settings, spec)
    before, start = peak_mib(), time.process_time()
    source.load()
    loaded = time.process_time()
    source.load()
    return loaded - start, time.process_time() - loaded, peak_mib() - before


def main(rows: int) -> None:
    print(f"{rows:,} rows; x and y take {rows * (len(FEATURES) + 1) * 4 / 2**20:.0f} MiB")
    print(f"{'file':20}{'CPU s':>8}{'unchanged, ms':>16}{'peak MiB':>10}")
    with tempfile.TemporaryDirectory() as folder:
        for style in STYLES:
            write(path := Path(folder, "log.csv"), rows, style)
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                first, again, memory = pool.submit(measure, path, style).result()
            print(f"{style:20}{first:8.2f}{again * 1000:16.2f}{memory:10.0f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
