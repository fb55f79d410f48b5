"""Gradients of Softmax and of the normalising layers."""

import math
from collections.abc import Callable

from fedbus_model.graph import ABSENT, Edge, Node, op, ops
from fedbus_model.rules.maps.channels import channel_products, channel_sums, scale_and_shift
from fedbus_model.rules.maps.transposes import BATCH_LAST, batch_last, maps_from
from fedbus_model.rules.shapes import (
    Backward,
    Gradients,
    fixed,
    reshape_like,
    shape_of,
    size_of,
    unbroadcast,
)

SHORT_ROW = 32  # numbers, below which onnxruntime takes longer to start on a row than to finish it


class Channels:
    """Converts tensors like `x` to [parts, channels, numbers], with long rows, and back."""

    def __init__(self, x: Edge) -> None:
        self._x = x
        self._is_batch_last = None not in x.shape[1:] and (
            BATCH_LAST in x.layouts or _places(x) < SHORT_ROW
        )

    def rows(self, edge: Edge) -> Edge:
        if self._is_batch_last:
            return batch_last(edge).reshape(1, *fixed(self._x, [1]), -1)
        return edge.reshape(0, 0, -1)

    def maps(self, rows: Edge) -> Edge:
        if self._is_batch_last:
            return maps_from(BATCH_LAST, rows, self._x)
        return reshape_like(rows, self._x)


class Standardised:
    """Rows [parts, channels, numbers] that were made from `x`, standardised and scaled.

    `average` turns a sum for each channel into the mean of all that shares its statistics.
    """

    def __init__(
        self, x: Edge, rows: Edge, average: Callable[[Edge], Edge], scale: Edge, epsilon: float
    ) -> None:
        self._average, self._length = average, _places(x)
        self.mean = average(channel_sums(rows))
        self._centred = rows - self.mean.reshape(-1, 1)
        self.variance = average(channel_products(self._centred, self._centred, self._length))
        self._deviation = op("Sqrt", self.variance + epsilon)
        self._factor = scale / self._deviation

    def output(self, bias: Edge) -> Edge:
        return scale_and_shift(self._centred, self._factor, bias)

    def gradients(self, dy: Edge) -> tuple[Edge, Edge, Edge]:
        """Of the rows, the scale and the bias."""
        dscale = channel_products(dy, self._centred, self._length) / self._deviation
        dbias = channel_sums(dy)
        slope = self._average(dscale * self._factor) / self._deviation
        along = scale_and_shift(self._centred, slope, self._average(dbias * self._factor))
        return dy * self._factor.reshape(-1, 1) - along, dscale, dbias


def _places(x: Edge) -> int:
    """How many numbers a channel of an example has at least."""
    return math.prod(filter(None, x.shape[2:]))


def softmax(node: Node, dy: Edge) -> Gradients:
    y, axis = node.outputs[0], node.get("axis", -1)
    return [y * (dy - (dy * y).sum([axis], keep=True))]


def log_softmax(node: Node, dy: Edge) -> Gradients:
    return [dy - op("Exp", node.outputs[0]) * dy.sum([node.get("axis", -1)], keep=True)]


def frozen_batch_norm(node: Node, dy: Edge) -> Gradients:
    x, scale, _, mean, variance = node.inputs
    channels = Channels(x)
    drows, deviation = channels.rows(dy), op("Sqrt", variance + node.get("epsilon", 1e-5))
    centred = channels.rows(x) - mean.reshape(-1, 1)
    dscale = channel_products(drows, centred, _places(x)) / deviation
    return [channels.maps(drows * (scale / deviation).reshape(-1, 1)), dscale, channel_sums(drows)]


def layer_norm(node: Node, dy: Edge) -> Gradients:
    x, scale, bias = node.inputs[0], node.inputs[1], node.input(2)
    axis = node.get("axis", -1) % x.rank
    ones = op("Expand", 1, shape_of(x).part(0, axis))
    epsilon, axes = node.get("epsilon", 1e-5), range(axis, x.rank)
    z, _, inverse = ops("LayerNormalization", 3, x, ones, axis=axis, epsilon=epsilon)
    dz = dy * scale
    dx = (dz - dz.mean(axes, keep=True) - z * (dz * z).mean(axes, keep=True)) * inverse
    dbias = None if bias is ABSENT else unbroadcast(dy, bias, x.shape)
    return [dx, unbroadcast(dy * z, scale, x.shape), dbias]


def instance_norm(node: Node, dy: Edge) -> Gradients:
    return group_norm(node, 1)[1](node, dy)


def group_norm(node: Node, size: int) -> tuple[Edge, Backward]:
    """The output and the gradient, where `size` channels of an example share their statistics."""
    x, scale, bias = node.inputs
    count = size_of(x, range(2, x.rank)) * size

    def rows(maps: Edge) -> Edge:  # as one example, which has the channels of all
        return op("Unsqueeze", op("Flatten", maps, axis=2), [0])

    def repeated(vector: Edge) -> Edge:
        return op("Tile", vector.reshape(-1), op("Shape", x, end=1))

    def average(sums: Edge) -> Edge:
        means = sums.reshape(-1, size).sum([1], keep=True) / count
        return op("Expand", means, [1, size]).reshape(-1)

    norm = Standardised(x, rows(x), average, repeated(scale), node.get("epsilon", 1e-5))

    def gradient(_: Node, dy: Edge) -> Gradients:
        dx, *vectors = norm.gradients(rows(dy))
        dscale, dbias = (op("Reshape", v, op("Shape", x, end=2)).sum([0]) for v in vectors)
        return [reshape_like(dx, x), reshape_like(dscale, scale), reshape_like(dbias, bias)]

    return reshape_like(norm.output(repeated(bias)), x), gradient


def lp_norm(node: Node, dy: Edge) -> Gradients:
    x, y, axes = node.inputs[0], node.outputs[0], [node.get("axis", -1)]
    is_l1 = node.get("p", 2) == 1
    norm = op("ReduceL1" if is_l1 else "ReduceL2", x, axes)
    along = (op("Sign", x) if is_l1 else y) * (dy * y).sum(axes, keep=True)
    return [(dy - along) / op("Max", norm, 1e-30)]
