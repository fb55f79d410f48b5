"""One gradient rule for each op. docs/ops.md is generated from this table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fedbus_model.graph import Node, Unsupported, Wire
from fedbus_model.rules import (
    convolution,
    einsum,
    elementwise,
    layout,
    linear,
    normalisation,
    pooling,
    recurrent,
)
from fedbus_model.rules.shapes import Gradients


@dataclass(frozen=True)
class Rule:
    gradient: Callable[..., Gradients]  # from the node, and the gradient of each output
    inputs: int | None = None  # how many carry a gradient, if not all; the rest are settings
    note: str = ""
    every_output: bool = False  # otherwise `gradient` takes the first output's alone

    def apply(self, node: Node, arriving: Sequence[Wire | None]) -> Gradients:
        if self.every_output:
            return self.gradient(node, *arriving)
        if any(arriving[1:]):
            raise Unsupported("only its first output has a gradient")
        return self.gradient(node, arriving[0])


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_FIXED = "The axes that it slides along need a fixed size."
_GATES = "Either or both directions. Default activations; no sequence lengths"

GROUPS: dict[str, dict[str, Rule]] = {
    "Layers": {
        "Gemm": Rule(linear.gemm),
        "MatMul": Rule(linear.matmul),
        "Einsum": Rule(einsum.einsum, note="No letter twice in one operand."),
        "Conv": Rule(convolution.conv, note=f"Any strides, padding, dilation and groups. {_FIXED}"),
        "ConvTranspose": Rule(convolution.conv_transpose, note="As Conv."),
        "LSTM": Rule(recurrent.recurrent, note=f"{_GATES} or peepholes.", every_output=True),
        "GRU": Rule(
            recurrent.recurrent,
            note=f"{_GATES}. `linear_before_reset = 1`, as PyTorch and Keras write it.",
            every_output=True,
        ),
        "Dropout": Rule(elementwise.identity, 1, "Drops in training only."),
    },
    "Normalisation": {
        "BatchNormalization": Rule(
            normalisation.frozen_batch_norm,
            3,
            "Uses the batch's statistics in training, unless it is frozen.",
        ),
        "InstanceNormalization": Rule(
            normalisation.instance_norm, note="GroupNorm exports as this."
        ),
        "LayerNormalization": Rule(normalisation.layer_norm),
        "Softmax": Rule(normalisation.softmax),
        "LogSoftmax": Rule(normalisation.log_softmax),
    },
    "Pools and reductions": {
        "MaxPool": Rule(pooling.max_pool),
        "AveragePool": Rule(pooling.average_pool, note=_FIXED),
        **_each("GlobalAveragePool GlobalMaxPool", Rule(linear.reduce)),
        **_each("ReduceSum ReduceMean ReduceMax ReduceMin", Rule(linear.reduce, 1)),
        **_each("ReduceL2 ReduceSumSquare", Rule(linear.reduce, 1)),
    },
    "Activations": {
        **dict.fromkeys(elementwise.SLOPES, Rule(elementwise.activation, 1)),
        "PRelu": Rule(elementwise.prelu),
    },
    "Arithmetic": {
        **_each("Add Sum", Rule(elementwise.add)),
        "Sub": Rule(elementwise.subtract),
        "Mul": Rule(elementwise.multiply),
        "Div": Rule(elementwise.divide),
        "Neg": Rule(elementwise.negate),
        "Pow": Rule(elementwise.power, note="The exponent does not train."),
        **_each("Max Min", Rule(elementwise.extreme)),
        "Where": Rule(elementwise.where),
    },
    "Layout": {
        **_each("Identity Cast CastLike", Rule(elementwise.identity, 1)),
        **_each("Reshape Flatten Squeeze Unsqueeze", Rule(layout.reshape, 1)),
        "Transpose": Rule(layout.transpose),
        "Expand": Rule(layout.expand, 1),
        "Concat": Rule(layout.concat),
        "Split": Rule(layout.split, 1, every_output=True),
        "Slice": Rule(layout.slice_, 1),
        "Gather": Rule(layout.gather, 1, "An embedding exports as this."),
        **_each("GatherElements GatherND Tile", Rule(layout.pick, 1)),
        "Pad": Rule(layout.pad, 1),
        "Resize": Rule(layout.resize, 1, "Nearest and linear, of axes with a fixed size."),
    },
}
RULES = {name: rule for group in GROUPS.values() for name, rule in group.items()}
