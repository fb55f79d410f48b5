"""What `fedbus init` learns from a sample of the data, and a sample to use when there is none."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedbus_core.errors import FedbusError
from fedbus_core.onnx.plan import X, Y
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.csv.cells import listed, quoted
from fedbus_edge_client.data.csv.file import CsvFile
from fedbus_edge_client.data.csv.schema import count_labels, find_features, is_integer
from fedbus_edge_client.data.source import DataSource, data_files, is_npz

MOST_CODES = 20  # a target of more whole numbers than this is a quantity
MOST_ROWS = 100_000  # that the statistics are taken from
MADE_UP_TARGET = "state"


@dataclass(frozen=True)
class DataProfile:
    """A summary of sample data: its columns, its labels, and the mean and scale of each column."""

    target: str
    features: list[str]
    left_out: dict[str, str]  # a column, and what it holds
    labels: dict[str, int] | None  # rows for each; None if the target is a quantity
    mean: list[float]
    scale: list[float]
    target_mean: float
    target_scale: float
    rows: int
    skipped_rows: int


def profile_data(data: Path, target: str | None) -> DataProfile:
    paths = [path for path in map(Path, data_files(data)) if not is_npz(path)]
    files = [CsvFile(path, [target] if target else []) for path in paths]
    if not (files := [file for file in files if file.names and any(file.rows())]):
        raise FedbusError(f"{data} holds no CSV rows. Give --data a CSV file with a header line.")
    if not target:
        raise FedbusError(f"Name the column to predict with --target: {listed(files[0].names)}.")
    target = files[0].names[files[0].columns([target])[0]]
    features, left_out = find_features(files[0], target)
    labels = count_labels(files, target)
    if labels and len(labels) > MOST_CODES and 2 * sum(map(is_integer, labels)) > len(labels):
        labels = None
    if labels is not None and len(labels) < 2:
        raise FedbusError(
            f"Column {quoted(target)} of {data} holds only {listed(list(labels)) or 'blanks'}. "
            "Give a sample in which every label occurs."
        )

    classes = tuple(labels) if labels else None
    settings = DataSettings(target=target, features=tuple(features), classes=classes, holdout=0)
    dataset = DataSource(data, settings, None).load()
    rows = len(dataset.train)
    batch = dataset.train.take(np.random.default_rng(0).permutation(rows)[:MOST_ROWS])
    x, y = batch[X], batch.get(Y)
    assert y is not None
    mean, scale = zip(*map(_spread, x.reshape(len(x), -1).T), strict=True)
    return DataProfile(
        target,
        features,
        left_out,
        labels,
        list(mean),
        list(scale),
        *_spread(y),
        rows,
        dataset.skipped_rows,
    )


def _spread(values: NDArray[np.float32]) -> tuple[float, float]:
    """The mean and standard deviation, rounded to the deviation's third significant digit.

    A constant column gets a deviation of 1.
    """
    deviation = float(values.std(dtype=np.float64)) or 1.0
    digits = 2 - math.floor(math.log10(deviation))
    return round(float(values.mean(dtype=np.float64)), digits) + 0.0, round(deviation, digits)


def made_up_csv(rows: int = 2000) -> str:
    """Readings of pumps that do not exist: a worn one shakes, and a blocked one runs hot."""
    random = np.random.default_rng(0)
    centres = {"ok": (55, 2.0, 4.0), "worn": (60, 4.5, 3.7), "blocked": (72, 2.6, 5.2)}
    states = random.choice(list(centres), rows, p=[0.5, 0.25, 0.25])
    readings = random.normal([centres[state] for state in states], (4, 0.6, 0.35))
    lines = [
        f"{temperature:.1f},{vibration:.2f},{pressure:.2f},{state}\n"
        for (temperature, vibration, pressure), state in zip(readings, states, strict=True)
    ]
    return f"temperature,vibration,pressure,{MADE_UP_TARGET}\n" + "".join(lines)
