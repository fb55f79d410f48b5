"""Puts the job's mean and scale into the model, so that every caller feeds it raw values."""

import json
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedbus_core.errors import FedbusError
from fedbus_core.settings.data import DataSettings, feature_axis
from fedbus_model.graph import Edge, Network, nodes_behind

SCALED = "fedbus/scaled"  # what the user's graph reads
RECONSTRUCTION = "fedbus/reconstruction"  # what an autoencoder's graph gives, in scaled units
ANOMALY_SCORE = "anomaly_score"


@dataclass(frozen=True)
class Scaling:
    """The mean and scale that standardise a model's input."""

    mean: NDArray[np.float32]  # both are shaped to broadcast along the feature axis
    scale: NDArray[np.float32]

    def apply(self, raw: Edge) -> Edge:
        return (raw - self.mean) / self.scale

    def undo(self, scaled: Edge) -> Edge:
        return scaled * self.scale + self.mean


def scaling_of(data: DataSettings, x: Edge) -> Scaling | None:
    if not (given := data.mean or data.scale):
        return None
    count, shape = len(given), x.shape[1:]
    mean = np.array(data.mean or [0] * count, np.float32)
    scale = np.array(data.scale or [1] * count, np.float32)
    if x.dtype != "float32":
        raise FedbusError(f"The model's input is {x.dtype}. Remove [data] mean and scale.")
    window = data.window
    if window and shape == (window * count,):  # a flattened window, one row after another
        return Scaling(np.tile(mean, window), np.tile(scale, window))
    axis = feature_axis(shape, count, window)
    if axis is None and (shape or (1,))[-1] not in (count, None):
        raise FedbusError(
            f"[data] mean and scale have {count} numbers, and the model's input is {list(shape)}. "
            "Give one for each feature."
        )
    column = (-1,) if axis is None else (-1, *[1] * (len(shape) - axis - 1))
    return Scaling(mean.reshape(column), scale.reshape(column))


def unwrap(network: Network, data: DataSettings) -> DataSettings:
    """Takes an earlier job's scaling off a file that Fedbus exported, or it would apply twice.

    Returns the settings with that scaling, unless they have their own.
    """
    edges = {edge.name: edge for node in nodes_behind(network.outputs) for edge in node.outputs}
    if inner := edges.get(SCALED):
        outer, network.input = network.input, inner
        inner.node = None
        inner.name, inner.shape, inner.dtype = outer.name, outer.shape, outer.dtype
    if inner := edges.get(RECONSTRUCTION):
        inner.name = network.outputs[0].name
        network.outputs = [inner, *network.outputs[1:-1]]
    if SCALED not in edges or data.mean or data.scale:
        return data
    mean, scale = (tuple(json.loads(network.metadata.get(key, "[]"))) for key in ("mean", "scale"))
    return data.model_copy(update={"mean": mean or None, "scale": scale or None})
