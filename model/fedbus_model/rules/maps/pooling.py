"""Gradients of pools."""

import math
from functools import reduce

import numpy as np

from fedbus_model.graph import Edge, Node, Unsupported, op
from fedbus_model.rules.layout import scatter
from fedbus_model.rules.maps.transposes import PLACES_FIRST, maps_from, places_first
from fedbus_model.rules.maps.windows import Windows
from fedbus_model.rules.shapes import Backward, Gradients, indices, reshape_like


def max_pool(node: Node, dy: Edge) -> Gradients:
    if node.get("storage_order"):
        raise Unsupported("its indices are in column-major order")
    if len(node.outputs) < 2 or not node.outputs[1].node:
        node.outputs[1:] = [Edge(node=node)]
    return [scatter(dy, node.outputs[1], node.inputs[0])]


def tiled_max_pool(node: Node) -> Backward | None:
    """Replaces the usual MaxPool, whose small windows tile its input, and returns the gradient.

    Comparing whole planes is twice as fast as having onnxruntime find and scatter indices.
    """
    x, y, kernel = node.inputs[0], node.outputs[0], node.get("kernel_shape")
    if None in x.shape[1:] or x.dtype != "float32" or not 1 < math.prod(kernel) <= 9:
        return None
    windows = Windows.of(node, x, y, kernel)
    tiles = (windows.strides == kernel) & (windows.dilations == 1)
    if not tiles.all() or windows.before.any() or (windows.after > 0).any():
        return None
    size, taps = windows.sizes.prod(), math.prod(kernel)
    table, count = windows.table(), taps * windows.steps.prod()
    rows, by_tap = places_first(x), table.reshape(taps, -1)
    planes = [op("Gather", rows, op("Gather", by_tap, np.array(tap))) for tap in range(taps)]
    largest = op("Max", *planes)
    y.redefine(maps_from(PLACES_FIRST, largest, y))

    def gradient(_: Node, dy: Edge) -> Gradients:
        rest, parts = places_first(dy), []
        for plane in planes[:-1]:  # as in PyTorch, the first of equals takes all
            parts.append(rest * op("Equal", plane, largest).cast())
            rest -= parts[-1]
        dpatches = op("Concat", *parts, rest, axis=0)
        if count < size:  # what no window reads gets this row of zeros
            dpatches = op("Pad", dpatches, [0, 1], None, [0])
        back = op("ScatterElements", op("Expand", [count], [size]), table, indices(np.array(count)))
        return [maps_from(PLACES_FIRST, op("Gather", dpatches, back), x)]

    return gradient


def average_pool(node: Node, dy: Edge) -> Gradients:
    x, kernel = node.inputs[0], node.get("kernel_shape")
    windows = Windows.of(node, x, node.outputs[0], kernel)
    low, high = np.zeros_like(windows.sizes), windows.sizes
    if node.get("count_include_pad"):  # but not what ceil_mode adds past the padding
        low, high = -windows.before, high + node.get("pads", [*windows.after] * 2)[len(kernel) :]
    counted = [
        ((windows.positions(axis) >= low[axis]) & (windows.positions(axis) < high[axis])).sum(1)
        for axis in range(len(kernel))
    ]
    shares = (1 / reduce(np.multiply.outer, counted)).astype(np.float32)
    planes = (dy * shares).reshape(-1, 1, *windows.steps)
    ones = op("Expand", 1, [1, 1, *kernel])
    return [reshape_like(windows.spread(planes, ones), x)]
