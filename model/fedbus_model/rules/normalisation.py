"""Gradients of Softmax and of the normalising layers."""

from dataclasses import dataclass

from fedbus_model.graph import ABSENT, Edge, Node, op, ops
from fedbus_model.rules.shapes import (
    Gradients,
    column_sums,
    fixed,
    reshape_like,
    shape_of,
    unbroadcast,
)


@dataclass(frozen=True)
class Channels:
    """Converts between tensors like `x`, [batch, channels, ...], and per-channel vectors.

    Both directions work on whole examples, since onnxruntime is slow to broadcast along short rows.
    """

    x: Edge

    def sum(self, edge: Edge) -> Edge:
        [channels] = fixed(self.x, [1])
        return column_sums(op("Flatten", edge)).reshape(channels, -1).sum([1])

    def spread(self, vector: Edge) -> Edge:
        column = vector.reshape(-1, *[1] * (self.x.rank - 2))
        if None in self.x.shape[1:]:
            return column
        return op("Expand", column, fixed(self.x, range(1, self.x.rank)))


def softmax(node: Node, dy: Edge) -> Gradients:
    y, axis = node.outputs[0], node.get("axis", -1)
    return [y * (dy - (dy * y).sum([axis], keep=True))]


def log_softmax(node: Node, dy: Edge) -> Gradients:
    return [dy - op("Exp", node.outputs[0]) * dy.sum([node.get("axis", -1)], keep=True)]


def frozen_batch_norm(node: Node, dy: Edge) -> Gradients:
    x, scale, _, mean, variance = node.inputs
    channels = Channels(x)
    inverse = op("Reciprocal", op("Sqrt", variance + node.get("epsilon", 1e-5)))
    dscale = channels.sum(dy * (x - channels.spread(mean))) * inverse
    return [dy * channels.spread(scale * inverse), dscale, channels.sum(dy)]


def _standardise(node: Node, axis: int, dz: Edge) -> tuple[Edge, Edge]:
    """The input standardised over the axes from `axis` on, and the gradient through that."""
    x = node.inputs[0]
    ones = op("Expand", 1, shape_of(x).part(0, axis))
    epsilon, axes = node.get("epsilon", 1e-5), range(axis, x.rank)
    z, _, inverse = ops("LayerNormalization", 3, x, ones, axis=axis, epsilon=epsilon)
    return z, (dz - dz.mean(axes, keep=True) - z * (dz * z).mean(axes, keep=True)) * inverse


def layer_norm(node: Node, dy: Edge) -> Gradients:
    x, scale, bias = node.inputs[0], node.inputs[1], node.input(2)
    z, dx = _standardise(node, node.get("axis", -1) % x.rank, dy * scale)
    dbias = None if bias is ABSENT else unbroadcast(dy, bias, x.shape)
    return [dx, unbroadcast(dy * z, scale, x.shape), dbias]


def instance_norm(node: Node, dy: Edge) -> Gradients:
    x, scale, _ = node.inputs
    channels = Channels(x)
    z, dx = _standardise(node, 2, dy * scale.reshape(-1, *[1] * (x.rank - 2)))
    return [reshape_like(dx, x), channels.sum(dy * z), channels.sum(dy)]


def lp_norm(node: Node, dy: Edge) -> Gradients:
    x, y, axes = node.inputs[0], node.outputs[0], [node.get("axis", -1)]
    is_l1 = node.get("p", 2) == 1
    norm = op("ReduceL1" if is_l1 else "ReduceL2", x, axes)
    along = (op("Sign", x) if is_l1 else y) * (dy * y).sum(axes, keep=True)
    return [(dy - along) / op("Max", norm, 1e-30)]
