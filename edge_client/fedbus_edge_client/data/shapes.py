"""Fits a file's arrays to the shapes and types that the model takes."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbus_core.errors import DeviceError
from fedbus_core.onnx.plan import ArraySpec, ExampleSpec
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.table import blocks

Shape = tuple[int, ...]


def matched(shape: Shape, wanted: Sequence[int | None]) -> Shape | None:
    """`wanted` with its free axes filled in, if it is `shape` but for axes of length 1."""
    for have, axes in (
        (shape, wanted),
        ([n for n in shape if n != 1], [n for n in wanted if n != 1]),
    ):
        if len(have) == len(axes) and all(a in (n, None) for n, a in zip(have, axes, strict=True)):
            free = (n for n, axis in zip(have, axes, strict=True) if axis is None)
            return tuple(next(free) if axis is None else axis for axis in wanted)
    return None


def fit(shape: Shape, spec: ExampleSpec | ArraySpec | None, path: Path) -> Shape:
    if spec is None:
        return shape
    if (found := matched(shape, spec.shape)) is not None:
        return found
    # Reshape only to or from a flat example. Any other reshape would silently mix up the axes.
    fixed = tuple(axis or 0 for axis in spec.shape)
    if math.prod(fixed) == math.prod(shape) and 1 in (len(fixed), len(shape)):
        return fixed
    raise DeviceError(
        "wrong_shape",
        f"{path} gives examples of shape {list(shape)}, and the model takes {list(spec.shape)}. "
        "Check the model's input against the data, and features and window under [data].",
    )


def fit_targets(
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
        y.ndim > 2 and len(spec.outputs) > 1 and matched(y.shape[1:], spec.outputs) is None
    ):
        raise DeviceError(
            "wrong_shape",
            f"{path} gives targets of shape {list(y.shape[1:]) or [1]}, and the model gives "
            f"{list(spec.outputs)}. Check the model's output, and the job's loss.",
        )
    return y.reshape(len(y), *spec.outputs)


def check_integers(array: NDArray[Any], spec: ExampleSpec | ArraySpec, path: Path) -> None:
    if np.dtype(spec.dtype).kind == "f" or array.dtype.kind != "f":
        return
    for _, rows in blocks(array):
        if (rows % 1 > 0).any():
            text = f"{path} holds fractions, and the model takes {spec.dtype}. Store whole numbers."
            raise DeviceError("bad_number", text)
