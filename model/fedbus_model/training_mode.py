"""Nodes that run differently in training get new forward edges here, and rules to match."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from fedbus_core.errors import FedbusError
from fedbus_core.onnx.plan import NOISE, NOISE_LENGTH
from fedbus_model.fusing import GROUP_NORM
from fedbus_model.graph import EVAL_MODE, Edge, Node, op
from fedbus_model.repairs.noise import IS_TRAINING, NORMAL, UNIFORM
from fedbus_model.rules.embedding import embedding
from fedbus_model.rules.maps.convolution import small_conv
from fedbus_model.rules.maps.pooling import tiled_max_pool
from fedbus_model.rules.maps.winograd import winograd_conv
from fedbus_model.rules.normalisation import Channels, Standardised, group_norm
from fedbus_model.rules.recurrent import recurrent, worth_keeping_gates
from fedbus_model.rules.shapes import Backward, reshape_like, size_of
from fedbus_model.rules.table import GradientRule


@dataclass
class TrainingMode:
    """What training changes in a graph: noise, new statistics, and gradient rules."""

    noise: Edge
    dropouts: int = 0
    rules: dict[Node, GradientRule] = field(default_factory=dict)
    statistics: dict[Edge, Edge] = field(default_factory=dict)  # each one's value after the step

    def draw(self, like: Edge) -> Edge:
        """Uniform numbers: as many as `like` has, or NOISE_LENGTH if that is fewer.

        The trainer brings them, since onnxruntime's own do not follow the task's seed.
        """
        row = op("Gather", self.noise, np.array(self.dropouts))
        self.dropouts += 1
        return op("Slice", row, [0], op("Size", like).reshape(1))


def set_training_mode(
    nodes: Sequence[Node], statistics: list[Edge], padding_rows: Mapping[str, int], batch: int
) -> TrainingMode:
    mode = TrainingMode(Edge(NOISE, shape=(None, NOISE_LENGTH), dtype="float32"))
    mode.statistics = {edge: edge for edge in statistics}
    # In the file's order, since a BatchNorm that is used twice updates its statistics in turn.
    for node in sorted(nodes, key=lambda node: node.place):
        if node.op == "Dropout":
            _dropout(node, mode)
        elif node.op in NORMAL + UNIFORM:
            _random(node, mode)
        elif node.op == "Where" and node.inputs[0].name == IS_TRAINING:
            node.outputs[0].redefine(node.inputs[1])
        elif node.op == "BatchNormalization" and node.inputs[3] in mode.statistics:
            if node.name.startswith(EVAL_MODE):
                continue
            if batch == 1 and set(node.inputs[0].shape[2:]) <= {1}:
                raise FedbusError(f"{node} needs several examples. Raise [train] batch_size.")
            _batch_norm(node, mode)
        elif node.op == "Gather" and not node.get("axis") and node.inputs[0].name in padding_rows:
            row = padding_rows[node.inputs[0].name]
            mode.rules[node] = GradientRule(partial(embedding, padding_row=row), 1)
        elif gradient := _faster(node, batch):
            mode.rules[node] = GradientRule(gradient)
    for node in worth_keeping_gates(nodes, batch):
        mode.rules[node] = GradientRule(partial(recurrent, keep_gates=True), every_output=True)
    return mode


def _faster(node: Node, batch: int) -> Backward | None:
    """A gradient that suits this node's sizes, if any. Its forward edge may change to match."""
    if node.op == GROUP_NORM:
        output, gradient = group_norm(node, node.get("size"))
        node.outputs[0].redefine(output)
        return gradient
    if node.op == "Conv":
        return small_conv(node) or winograd_conv(node, batch)
    return tiled_max_pool(node) if node.op == "MaxPool" else None


def _dropout(node: Node, mode: TrainingMode) -> None:
    x, given = node.inputs[0], node.input(1)
    if given.value is not None and not given.value.any():
        return
    ratio = given.cast() if given.name else op("Identity", 0.5)
    kept = op("GreaterOrEqual", mode.draw(x), ratio).cast()
    mask = _repeated(kept * op("Reciprocal", op("Max", 1 - ratio, 1e-30)), x)
    node.outputs[0].redefine(x * mask)
    mode.rules[node] = GradientRule(lambda _, dy: [dy * mask], 1)


def _random(node: Node, mode: TrainingMode) -> None:
    y = node.outputs[0]
    like = node.inputs[0] if node.inputs else op("ConstantOfShape", node.get("shape"))
    like.shape = y.shape
    if node.op in UNIFORM:
        low = node.get("low", 0.0)
        numbers = mode.draw(like) * (node.get("high", 1.0) - low) + low
    else:  # the Box-Muller transform
        radius = op("Sqrt", op("Log", 1 - mode.draw(like)) * -2) * node.get("scale", 1.0)
        numbers = radius * op("Cos", mode.draw(like) * math.tau) + node.get("mean", 0.0)
    y.redefine(_repeated(numbers, like).cast(y.dtype))


def _repeated(numbers: Edge, like: Edge) -> Edge:
    count = op("Size", like).reshape(1)
    repeats = (count + [NOISE_LENGTH - 1]) / [NOISE_LENGTH]  # noqa: RUF005
    return reshape_like(op("Slice", op("Tile", numbers, repeats), [0], count), like)


def _batch_norm(node: Node, mode: TrainingMode) -> None:
    x, scale, bias, running_mean, running_variance = node.inputs
    channels, count = Channels(x), size_of(x, [0, *range(2, x.rank)])
    epsilon = node.get("epsilon", 1e-5)
    norm = Standardised(x, channels.rows(x), lambda sums: sums / count, scale, epsilon)
    node.outputs[0].redefine(channels.maps(norm.output(bias)))

    # PyTorch and Keras keep the unbiased variance, where onnxruntime would keep the biased one.
    unbiased = norm.variance * (count / op("Max", count - 1, 1))
    momentum = node.get("momentum", 0.9)
    for running, now in ((running_mean, norm.mean), (running_variance, unbiased)):
        mode.statistics[running] = mode.statistics[running] * momentum + now * (1 - momentum)

    def gradient(_: Node, dy: Edge) -> list[Edge]:
        drows, dscale, dbias = norm.gradients(channels.rows(dy))
        return [channels.maps(drows), dscale, dbias]

    mode.rules[node] = GradientRule(gradient, 3)
