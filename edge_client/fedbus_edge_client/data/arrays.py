"""A device's data as plain arrays, for a trainer of the user's own."""

import threading
from collections import defaultdict
from collections.abc import Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from fedbus_core.errors import DeviceError, FedbusError
from fedbus_core.onnx.plan import X, Y
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.dataset import data_path
from fedbus_edge_client.data.source import CachedSource

# One process may run many devices, so a source is kept for each path.
_sources = defaultdict[Path, CachedSource](CachedSource)
_lock = threading.Lock()
# While a user's function runs: the held-out examples that it was handed, from each path.
handed_out: ContextVar[dict[Path, int]] = ContextVar("handed_out")


class Arrays(NamedTuple):
    """What `load_data` returns: the examples, and their targets if the data has any."""

    x: NDArray[np.float32]
    y: NDArray[Any] | None


def load_data(
    path: Path | str | None, settings: DataSettings | Mapping[str, Any], *, held_out: bool = False
) -> Arrays:
    """The examples to train on, or the held-out ones, as the job's [data] table describes them.

    `x` is scaled by `mean` and `scale`, and a window is [features, window]. `y` holds each label's
    place among `classes`, or else the targets as they are. Only changed files are read again.
    """
    path, settings = data_path(path).expanduser(), data_settings(settings)
    with _lock:
        dataset = _sources[path].load(path, settings, None)
    examples = dataset.held_out if held_out else dataset.train
    if held_out:
        handed_out.get({})[path] = len(examples)
    batch = examples.take(np.arange(len(examples)))
    x, y = batch[X].astype(np.float32, copy=False), batch.get(Y)
    for numbers, apply in (settings.mean, np.subtract), (settings.scale, np.divide):
        if numbers is None:
            continue
        if len(numbers) != 1 and x.shape[1:2] != (len(numbers),):
            raise DeviceError(
                "wrong_shape",
                f"{path} gives examples of shape {list(x.shape[1:])}, and mean or scale has "
                f"{len(numbers)} numbers. Give one for each feature.",
            )
        apply(x, np.array(numbers, np.float32).reshape(-1, *[1] * (x.ndim - 2)), out=x)
    return Arrays(x, y.astype(np.int64) if y is not None and settings.classes else y)


def data_settings(table: DataSettings | Mapping[str, Any]) -> DataSettings:
    """The settings that a job's [data] table holds."""
    if isinstance(table, DataSettings):
        return table
    if unknown := sorted(table.keys() - DataSettings.model_fields.keys()):
        keys = ", ".join(DataSettings.model_fields)
        raise FedbusError(f"[data] has no key {unknown[0]!r}. Its keys are {keys}.")
    try:
        return DataSettings.model_validate(table)
    except ValidationError as error:
        first = error.errors()[0]
        words = ["[data]", *map(str, first["loc"][:1]), first["msg"].removeprefix("Value error, ")]
        raise FedbusError(f"{' '.join(words[:-1])}: {words[-1]}.") from None
