"""Gradients of pools."""

from functools import reduce

import numpy as np

from fedbus_model.graph import Node, Unsupported, Wire, op
from fedbus_model.rules.layout import scatter
from fedbus_model.rules.shapes import Gradients, reshape_like
from fedbus_model.rules.windows import Windows


def max_pool(node: Node, dy: Wire) -> Gradients:
    if node.get("storage_order"):
        raise Unsupported("its indices are in column-major order")
    if len(node.outputs) < 2 or not node.outputs[1].node:
        node.outputs[1:] = [Wire(node=node)]
    return [scatter(dy, node.outputs[1], node.inputs[0])]


def average_pool(node: Node, dy: Wire) -> Gradients:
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
