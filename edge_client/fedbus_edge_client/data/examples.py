"""Cuts a table into examples of the shape that the model takes."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fedbus_core.onnx.plan import Batch, ExampleSpec, X, Y
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.gaps import Mask, fill_gaps, usable_rows
from fedbus_edge_client.data.holdout import held_rows
from fedbus_edge_client.data.out_of_scale import Column, Purpose
from fedbus_edge_client.data.recording.stretches import recorded_sides
from fedbus_edge_client.data.series.positions import Positions
from fedbus_edge_client.data.series.windows import Windows
from fedbus_edge_client.data.shapes import Shape, check_integers, fit, fit_targets, matched
from fedbus_edge_client.data.table import Indices, Table


@dataclass(frozen=True)
class FileExamples:
    """The examples of one file, and which of them train and which are held out.

    In each array, place `i` holds the example that begins at row `i`. Windows are views of rows.
    """

    arrays: Batch
    shapes: dict[str, Shape]  # of one example, as the model takes it
    train: Indices
    held_out: Indices
    skipped: Counter[str]  # rows, by kind
    rows: int
    far_rows: Counter[Column]  # the rows in which each is out of scale
    origin: tuple[Path, Table] | None = None  # kept only if the examples are traced

    def __len__(self) -> int:
        return len(self.train) + len(self.held_out)

    def newest(self, count: int) -> "FileExamples":
        if count >= len(self):
            return self
        first = np.sort(np.concatenate([self.train, self.held_out]))[-count] if count else math.inf
        return replace(
            self,
            train=self.train[self.train >= first],
            held_out=self.held_out[self.held_out >= first],
        )


def make_examples(
    table: Table,
    settings: DataSettings,
    spec: ExampleSpec | None,
    path: Path,
    positions: Positions,
    purpose: Purpose,
) -> FileExamples:
    """Cuts a table into examples, and splits them into training and held-out ones."""
    # An array of three or more axes holds windows that are already cut.
    windows = Windows(table, settings) if settings.window and table.x.ndim <= 2 else None
    # The split comes first, so that it does not depend on how the job treats gaps and scale.
    sides = _sides(table, settings.holdout, windows, positions, path)
    usable = usable_rows(table, settings, purpose)
    if settings.gaps == "fill":
        fill_gaps(table, settings)

    x, y = table.x, table.y
    if spec is not None:
        check_integers(x, spec, path)
        y = fit_targets(y, spec, settings, path)
    arrays = {**table.others} if y is None else {Y: y, **table.others}
    if windows is None:
        train, held_out = (np.flatnonzero(usable.as_example & side) for side in sides)
    else:
        train, held_out = (windows.starts(usable, side) for side in sides)
        arrays = {key: array[windows.span - 1 :] for key, array in arrays.items()}
        rows = x if x.ndim == 2 else x[:, None]
        if len(rows) < windows.length:
            x = np.empty((0, rows.shape[1], windows.length), x.dtype)
        else:
            x = sliding_window_view(rows, windows.length, axis=0)
        if spec is not None and (
            matched(x.shape[1:], spec.shape) is None or (len(spec.shape) == 1 and x.shape[1] > 1)
        ):
            x = x.swapaxes(1, 2)

    shapes = {key: array.shape[1:] for key, array in arrays.items()}
    shapes[X] = fit(x.shape[1:], spec, path)
    for other in spec.others if spec else ():
        check_integers(arrays[other.key], other, path)
        shapes[other.key] = fit(shapes[other.key], other, path)
    counts = usable.skipped, usable.rows, usable.far_rows
    return FileExamples({X: x, **arrays}, shapes, train, held_out, *counts)


def _sides(
    table: Table, share: float, windows: Windows | None, positions: Positions, path: Path
) -> tuple[Mask, Mask]:
    """The rows that train, and those that are held out."""
    if not share or table.held_out is not None:
        held = np.full(len(table.x), bool(share and table.held_out))
    elif table.is_recording:
        span, stride = (windows.span, windows.stride) if windows else (1, 1)
        return recorded_sides(table, share, span, stride)
    else:
        held = windows.held_rows(positions, path) if windows else held_rows(table.x, share)
    return ~held, held


class JoinedExamples:
    """The training or the held-out examples of several files, copied only when they are taken."""

    def __init__(
        self, files: Sequence[FileExamples], spec: ExampleSpec | None, *, held_out: bool
    ) -> None:
        sides = [(file, file.held_out if held_out else file.train) for file in files]
        self._sides = [side for side in sides if len(side[1])] or sides[:1]
        self._ends = np.cumsum([len(starts) for _, starts in self._sides])
        self._dtypes: dict[str, str] = {}
        if spec:
            self._dtypes = {X: spec.dtype, Y: "int64" if spec.target == "class" else "float32"}
            self._dtypes |= {other.key: other.dtype for other in spec.others}

    def __len__(self) -> int:
        return int(self._ends[-1])

    def origins(self) -> Iterator[tuple[Path, Table, Indices]]:
        """For traced examples, in their order: a file, its table, and each one's first row."""
        return ((*file.origin, starts) for file, starts in self._sides if file.origin)

    def take(self, indices: Indices) -> Batch:
        if len(self._sides) == 1 or not len(indices):
            return self._take(0, indices)
        owners = np.searchsorted(self._ends, indices, side="right")
        order = np.argsort(owners, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)
        from_end = indices - self._ends[owners]
        taken = [self._take(owners[group[0]], from_end[group]) for group in groups]
        back = np.argsort(order)
        return {key: np.concatenate([batch[key] for batch in taken])[back] for key in taken[0]}

    def _take(self, side: int, indices: Indices) -> Batch:
        file, starts = self._sides[side]
        rows = starts[indices]
        return {
            key: np.ascontiguousarray(array[rows], self._dtypes.get(key)).reshape(
                len(rows), *file.shapes[key]
            )
            for key, array in file.arrays.items()
        }
