"""Small ready-made networks, as ordinary inference ONNX. They end in logits or plain values."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from fedbus_model.graph import Edge, constant, op
from fedbus_model.writing import write


def mlp(sizes: Sequence[int], seed: int = 0) -> bytes:
    """Dense layers with Relu between them, from [batch, sizes[0]] to [batch, sizes[-1]]."""
    random = np.random.default_rng(seed)
    x = y = Edge("input", shape=(None, sizes[0]), dtype="float32")
    for number, (inputs, outputs) in enumerate(pairwise(sizes), 1):
        layer = _layer(f"dense{number}", (outputs, inputs), random, last=number == len(sizes) - 1)
        y = op("Gemm", op("Relu", y) if number > 1 else y, *layer, transB=1)
    return _file(x, y, sizes[-1])


def cnn1d(channels: int, window: int, outputs: int, seed: int = 0) -> bytes:
    """Two convolutions and a mean over time: [batch, channels, window] to [batch, outputs]."""
    random = np.random.default_rng(seed)
    x = y = Edge("input", shape=(None, channels, window), dtype="float32")
    for number, (inputs, width) in enumerate(pairwise((channels, 32, 64)), 1):
        layer = _layer(f"conv{number}", (width, inputs, 5), random)
        y = op("Relu", op("Conv", y, *layer, pads=[2, 2]))
        if number == 1 and window > 1:
            y = op("MaxPool", y, kernel_shape=[2], strides=[2])
    y = op("Flatten", op("GlobalAveragePool", y))
    layer = _layer("dense", (outputs, 64), random, last=True)
    return _file(x, op("Gemm", y, *layer, transB=1), outputs)


def _layer(
    name: str, shape: tuple[int, ...], random: np.random.Generator, last: bool = False
) -> tuple[Edge, Edge]:
    """He initialisation before a Relu. The last layer starts small, for calm first steps."""
    bound = math.sqrt((1 if last else 6) / math.prod(shape[1:]))
    weight = random.uniform(-bound, bound, shape).astype(np.float32)
    bias = np.zeros(shape[0], np.float32)
    return constant(weight, f"{name}.weight"), constant(bias, f"{name}.bias")


def _file(x: Edge, y: Edge, outputs: int) -> bytes:
    y.name, y.shape, y.dtype = "output", (None, outputs), "float32"
    return write([x], [y]).data
