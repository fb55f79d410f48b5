"""Nodes that run differently in training get new forward edges here, and rules to match."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fedbus_core.errors import FedbusError
from fedbus_core.onnx.plan import NOISE, NOISE_LENGTH
from fedbus_model.graph import EVAL_MODE, Edge, Node, op
from fedbus_model.repairs.noise import IS_TRAINING, NORMAL, UNIFORM
from fedbus_model.rules.convolution import small_conv
from fedbus_model.rules.normalisation import Channels
from fedbus_model.rules.pooling import tiled_max_pool
from fedbus_model.rules.shapes import reshape_like, size_of
from fedbus_model.rules.table import GradientRule

_FASTER = {"Conv": small_conv, "MaxPool": tiled_max_pool}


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


def set_training_mode(nodes: Sequence[Node], statistics: list[Edge], batch: int) -> TrainingMode:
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
        elif node.op in _FASTER and (gradient := _FASTER[node.op](node)):
            mode.rules[node] = GradientRule(gradient)
    return mode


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
    channels = Channels(x)
    count = size_of(x, [0, *range(2, x.rank)])
    share = op("Reciprocal", count)
    mean = channels.sum(x) * share
    centred = x - channels.spread(mean)
    variance = channels.sum(centred * centred) * share
    inverse = op("Reciprocal", op("Sqrt", variance + node.get("epsilon", 1e-5)))
    factor = channels.spread(scale * inverse)
    node.outputs[0].redefine(centred * factor + channels.spread(bias))

    # PyTorch and Keras keep the unbiased variance, where onnxruntime would keep the biased one.
    unbiased = variance * (count / op("Max", count - 1, 1))
    momentum = node.get("momentum", 0.9)
    for running, now in ((running_mean, mean), (running_variance, unbiased)):
        mode.statistics[running] = mode.statistics[running] * momentum + now * (1 - momentum)

    def gradient(_: Node, dy: Edge) -> list[Edge]:
        dbias, dscale = channels.sum(dy), channels.sum(dy * centred) * inverse
        along = centred * channels.spread(dscale * inverse * share)
        return [(dy - along - channels.spread(dbias * share)) * factor, dscale, dbias]

    mode.rules[node] = GradientRule(gradient, 3)
