"""What `fedbus init --template trees` learns from a sample that is .npz files."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from fedbus.init.data_profile import DataProfile
from fedbus.init.options import InitOptions
from fedbus.init.spread import mean_and_scale
from fedbus_core.errors import FedbusError
from fedbus_core.onnx.plan import X
from fedbus_edge_client.data.arrays import data_settings
from fedbus_edge_client.data.cells.names import natural_order
from fedbus_edge_client.data.cells.numbers import as_text
from fedbus_edge_client.data.formats.detection import is_npz
from fedbus_edge_client.data.formats.listing import Listing, is_data_file
from fedbus_edge_client.data.formats.npz import load_arrays
from fedbus_edge_client.data.overlap import overlap
from fedbus_edge_client.data.source import DataSource
from fedbus_edge_client.data.table import MOST_CODES


def array_files(data: Path) -> list[Path]:
    """The sample's data files if all of them are .npz files, and else an empty list."""
    paths = [path for path in Listing.of(data, ()).paths if is_data_file(path.name)]
    return paths if all(map(is_npz, paths)) else []


def profile_arrays(data: Path, files: list[Path], options: InitOptions) -> DataProfile:
    """`x` has a row or a window for each example, and `y` its label or its numbers."""
    targets = [load_arrays(path, ["y"])[0].get("y") for path in files]
    if any(own is None or not own.ndim for own in targets):
        raise FedbusError(f"Each .npz file in {data} needs the arrays x and y.")
    y = np.concatenate([own.reshape(len(own), -1) for own in targets if own is not None])
    keys: dict[str, Any] = {"gaps": "keep"}
    labels, spreads = None, []
    is_whole = y.dtype.kind != "f" or not (y % 1).any()
    if y.dtype.kind in "USb" or (is_whole and y.shape[1] == 1 and len(np.unique(y)) <= MOST_CODES):
        rows = Counter(map(as_text, y.ravel().tolist()))
        labels = {label: rows[label] for label in sorted(rows, key=natural_order)}
        keys["classes"] = list(labels)
    else:
        spreads = [mean_and_scale(own[np.isfinite(own)]) for own in y.T.astype(np.float64)]
        keys["target"] = [f"y{at}" for at in range(len(spreads))] if len(spreads) > 1 else "y"
    dataset = DataSource(data, data_settings(keys | {"holdout": 0}), None).load()
    features, *window = shape = dataset.train.take(np.arange(1))[X].shape[1:] or (1,)
    if len(window) > 1 or (window and features > window[0]):
        raise FedbusError(
            f"An example in {data} has the shape {list(shape)}. Trees take [features], or "
            "[features, window] with the longer axis last. Store x in one of those."
        )
    size = window[0] if window else None
    if options not in (InitOptions(target=t, window=w) for t in (None, "y") for w in (None, size)):
        raise FedbusError(f"{data} holds arrays, which have no columns. Leave out those options.")
    keys |= {"features": [f"x{at}" for at in range(features)]} | ({"window": size} if size else {})
    mean, scale = ([own[at] for own in spreads] for at in (0, 1))
    count, shared = len(dataset.train), overlap(dataset.train) + 1
    return DataProfile({"target": "y"} | keys, labels, {}, mean, scale, dataset, count, [], shared)
