"""Turns the cells of a job's features and targets into numbers, wherever the cells come from."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fedbus_core.onnx.plan import ExampleSpec
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.cells.labels import Labels
from fedbus_edge_client.data.cells.names import column_key, quoted
from fedbus_edge_client.data.cells.numbers import Cells, MixedUnits, Numbers, as_text
from fedbus_edge_client.data.table import Indices, State

# Told of the first cell with a kind of damage: the kind, its row, its column, and what is wrong.
Complain = Callable[[State, int, int, str], None]
States = NDArray[np.uint8]


def dtype_for(spec: ExampleSpec | None) -> DTypeLike:
    """float32 holds whole numbers, such as an embedding's tokens, only up to 2**24."""
    return np.float32 if spec is None or spec.dtype in ("float16", "float32") else np.float64


class ColumnValues:
    """Reads the job's columns, features first. It marks the rows of bad cells in their `states`."""

    def __init__(
        self,
        settings: DataSettings,
        labels: Labels | None,
        dtype: DTypeLike,
        find_mark: Callable[[], str],
        path: Path,
    ) -> None:
        features, missing = settings.features or (), settings.missing_in
        categories = settings.categories or {}
        self.columns: list[Numbers | Labels] = [
            Labels(categories[name], missing(name))
            if name in categories
            else Numbers(find_mark, missing(name))
            for name in features
        ]
        self.columns += [
            Numbers(find_mark, missing(name)) if labels is None else labels
            for name in settings.targets
        ]
        self.is_label = [isinstance(column, Labels) for column in self.columns]
        self.unknown_targets = 0
        self._settings, self._dtype, self._path = settings, dtype, path
        self._names, self._features = [*features, *settings.targets], len(features)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {column_key(name): at for at, name in reversed([*enumerate(self._names)])}

    def place_of(self, name: Any) -> float:
        """The place of a reading's name among the job's columns, or NaN if it is not there."""
        return self._places.get(column_key(as_text(name)), math.nan)

    def of_rows(self, columns: Sequence[Cells], states: States, complain: Complain) -> NDArray[Any]:
        """The values as [rows, columns], from the cells of each column."""
        values = np.empty((len(states), len(self.columns)), self._dtype)
        rows = np.arange(len(states))
        with np.errstate(over="ignore"):
            for at in range(len(self.columns)):
                values[:, at] = self._read(at, columns[at], rows, states, complain)
        return values

    def of_readings(
        self, names: Sequence[Any], cells: Sequence[Any], states: States, complain: Complain
    ) -> NDArray[Any]:
        """For each line, the place of its reading among the job's names (or NaN), and its value.

        Of the lines that are `State.EARLIER`, only labels count: a number soon goes out of date.
        """
        places = {name: self.place_of(name) for name in set(names)}
        values = np.full((len(states), 2), math.nan, self._dtype)
        values[:, 0] = np.fromiter(map(places.__getitem__, names), np.float64, len(names))
        is_earlier = states == State.EARLIER
        with np.errstate(over="ignore"):
            for at, is_label in enumerate(self.is_label):
                is_own = values[:, 0] == at
                if not is_label:
                    values[is_own & is_earlier, 0] = math.nan
                    is_own &= ~is_earlier
                if len(rows := np.flatnonzero(is_own)):
                    own = [cells[row] for row in rows.tolist()]
                    values[rows, 1] = self._read(at, own, rows, states, complain)
        return values

    def _read(
        self, at: int, cells: Cells, rows: Indices, states: States, complain: Complain
    ) -> NDArray[np.float64]:
        """The values of the job's column `at`. `cells` are those of the `rows`."""
        column, is_label = self.columns[at], self.is_label[at]
        try:
            values, bad = column.read(cells)
        except MixedUnits as units:
            raise units.error(self._path, self._names[at]) from None
        self.unknown_targets += len(bad) if is_label and at >= self._features else 0
        # Where gaps are allowed, a category that the job does not list is one.
        if bad and not (is_label and at < self._features and self._settings.gaps != "skip"):
            state = states[rows[bad]] = State.UNKNOWN_LABEL if is_label else State.BAD_NUMBER
            cell = as_text(cells[bad[0]])
            complain(state, int(rows[bad[0]]), at, f"{quoted(cell)} {column.complaint(cell)}")
        return values
