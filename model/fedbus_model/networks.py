"""Small ready-made networks, as ordinary inference ONNX. They end in logits or plain values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fedbus_model.graph import Edge, constant, op
from fedbus_model.writing import write


def cnn1d(channels: int, window: int, outputs: int, seed: int = 0) -> bytes:
    """Two convolutions and a mean over time: [batch, channels, window] to [batch, outputs]."""
    random = np.random.default_rng(seed)
    x = y = Edge("input", shape=(None, channels, window), dtype="float32")
    for number, (inputs, width) in enumerate(pairwise((channels, 32, 64)), 1):
        layer = new_layer(f"conv{number}", (width, inputs, 5), random)
        y = op("Relu", op("Conv", y, *layer, pads=[2, 2]))
        if number == 1 and window > 1:
            y = op("MaxPool", y, kernel_shape=[2], strides=[2])
    y = op("Flatten", op("GlobalAveragePool", y))
    layer = new_layer("dense", (outputs, 64), random, last=True)
    return onnx_file(x, op("Gemm", y, *layer, transB=1), outputs)


@dataclass(frozen=True)
class Inputs:
    """What a network reads: scaled features, alone or as [features, window]."""

    categories: Sequence[int]  # for each feature, the number of its values; 0 for a number
    window: int | None = None
    has_gaps: bool = False  # a gap comes as NaN


@dataclass(frozen=True)
class Outputs:
    """The unit of what a network predicts. Its layers learn values of unit spread."""

    count: int
    mean: Sequence[float] | None = None
    scale: Sequence[float] | None = None
    # For a forecast: the feature whose last reading each output adds, and a factor for it. The
    # layers then learn the change, and the first model repeats the last value.
    carried: Sequence[tuple[int, float]] = ()


def table_network(inputs: Inputs, outputs: Outputs, hidden: int, seed: int = 0) -> bytes:
    """Two dense layers over one row."""
    random = np.random.default_rng(seed)
    x, _, channels, flags = _read(inputs)
    y = op("Relu", _dense("dense1", channels, hidden, random, flags))
    y = op("Relu", op("Gemm", y, *new_layer("dense2", (hidden, hidden), random), transB=1))
    y = op("Gemm", y, *new_layer("dense3", (outputs.count, hidden), random, last=True), transB=1)
    return onnx_file(x, _in_unit(y, outputs), outputs.count)


def window_network(inputs: Inputs, outputs: Outputs, hidden: int, seed: int = 0) -> bytes:
    """Two convolutions find patterns anywhere in a window. Its mean and last row join them."""
    random = np.random.default_rng(seed)
    x, _, channels, flags = _read(inputs)
    count = channels.shape[1] or 0
    layer = new_layer("conv1", (hidden // 2, count, 5), random, quiet=flags)
    y = op("Relu", op("Conv", channels, *layer, pads=[2, 2], strides=[2]))
    layer = new_layer("conv2", (hidden, hidden // 2, 5), random)
    y = op("Relu", op("Conv", y, *layer, pads=[2, 2], strides=[2]))
    last = op("Flatten", channels.part(2, -1))
    plain = op("Concat", channels.mean([2]), last, axis=1)
    plain.shape = (None, 2 * count)
    direct = _dense("rows", plain, hidden, random, [*flags, *(count + at for at in flags)])
    y = op("Gemm", y.mean([2]), *new_layer("dense1", (hidden, hidden), random), transB=1)
    y = op("Relu", (y + direct) * math.sqrt(0.5))
    y = op("Gemm", y, *new_layer("dense2", (outputs.count, hidden), random, last=True), transB=1)
    return onnx_file(x, _in_unit(y, outputs), outputs.count)


def forecast_network(
    inputs: Inputs, outputs: Outputs, hidden: int, gains: Sequence[float], seed: int = 0
) -> bytes:
    """A linear and a hidden layer side by side, over how a window differs from its last row.

    `gains` bring each feature's differences to a spread of about 1.
    """
    assert inputs.window
    random = np.random.default_rng(seed)
    x, filled, channels, flags = _read(inputs)
    count, features = channels.shape[1] or 0, len(inputs.categories)
    last = filled.part(2, -1)
    gain = np.array(gains, np.float32)[:, None] / np.float32(inputs.window**0.25)
    changes = op("Flatten", op("Div", filled - last, 1 / gain))
    y = op("Concat", op("Flatten", channels.part(2, -1)), changes, axis=1)
    y.shape = (None, count + features * inputs.window)
    bent = op("Relu", _dense("dense1", y, hidden, random, flags))
    bent.shape = (None, hidden)
    paths = [
        _dense(name, source, outputs.count, random, range(source.shape[1] or 0))
        for name, source in (("linear", y), ("dense2", bent))
    ]
    y = _in_unit(paths[0] + paths[1], outputs)
    if outputs.carried:
        parts = [op("Flatten", last.part(1, at, at + 1)) * unit for at, unit in outputs.carried]
        y = y + op("Concat", *parts, axis=1)
    return onnx_file(x, y, outputs.count)


def _read(inputs: Inputs) -> tuple[Edge, Edge, Edge, range]:
    """The input; the same with its gaps filled; the channels for the layers; which are flags.

    A category becomes a channel for each value. A gap takes the last reading in its window, or
    else the mean, and a flag shows that it did.
    """
    count, time = len(inputs.categories), (inputs.window,) if inputs.window else ()
    x = filled = Edge("input", shape=(None, count, *time), dtype="float32")
    step = 1
    while inputs.has_gaps and step < (inputs.window or 0):  # each pass reaches twice as far back
        earlier = op("Concat", filled.part(2, 0, step), filled.part(2, 0, -step), axis=2)
        filled, step = op("Where", op("IsNaN", filled), earlier, filled), 2 * step
    parts, width = [], 0
    for at, values in enumerate(inputs.categories):
        if values:
            places = np.arange(values, dtype=np.float32).reshape(-1, *[1] * len(time))
            parts.append(op("Equal", filled.part(1, at, at + 1), places).cast())
            width += values
    if inputs.has_gaps:
        filled = op("Where", op("IsNaN", filled), 0.0, filled)
    if numbers := [at for at, values in enumerate(inputs.categories) if not values]:
        parts.insert(0, op("Gather", filled, numbers, axis=1) if parts else filled)
    width += len(numbers)
    flags = range(width, width + count * inputs.has_gaps)
    parts += [op("IsNaN", x).cast()] if flags else []
    channels = op("Concat", *parts, axis=1) if len(parts) > 1 else parts[0]
    channels.shape = (None, width + len(flags), *time)
    return x, filled, channels, flags


def _dense(
    name: str, x: Edge, width: int, random: np.random.Generator, quiet: Sequence[int]
) -> Edge:
    return op("Gemm", x, *new_layer(name, (width, x.shape[1] or 0), random, quiet=quiet), transB=1)


def _in_unit(y: Edge, outputs: Outputs) -> Edge:
    """Divides and subtracts, since a constant that is multiplied or added would train."""
    if outputs.scale is not None:
        y = y / (1 / np.array(outputs.scale, np.float32))
    return y if outputs.mean is None else y - -np.array(outputs.mean, np.float32)


def new_layer(
    name: str,
    shape: tuple[int, ...],
    random: np.random.Generator,
    last: bool = False,
    quiet: Sequence[int] = (),
) -> tuple[Edge, Edge]:
    """A layer's weight and bias, by He initialisation. The last layer starts smaller.

    The `quiet` inputs start with weights of zero. A gap flag needs that: if training never sees it
    raised, its weights keep their first values.
    """
    live = max(shape[1] - len(quiet), 1) * math.prod(shape[2:])
    bound = math.sqrt((1 if last else 6) / live)
    weight = random.uniform(-bound, bound, shape).astype(np.float32)
    weight[:, list(quiet)] = 0
    bias = np.zeros(shape[0], np.float32)
    return constant(weight, f"{name}.weight"), constant(bias, f"{name}.bias")


def onnx_file(x: Edge, y: Edge, outputs: int) -> bytes:
    """The network from `x` to `y`, which has `outputs` numbers for each example."""
    y.name, y.shape, y.dtype = "output", (None, outputs), "float32"
    return write([x], [y]).data
