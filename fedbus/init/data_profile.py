"""What `fedbus init` learns from a sample of the data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbus.init.columns import choose_columns
from fedbus.init.missing import find_missing
from fedbus.init.options import InitOptions
from fedbus.init.sample import Columns
from fedbus.init.spread import Values, broken_sensors, mean_and_scale
from fedbus_core.errors import DeviceError
from fedbus_core.onnx.plan import Batch
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.arrays import data_settings
from fedbus_edge_client.data.cells.names import quoted
from fedbus_edge_client.data.dataset import Dataset
from fedbus_edge_client.data.file_reader import FileReader
from fedbus_edge_client.data.source import DataSource
from fedbus_edge_client.data.table import State

MOST_ROWS = 100_000  # that the statistics are taken from
MOST_NUMBERS = 2_000_000  # in the examples that are looked at


@dataclass(frozen=True)
class DataProfile:
    """A summary of sample data: the [data] table that reads it, and some of its examples."""

    keys: dict[str, Any]
    labels: dict[str, int] | None  # rows for each; None if the target is a quantity
    left_out: dict[str, str]  # a column, and what it holds
    target_mean: list[float]
    target_scale: list[float]
    # With a window at every row, and nothing held out. None where the data stays in the fleet.
    dataset: Dataset | None
    examples: int
    notes: list[str]
    shared: int | None = None  # where examples come already cut: how many hold each reading

    @property
    def settings(self) -> DataSettings:
        return data_settings(self.keys)

    def some_examples(self) -> Batch:
        assert self.dataset
        size = len(self.keys["features"]) * self.keys.get("window", 1)
        order = np.random.default_rng(0).permutation(self.examples)
        return self.dataset.train.take(order[: MOST_NUMBERS // size + 1])


def profile_data(data: Path, options: InitOptions) -> DataProfile:
    chosen = choose_columns(data, options)
    keys, settings = chosen.keys, chosen.settings
    features, categories = list(settings.features or ()), settings.categories or {}
    names = [*features, *settings.targets]
    files = _readings(chosen)
    columns = [
        _sound_values(files, at, name, chosen.notes, at >= len(features) and not chosen.labels)
        for at, name in enumerate(names)
    ]

    is_number = [name not in categories for name in features]
    is_number += [not chosen.labels] * len(settings.targets)
    numbers = {names[at]: columns[at] for at in range(len(names)) if is_number[at]}
    if missing := find_missing(numbers, names, keys.get("missing", []), chosen.notes):
        keys["missing"] = missing
    settings = chosen.settings
    for rows in files.values():
        _blank_codes(rows, settings)
    columns = [
        own[~_is_code(own, name, settings)] for name, own in zip(names, columns, strict=True)
    ]
    spreads = [mean_and_scale(own) if is_number[at] else (0, 1) for at, own in enumerate(columns)]
    mean, scale = map(list, zip(*spreads, strict=True))
    width = len(features)
    keys |= {"mean": mean[:width], "scale": scale[:width]}
    if settings.window or categories or any(_has_gaps(rows, width) for rows in files.values()):
        keys["gaps"] = "keep"

    whole = keys | {"holdout": 0, **({"stride": 1} if settings.window else {})}
    dataset = DataSource(data, data_settings(whole), None).load()
    notes = [*chosen.notes, *dataset.notes()]
    return DataProfile(
        keys,
        chosen.labels,
        chosen.left_out,
        mean[width:],
        scale[width:],
        dataset,
        len(dataset.train),
        notes,
    )


def _readings(chosen: Columns) -> dict[Path, Values]:
    """Some of each file's sound rows: its features and then its targets, with NaN for a gap."""
    settings = chosen.settings
    reader = FileReader(settings.model_copy(update={"gaps": "keep", "window": None}), None, True)
    found, errors = {}, []
    for file in chosen.files:
        try:
            table = reader.table_of(file)
        except DeviceError as error:
            errors.append(error)
            continue
        assert table.y is not None
        rows = np.random.default_rng(0).permutation(np.flatnonzero(table.states == State.SOUND))
        rows = rows[: MOST_ROWS // len(chosen.files) + 100]
        values = np.column_stack([table.x[rows], table.y[rows]])
        found[file.path] = np.where(np.isfinite(values), values, np.nan)
        _blank_codes(found[file.path], settings)
    if not found:
        raise errors[0]
    return found


def _sound_values(
    files: dict[Path, Values], at: int, name: str, notes: list[str], is_target: bool
) -> Values:
    columns = [rows[:, at][~np.isnan(rows[:, at])] for rows in files.values()]
    broken = broken_sensors(columns, is_target=is_target)
    for place in broken[:3]:
        notes.append(
            f"In {list(files)[place]}, {quoted(name)} is far from what the other files have. "
            "It is left out of the scaling. Check that sensor."
        )
    return np.concatenate([own for place, own in enumerate(columns) if place not in broken])


def _is_code(values: Values, name: str, settings: DataSettings) -> NDArray[np.bool_]:
    codes = [code for code in settings.missing_in(name) if not isinstance(code, str)]
    return np.isin(values, np.array(codes, np.float32))


def _blank_codes(rows: Values, settings: DataSettings) -> None:
    for at, name in enumerate([*(settings.features or ()), *settings.targets]):
        rows[_is_code(rows[:, at], name, settings), at] = np.nan


def _has_gaps(rows: Values, width: int) -> bool:
    """Whether a row that has its target has only some of its features."""
    gaps = np.isnan(rows)
    partial = gaps[:, :width].any(axis=1) & ~gaps[:, :width].all(axis=1)
    return bool((partial & ~gaps[:, width:].any(axis=1)).any())
