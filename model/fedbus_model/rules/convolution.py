"""Gradients of convolutions.

onnxruntime convolves one example at a time, which wastes its matrix kernels on small maps. With
the batch last, all examples go into one product, and the weights keep their layout.
"""

import math

import numpy as np

from fedbus_model.graph import ABSENT, Edge, Node, Unsupported, op
from fedbus_model.rules.normalisation import Channels
from fedbus_model.rules.shapes import Backward, Gradients, batch_first, batch_last, fixed
from fedbus_model.rules.windows import Windows

SMALL_MAP = 64  # places in an input, up to which a convolution runs as plain matrix products


def conv(node: Node, dy: Edge) -> Gradients:
    x, weight, y = node.inputs[0], node.inputs[1], node.outputs[0]
    shape, groups = fixed(weight, range(weight.rank)), node.get("group", 1)
    windows = Windows.of(node, x, y, shape[2:])
    dweight = _weight_gradient(x, dy, windows, shape, groups)
    return [windows.spread(dy, weight, groups), dweight, Channels(y).sum(dy)]


def conv_transpose(node: Node, dy: Edge) -> Gradients:
    x, weight, y = node.inputs[0], node.inputs[1], node.outputs[0]
    shape, groups = fixed(weight, range(weight.rank)), node.get("group", 1)
    windows = Windows.of(node, y, x, shape[2:])
    if (-windows.after >= windows.strides).any():
        raise Unsupported("its output padding is as large as its stride")
    dx = op("Conv", dy, weight, group=groups, **windows.attributes)
    return [dx, _weight_gradient(dy, x, windows, shape, groups), Channels(y).sum(dy)]


def _flip(matrices: Edge) -> Edge:
    return matrices.transpose(0, 2, 1)


def _weight_gradient(x: Edge, dy: Edge, windows: Windows, shape: list[int], groups: int) -> Edge:
    if groups == 1 and (windows.kernel == 1).all() and windows.keeps_places:
        maps = dy.reshape(0, 0, -1) @ _flip(x.reshape(0, 0, -1))
        return maps.sum([0]).reshape(*shape)
    rows = batch_last(x).reshape(shape[1] * groups, windows.sizes.prod(), -1)
    patches = op("Gather", op("Pad", rows, [0, 1], None, [1]), windows.table(), axis=1)
    patches = patches.reshape(groups, math.prod(shape[1:]), -1)
    drows = batch_last(dy).reshape(groups, shape[0] // groups, -1)
    return (drows @ _flip(patches)).reshape(*shape)


def small_conv(node: Node) -> Backward | None:
    """Replaces a Conv on a small map by matrix products, and returns the gradient of those."""
    x, weight, bias, y = node.inputs[0], node.inputs[1], node.input(2), node.outputs[0]
    if None in (*x.shape[1:], *weight.shape) or math.prod(fixed(x, range(2, x.rank))) > SMALL_MAP:
        return None
    shape, groups = fixed(weight, range(weight.rank)), node.get("group", 1)
    windows = Windows.of(node, x, y, shape[2:])
    size, places, taps = (int(n.prod()) for n in (windows.sizes, windows.steps, windows.kernel))
    is_depthwise = shape[:2] == [groups, 1] and groups > 1
    if not is_depthwise and 4 * size > shape[0] // groups and taps > 1:
        return None  # picking the patches would cost too much beside the product itself

    rows = batch_last(x).reshape(shape[1] * groups, size, -1)
    picks = op("Equal", windows.table().reshape(-1, 1), np.arange(size)).cast()
    picks_nothing = taps == 1 and windows.keeps_places
    if is_depthwise:  # each channel is one matrix, from its input's places to its output's
        picks = picks.reshape(taps, -1)
        left, right = (weight.reshape(groups, taps) @ picks).reshape(groups, places, size), rows
    else:
        left = weight.reshape(groups, shape[0] // groups, -1)
        right = (rows if picks_nothing else picks @ rows).reshape(groups, shape[1] * taps, -1)
    output = batch_first(left @ right, y)
    y.redefine(output if bias is ABSENT else output + Channels(y).spread(bias))

    def gradient(_: Node, dy: Edge) -> Gradients:
        drows = batch_last(dy).reshape(groups, places if is_depthwise else shape[0] // groups, -1)
        dweight = drows @ _flip(right)
        dx = _flip(left) @ drows
        if is_depthwise:
            dweight = op("Gemm", dweight.reshape(groups, -1), picks, transB=1)
        elif not picks_nothing:
            dx = picks.transpose(1, 0) @ dx.reshape(shape[1] * groups, taps * places, -1)
        return [batch_first(dx, x), dweight.reshape(*shape), Channels(y).sum(dy)]

    return gradient
