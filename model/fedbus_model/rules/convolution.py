"""Gradients of convolutions."""

import math

import numpy as np

from fedbus_model.graph import Node, Unsupported, Wire, constant, op
from fedbus_model.rules.normalisation import Channels
from fedbus_model.rules.shapes import Gradients, fixed
from fedbus_model.rules.windows import Windows


def conv(node: Node, dy: Wire) -> Gradients:
    x, weight, y = node.inputs[0], node.inputs[1], node.outputs[0]
    shape, groups = fixed(weight, range(weight.rank)), node.get("group", 1)
    windows = Windows.of(node, x, y, shape[2:])
    dweight = _weight_gradient(x, dy, windows, shape, groups)
    return [windows.spread(dy, weight, groups), dweight, Channels(y).sum(dy)]


def conv_transpose(node: Node, dy: Wire) -> Gradients:
    x, weight, y = node.inputs[0], node.inputs[1], node.outputs[0]
    shape, groups = fixed(weight, range(weight.rank)), node.get("group", 1)
    windows = Windows.of(node, y, x, shape[2:])
    if (-windows.after >= windows.strides).any():
        raise Unsupported("its output padding is as large as its stride")
    dx = op("Conv", dy, weight, group=groups, **windows.attributes)
    return [dx, _weight_gradient(dy, x, windows, shape, groups), Channels(y).sum(dy)]


def _patches(x: Wire, windows: Windows, channels: int) -> Wire:
    """[batch, places, kernel, channels]. With channels last, Gather copies whole rows."""
    count = len(windows.sizes)
    after = np.maximum(windows.after, 0)
    sizes = windows.before + windows.sizes + after
    rows = x.transpose(0, *range(2, count + 2), 1)
    rows = op("Pad", rows, [0, *windows.before, 0, 0, *after, 0]).reshape(0, -1, channels)
    # The table is summed from one part for each axis when the graph loads, so the plan stays small.
    table = constant(np.array(0))
    for axis in range(count):
        shape = [1] * (2 * count)
        shape[axis], shape[count + axis] = windows.steps[axis], windows.kernel[axis]
        part = (windows.positions(axis) + windows.before[axis]) * math.prod(sizes[axis + 1 :])
        table += part.reshape(shape)
    return op("Gather", rows, table.reshape(-1), axis=1)


def _weight_gradient(x: Wire, dy: Wire, windows: Windows, shape: list[int], groups: int) -> Wire:
    outputs, inputs, taps = shape[0], shape[1], math.prod(shape[2:])
    patches = _patches(x, windows, inputs * groups)
    drows = dy.transpose(0, *range(2, len(shape)), 1)
    if groups == 1:
        product = op(
            "Gemm", drows.reshape(-1, outputs), patches.reshape(-1, taps * inputs), transA=1
        )
    else:
        patches = patches.reshape(-1, taps, groups, inputs).transpose(2, 0, 1, 3)
        drows = drows.reshape(-1, groups, outputs // groups).transpose(1, 2, 0)
        product = drows @ patches.reshape(groups, -1, taps * inputs)
    return product.reshape(outputs, taps, inputs).transpose(0, 2, 1).reshape(*shape)
