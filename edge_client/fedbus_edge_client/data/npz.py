"""The arrays of an .npz file."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbus_core.errors import DeviceError
from fedbus_edge_client.data.csv.cells import Labels, listed
from fedbus_edge_client.data.csv.reader import unknown_label
from fedbus_edge_client.data.table import Table, blocks

HOLDOUT = "_holdout"  # ends the names of the arrays that the file itself holds out


def load_arrays(path: Path, names: tuple[str, ...] | None = None) -> dict[str, NDArray[Any]]:
    """Those of `names` that the file holds, or all its arrays. `X` counts as `x`."""
    try:
        with path.open("rb") as raw, np.lib.npyio.NpzFile(raw) as file:
            stored = {name: name for name in file.files}
            if names is not None:
                known = {name.lower(): name for name in file.files} | stored
                if names[0] not in known:
                    raise DeviceError(
                        "missing_array",
                        f"{path} holds {listed(file.files) or 'nothing'}, and no {names[0]!r}. "
                        "Write it with numpy.savez(path, x=..., y=...).",
                    )
                stored = {name: known[name] for name in names if name in known}
            return {name: np.asarray(file[key]) for name, key in stored.items()}
    except (DeviceError, OSError):
        raise
    except Exception as error:  # zip, its compressors and numpy each have their own
        raise DeviceError(
            "bad_file",
            f"{path} cannot be read ({error}). "
            "Write it with numpy.savez, from arrays of numbers or text, not of objects.",
        ) from None


def read_npz(path: Path, labels: Labels | None, *, with_y: bool | None) -> list[Table]:
    """`x` and `y`, then the file's own held-out part. With `with_y` None, `y` may be absent."""
    arrays = load_arrays(path, ("x", "y", "x" + HOLDOUT, "y" + HOLDOUT))
    sides = {"": False, HOLDOUT: True} if "x" + HOLDOUT in arrays else {"": None}
    tables = []
    for ending, held_out in sides.items():
        x, y = arrays["x" + ending], None
        if x.ndim == 0 or x.dtype.kind not in "biuf":
            raise DeviceError(
                "bad_number", f"{path}: x{ending} is {x.dtype} {x.shape}. Store rows of numbers."
            )
        whole = _finite(x)
        if with_y or (with_y is None and "y" in arrays):
            if (y := arrays.get("y" + ending)) is None:
                raise DeviceError(
                    "missing_array", f"{path} holds no 'y{ending}'. Store the targets in it."
                )
            if y.shape[:1] != x.shape[:1]:
                raise DeviceError(
                    "wrong_shape",
                    f"{path}: x{ending} has shape {x.shape} and y{ending} {y.shape}. "
                    "Give both one row for each example.",
                )
            y = _targets(y, labels, f"{path}, y{ending}")
            whole &= _finite(y)
        tables.append(Table(x, y, whole, len(x) - int(whole.sum()), held_out))
    return tables


def _targets(y: NDArray[Any], labels: Labels | None, place: str) -> NDArray[Any]:
    numeric = y.dtype.kind in "biuf"
    if labels is None:
        if not numeric:
            text = f"{place} is {y.dtype}. Store numbers, or list its labels as classes in the job."
            raise DeviceError("bad_number", text)
        return y
    count = len(labels.classes)
    if (
        numeric
        and y.shape[1:] == (count,)
        and ((y != 0).sum(1) == 1).all()
        and y.max(initial=1) == 1
    ):
        return np.asarray(y.argmax(1))  # one-hot
    if y.size != len(y):
        text = f"{place} has shape {y.shape}. Store one label for each example."
        raise DeviceError("wrong_shape", text)
    # Numbers count the classes from 0, unless the classes are themselves numbers.
    if numeric and not any(name.lstrip("-").isdigit() for name in labels.classes):
        labels = Labels([str(at) for at in range(count)])
    distinct, first, which = np.unique(y.ravel(), return_index=True, return_inverse=True)
    places = np.empty(len(distinct), np.float32)
    for at, value in enumerate(distinct.tolist()):
        label = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        try:
            places[at] = labels[label]
        except ValueError:
            raise unknown_label(f"{place}[{first[at]}]", label, labels) from None
    return places[which]


def _finite(array: NDArray[Any]) -> NDArray[np.bool_]:
    """For each row, whether float32 can hold all of it."""
    finite = np.ones(len(array), np.bool_)
    if array.dtype.kind == "f":
        for part, rows in blocks(array):
            finite[part] = np.isfinite(rows).all(axis=1)
    return finite
