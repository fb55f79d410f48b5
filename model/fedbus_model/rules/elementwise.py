"""Gradients of arithmetic and activations."""

import math
from collections.abc import Callable
from functools import reduce

from fedbus_model.graph import ABSENT, Edge, Node, Operand, op
from fedbus_model.rules.shapes import Gradients, unbroadcast

Slope = Callable[[Node, Edge, Edge], Edge]  # from the node, its input and its output


def _above(a: Operand, b: Operand) -> Edge:
    return op("Greater", a, b).cast()


def _between(x: Edge, low: Operand, high: Operand) -> Edge:
    return op("And", op("Greater", x, low), op("Less", x, high)).cast()


def _leaky(x: Edge, below: Operand) -> Edge:
    return op("Where", op("Greater", x, 0), 1, below)


def _gelu(node: Node, x: Edge, _: Edge) -> Edge:
    if node.get("approximate") != "tanh":
        density = op("Exp", x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
        return op("Erf", x * math.sqrt(0.5)) * 0.5 + 0.5 + x * density
    root, cubic = math.sqrt(2 / math.pi), 0.044715
    tanh = op("Tanh", x * (x * x * (root * cubic) + root))
    return (tanh + 1 + x * (1 - tanh * tanh) * (x * x * (3 * root * cubic) + root)) * 0.5


def _selu(node: Node, x: Edge, y: Edge) -> Edge:
    alpha, gamma = node.get("alpha", 1.6732632), node.get("gamma", 1.050701)
    return op("Where", op("Greater", x, 0), gamma, y + alpha * gamma)


def _mish(_: Node, x: Edge, __: Edge) -> Edge:
    tanh = op("Tanh", op("Softplus", x))
    return tanh + x * op("Sigmoid", x) * (1 - tanh * tanh)


def _clip(node: Node, x: Edge, _: Edge) -> Edge:
    low, high = node.input(1), node.input(2)
    return _between(x, -math.inf if low is ABSENT else low, math.inf if high is ABSENT else high)


SLOPES: dict[str, Slope] = {
    "Abs": lambda _, x, y: op("Sign", x),
    "Acos": lambda _, x, y: op("Div", -1, op("Sqrt", 1 - x * x)),
    "Acosh": lambda _, x, y: op("Reciprocal", op("Sqrt", x * x - 1)),
    "Asin": lambda _, x, y: op("Reciprocal", op("Sqrt", 1 - x * x)),
    "Asinh": lambda _, x, y: op("Reciprocal", op("Sqrt", x * x + 1)),
    "Atan": lambda _, x, y: op("Reciprocal", x * x + 1),
    "Atanh": lambda _, x, y: op("Reciprocal", 1 - x * x),
    "Celu": lambda node, x, y: _leaky(x, y / node.get("alpha", 1.0) + 1),
    "Clip": _clip,
    "Cos": lambda _, x, y: -op("Sin", x),
    "Cosh": lambda _, x, y: op("Sinh", x),
    "Elu": lambda node, x, y: _leaky(x, y + node.get("alpha", 1.0)),
    "Erf": lambda _, x, y: op("Exp", -(x * x)) * (2 / math.sqrt(math.pi)),
    "Exp": lambda _, x, y: y,
    "Gelu": _gelu,
    "HardSigmoid": lambda node, x, y: _between(y, 0, 1) * node.get("alpha", 0.2),
    "HardSwish": lambda _, x, y: (
        op("HardSigmoid", x, alpha=1 / 6) + _between(x, -3, 3) * x * (1 / 6)
    ),
    "LeakyRelu": lambda node, x, y: _leaky(x, node.get("alpha", 0.01)),
    "Log": lambda _, x, y: op("Reciprocal", x),
    "Mish": _mish,
    "Reciprocal": lambda _, x, y: -(y * y),
    "Relu": lambda _, x, y: _above(y, 0),
    "Selu": _selu,
    "Shrink": lambda node, x, y: _above(op("Abs", x), node.get("lambd", 0.5)),
    "Sigmoid": lambda _, x, y: y * (1 - y),
    "Sin": lambda _, x, y: op("Cos", x),
    "Sinh": lambda _, x, y: op("Cosh", x),
    "Softplus": lambda _, x, y: op("Sigmoid", x),
    "Softsign": lambda _, x, y: (1 - op("Abs", y)) * (1 - op("Abs", y)),
    "Sqrt": lambda _, x, y: op("Div", 0.5, y),
    "Tan": lambda _, x, y: y * y + 1,
    "Tanh": lambda _, x, y: 1 - y * y,
    "ThresholdedRelu": lambda node, x, y: _above(x, node.get("alpha", 1.0)),
}


def activation(node: Node, dy: Edge) -> Gradients:
    return [dy * SLOPES[node.op](node, node.inputs[0], node.outputs[0])]


def _to_inputs(node: Node, *gradients: Edge) -> Gradients:
    shape = node.outputs[0].shape
    return [unbroadcast(g, x, shape) for g, x in zip(gradients, node.inputs, strict=True)]


def identity(_: Node, dy: Edge) -> Gradients:
    return [dy]


def negate(_: Node, dy: Edge) -> Gradients:
    return [-dy]


def add(node: Node, dy: Edge) -> Gradients:
    return _to_inputs(node, *[dy] * len(node.inputs))


def mean(node: Node, dy: Edge) -> Gradients:
    return add(node, dy * (1 / len(node.inputs)))


def subtract(node: Node, dy: Edge) -> Gradients:
    return _to_inputs(node, dy, -dy)


def multiply(node: Node, dy: Edge) -> Gradients:
    a, b = node.inputs
    return _to_inputs(node, dy * b, dy * a)


def divide(node: Node, dy: Edge) -> Gradients:
    da = dy / node.inputs[1]
    return _to_inputs(node, da, -(da * node.outputs[0]))


def power(node: Node, dy: Edge) -> Gradients:
    x, exponent = node.inputs[0], node.inputs[1].cast()
    logarithm = op("Log", op("Where", op("Equal", x, 0), 1, x))  # 0 to any power stays 0
    dx = dy * exponent * op("Pow", x, exponent - 1)
    return _to_inputs(node, dx, dy * node.outputs[0] * logarithm)


def extreme(node: Node, dy: Edge) -> Gradients:
    """Max and Min. Ties share the gradient."""
    hits = [op("Equal", x, node.outputs[0]).cast() for x in node.inputs]
    share = dy / reduce(Edge.__add__, hits)
    return _to_inputs(node, *(share * hit for hit in hits))


def where(node: Node, dy: Edge) -> Gradients:
    condition = node.inputs[0]
    return _to_inputs(node, dy, op("Where", condition, dy, 0), op("Where", condition, 0, dy))


def prelu(node: Node, dy: Edge) -> Gradients:
    x, slope = node.inputs
    return _to_inputs(node, dy * _leaky(x, slope), dy * op("Min", x, 0))
