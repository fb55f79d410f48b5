"""Gradients of convolutions.

onnxruntime convolves one example at a time, which wastes its matrix kernels on small maps. With
the batch last, all examples go into one product, and the weights keep their layout.
"""

import math

import numpy as np

from fedbus_model.graph import ABSENT, Edge, Node, Unsupported, op
from fedbus_model.rules.maps.channels import channel_sums
from fedbus_model.rules.maps.transposes import (
    BATCH_LAST,
    PLACES_FIRST,
    batch_last,
    maps_from,
    places_first,
)
from fedbus_model.rules.maps.windows import Windows
from fedbus_model.rules.shapes import Backward, Gradients, fixed, flip, transposed

SMALL_MAP = 64  # places in an input, up to which a convolution runs as plain matrix products


def conv(node: Node, dy: Edge) -> Gradients:
    x, weight, y = node.inputs[0], node.inputs[1], node.outputs[0]
    shape, groups = fixed(weight, range(weight.rank)), node.get("group", 1)
    windows = Windows.of(node, x, y, shape[2:])
    dweight = _weight_gradient(x, dy, windows, shape, groups)
    return [windows.spread(dy, weight, groups), dweight, channel_sums(dy)]


def conv_transpose(node: Node, dy: Edge) -> Gradients:
    x, weight, y = node.inputs[0], node.inputs[1], node.outputs[0]
    shape, groups = fixed(weight, range(weight.rank)), node.get("group", 1)
    windows = Windows.of(node, y, x, shape[2:])
    if (-windows.after >= windows.strides).any():
        raise Unsupported("its output padding is as large as its stride")
    dx = op("Conv", dy, weight, group=groups, **windows.attributes)
    return [dx, _weight_gradient(dy, x, windows, shape, groups), channel_sums(dy)]


def _weight_gradient(x: Edge, dy: Edge, windows: Windows, shape: list[int], groups: int) -> Edge:
    if groups == 1 and (windows.kernel == 1).all() and windows.keeps_places:
        maps = dy.reshape(0, 0, -1) @ flip(x.reshape(0, 0, -1))
        return maps.sum([0]).reshape(*shape)
    patches = windows.patches(batch_last(x), shape[1] * groups)
    patches = patches.reshape(groups, math.prod(shape[1:]), -1)
    if groups == 1 and PLACES_FIRST in dy.layouts:  # as a pool leaves it
        return flip(patches @ places_first(dy).reshape(-1, shape[0])).reshape(*shape)
    drows = batch_last(dy).reshape(groups, shape[0] // groups, -1)
    return (drows @ flip(patches)).reshape(*shape)


def small_conv(node: Node) -> Backward | None:
    """Replaces a Conv on a small map by matrix products, and returns the gradient of those."""
    x, weight, bias, y = node.inputs[0], node.inputs[1], node.input(2), node.outputs[0]
    if None in (*x.shape[1:], *weight.shape) or math.prod(fixed(x, range(2, x.rank))) > SMALL_MAP:
        return None
    shape, groups = fixed(weight, range(weight.rank)), node.get("group", 1)
    windows, used = Windows.of(node, x, y, shape[2:]).without_idle_taps()
    has_idle_taps = used.shape[0] > used.shape[1]
    if has_idle_taps:
        weight = op("Flatten", weight, axis=2) @ used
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
    output = (left @ right).reshape(shape[0], -1)
    y.redefine(maps_from(BATCH_LAST, output if bias is ABSENT else output + bias.reshape(-1, 1), y))

    def gradient(_: Node, dy: Edge) -> Gradients:
        drows = batch_last(dy).reshape(groups, places if is_depthwise else shape[0] // groups, -1)
        dweight = drows @ flip(right)
        dx = transposed(left) @ drows
        if is_depthwise:
            dweight = op("Gemm", dweight.reshape(groups, -1), picks, transB=1)
        elif not picks_nothing:
            dx = picks.transpose(1, 0) @ dx.reshape(shape[1] * groups, taps * places, -1)
        if has_idle_taps:
            dweight = dweight.reshape(-1, taps) @ used.T
        dbias = drows.reshape(shape[0], -1).sum([1])
        return [maps_from(BATCH_LAST, dx, x), dweight.reshape(*shape), dbias]

    return gradient
