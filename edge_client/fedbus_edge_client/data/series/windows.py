"""Where a table's windows begin. None crosses from one series to another."""

from itertools import pairwise
from pathlib import Path

import numpy as np

from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.gaps import Mask, Usable
from fedbus_edge_client.data.holdout import Series, row_hashes
from fedbus_edge_client.data.series.positions import Positions
from fedbus_edge_client.data.table import Indices, Table


class Windows:
    """The windows of one table. With a horizon, an example spans the rows up to its target."""

    def __init__(self, table: Table, settings: DataSettings) -> None:
        assert settings.window
        self._table, self._share = table, settings.holdout
        self.length, self.stride = settings.window, settings.stride or settings.window
        self.span = self.length + ((settings.horizon or 0) if table.y is not None else 0)
        bounds = pairwise([*table.starts, len(table.x)])
        self._bounds = [(first, end) for first, end in bounds if end - first >= self.span]
        self._series: list[Series] = []

    def held_rows(self, positions: Positions, file: Path) -> Mask:
        hashes, held = row_hashes(self._table.x), np.zeros(len(self._table.x), np.bool_)
        for first, end in self._bounds:
            self._series.append(series := positions.locate(hashes[first:end], self.length, file))
            held[first:end] = series.held_rows(self._share, self.span, self.stride)
        return held

    def starts(self, usable: Usable, side: Mask) -> Indices:
        """The first row of each example that lies wholly on this side of the split."""
        cuts = [series.first for series in self._series] or [0] * len(self._bounds)
        grids = [
            np.arange(first + -cut % self.stride, end - self.span + 1, self.stride)
            for (first, end), cut in zip(self._bounds, cuts, strict=True)
        ]
        starts = np.concatenate([np.empty(0, np.intp), *grids])
        starts = starts[_count(side & ~usable.breaks, starts, self.span) == self.span]
        starts = starts[_count(usable.as_input, starts, self.length) == self.length]
        starts = starts[2 * _count(usable.has_reading, starts, self.length) >= self.length]
        return np.asarray(starts[usable.as_example[starts + self.span - 1]])


def _count(rows: Mask, starts: Indices, length: int) -> Indices:
    before = np.zeros(len(rows) + 1, np.int32)
    np.cumsum(rows, out=before[1:])
    return np.asarray(before[starts + length] - before[starts])
