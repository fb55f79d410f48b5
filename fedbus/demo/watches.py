"""The demo's job and data: ten smartwatches, each with one person's shoulder exercises."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fedbus_model.networks import cnn1d

RECORDINGS = Path(__file__).with_name("data") / "watches.npz"
UNIT = 0.01
WINDOW = 64  # readings, at 25 a second
STRIDE = 24
HELD_OUT_STRIDE = 16

JOB = """\
name = "watches"
rounds = {rounds}
seed = 0

[model]
file = "model.onnx"

[data]
classes = {classes}
holdout = 0.2  # each file brings its own: the last fifth of every recording

[train]
epochs = 1
batch_size = 16
learning_rate = 0.05
momentum = 0.9

[round]
min_devices = {watches}
"""


def write_demo(folder: Path, rounds: int) -> tuple[Path, Path]:
    """Writes the job, its model and a file for each watch. Returns job file and data folder."""
    with np.load(RECORDINGS) as file:
        source = dict(file)
    readings = source["readings"] * np.float32(UNIT)
    recordings = np.split(readings, np.cumsum(source["lengths"])[:-1])
    people, classes = np.unique(source["person"]), source["exercises"].tolist()

    data = folder / "watches"
    data.mkdir(parents=True, exist_ok=True)
    for person in people:
        own = np.flatnonzero(source["person"] == person)
        # Cut apart before windows are made, so that no reading is on both sides.
        first, last = zip(
            *(np.split(recordings[at], [len(recordings[at]) * 4 // 5]) for at in own), strict=True
        )
        arrays: dict[str, Any] = {}
        for ending, series, stride in ("", first, STRIDE), ("_holdout", last, HELD_OUT_STRIDE):
            windows = [sliding_window_view(part, WINDOW, axis=0)[::stride] for part in series]
            arrays["x" + ending] = np.concatenate(windows)
            arrays["y" + ending] = np.repeat(source["exercise"][own], list(map(len, windows)))
        np.savez(data / f"watch-{person:02}.npz", **arrays)

    (folder / "model.onnx").write_bytes(cnn1d(readings.shape[1], WINDOW, len(classes)))
    job = folder / "job.toml"
    text = JOB.format(rounds=rounds, classes=json.dumps(classes), watches=len(people))
    job.write_text(text, encoding="utf-8")
    return job, data
