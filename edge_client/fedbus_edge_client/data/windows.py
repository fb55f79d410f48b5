"""Cuts a table into examples of the shape that the model takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from fedbus_core.errors import DeviceError
from fedbus_core.onnx.plan import Batch, ExampleSpec, X, Y
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.holdout import Series, held_rows
from fedbus_edge_client.data.out_of_scale import far_readings
from fedbus_edge_client.data.table import Table, blocks

Indices = NDArray[np.intp]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class FileExamples:
    """The examples of one file, and which of them train and which are held out.

    `x[i]` is the example that begins at row `i`. For windows, `x` is a view of the rows.
    """

    x: NDArray[Any]
    y: NDArray[Any] | None
    shape: Shape  # of one example, as the model takes it
    train: Indices
    held_out: Indices
    skipped_rows: int
    rows: int
    far_rows: NDArray[np.intp] | None  # for each feature, the rows in which it is out of scale
    series: Series | None = None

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
    earlier: Sequence[Series],
) -> FileExamples:
    """Cuts a table into examples, and splits them into training and held-out ones.

    `earlier` are the series of files that have changed since they were last read.
    """
    x, y, window = table.x, table.y, settings.window
    stride = settings.stride or window or 1
    if x.ndim > 2:
        window = None  # the file holds windows that are already cut
    if spec is not None:
        _check_integers(table, spec, path)
        y = _fit_targets(y, spec, settings, path)

    series = None
    if not settings.holdout or table.held_out is not None:
        held = np.full(len(x), bool(settings.holdout and table.held_out))
    elif window:
        series = Series.of(x, window, earlier)
        held = series.held_rows(len(x), settings.holdout, window, stride)
    else:
        held = held_rows(x, settings.holdout)
    whole, skipped, far_rows = table.whole, table.skipped_rows, None
    if (far := far_readings(x, settings)) is not None:
        whole, far_rows = whole & ~far.any(axis=1), far.sum(axis=0)
        skipped += int(table.whole.sum() - whole.sum())
    sides = whole & ~held, whole & held

    if not window:
        shape = _fit(x.shape[1:], spec, path)
        train, held_out = map(np.flatnonzero, sides)
        return FileExamples(x, y, shape, train, held_out, skipped, len(whole), far_rows)

    rows = x if x.ndim == 2 else x[:, None]
    if len(rows) < window:
        x = np.empty((0, rows.shape[1], window), x.dtype)
    else:
        x = sliding_window_view(rows, window, axis=0)
    if spec is not None and (
        _matched(x.shape[1:], spec.shape) is None or (len(spec.shape) == 1 and x.shape[1] > 1)
    ):
        x = x.swapaxes(1, 2)
    first = -series.first % stride if series else 0
    train, held_out = (_starts(side, first, window, stride) for side in sides)
    y = None if y is None else y[window - 1 :]  # a window's target is that of its last row
    return FileExamples(
        x, y, _fit(x.shape[1:], spec, path), train, held_out, skipped, len(whole), far_rows, series
    )


def _starts(allowed: NDArray[np.bool_], first: int, window: int, stride: int) -> Indices:
    """The first row of each window whose rows are all allowed."""
    before = np.concatenate([[0], np.cumsum(allowed)])
    starts = np.arange(first, len(allowed) - window + 1, stride)
    return np.asarray(starts[before[starts + window] - before[starts] == window])


def _matched(shape: Shape, wanted: Sequence[int | None]) -> Shape | None:
    """`wanted` with its free axes filled in, if it is `shape` but for axes of length 1."""
    for have, axes in (
        (shape, wanted),
        ([n for n in shape if n != 1], [n for n in wanted if n != 1]),
    ):
        if len(have) == len(axes) and all(a in (n, None) for n, a in zip(have, axes, strict=True)):
            free = (n for n, axis in zip(have, axes, strict=True) if axis is None)
            return tuple(next(free) if axis is None else axis for axis in wanted)
    return None


def _fit(shape: Shape, spec: ExampleSpec | None, path: Path) -> Shape:
    if spec is None:
        return shape
    if (matched := _matched(shape, spec.shape)) is not None:
        return matched
    # Reshape only to or from a flat example. Any other reshape would silently mix up the axes.
    fixed = tuple(axis or 0 for axis in spec.shape)
    if math.prod(fixed) == math.prod(shape) and 1 in (len(fixed), len(shape)):
        return fixed
    raise DeviceError(
        "wrong_shape",
        f"{path} gives examples of shape {list(shape)}, and the model takes {list(spec.shape)}. "
        "Check the model's input against the data, and features and window under [data].",
    )


def _fit_targets(
    y: NDArray[Any] | None, spec: ExampleSpec, settings: DataSettings, path: Path
) -> NDArray[Any] | None:
    if y is None or spec.target == "class":
        return y
    outputs = math.prod(spec.outputs)
    if settings.classes and y.size == len(y) and outputs == len(settings.classes):
        y = y.reshape(-1, 1) == np.arange(outputs)
    elif settings.classes and outputs == 1 and len(settings.classes) > 2:
        raise DeviceError(
            "wrong_shape",
            f"The job has {len(settings.classes)} classes and the model one output. "
            "Give the model an output for each class.",
        )
    if math.prod(y.shape[1:]) != outputs or (
        y.ndim > 2 and len(spec.outputs) > 1 and _matched(y.shape[1:], spec.outputs) is None
    ):
        raise DeviceError(
            "wrong_shape",
            f"{path} gives targets of shape {list(y.shape[1:]) or [1]}, and the model gives "
            f"{list(spec.outputs)}. Check the model's output, and the job's loss.",
        )
    return y.reshape(len(y), *spec.outputs)


def _check_integers(table: Table, spec: ExampleSpec, path: Path) -> None:
    if np.dtype(spec.dtype).kind == "f" or table.x.dtype.kind != "f":
        return
    for part, rows in blocks(table.x):
        if (rows[table.whole[part]] % 1).any():
            text = f"{path} holds fractions, and the model takes {spec.dtype}. Store whole numbers."
            raise DeviceError("bad_number", text)


class JoinedExamples:
    """The training or the held-out examples of several files, copied only when they are taken."""

    def __init__(
        self, files: Sequence[FileExamples], spec: ExampleSpec | None, *, held_out: bool
    ) -> None:
        sides = [(file, file.held_out if held_out else file.train) for file in files]
        self._sides = [side for side in sides if len(side[1])] or sides[:1]
        self._ends = np.cumsum([len(starts) for _, starts in self._sides])
        self._x_dtype = spec.dtype if spec else None
        self._y_dtype = ("int64" if spec.target == "class" else "float32") if spec else None

    def __len__(self) -> int:
        return int(self._ends[-1])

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
        x = np.ascontiguousarray(file.x[rows], self._x_dtype).reshape(len(rows), *file.shape)
        if file.y is None:
            return {X: x}
        return {X: x, Y: np.ascontiguousarray(file.y[rows], self._y_dtype)}
