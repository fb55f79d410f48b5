"""One gradient rule for each op. docs/ops.md is generated from this table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fedbus_model.graph import Edge, Node, Unsupported
from fedbus_model.rules import (
    einsum,
    elementwise,
    layout,
    linear,
    normalisation,
    recurrent,
    scattering,
)
from fedbus_model.rules.maps import convolution, pooling
from fedbus_model.rules.shapes import Gradients


@dataclass(frozen=True)
class GradientRule:
    """How to differentiate one op, and the note on it for docs/ops.md."""

    gradient: Callable[..., Gradients]  # from the node, and the gradient of each output
    inputs: int | None = None  # how many carry a gradient, if not all; the rest are settings
    note: str = ""
    every_output: bool = False  # otherwise `gradient` takes the first output's alone

    def apply(self, node: Node, arriving: Sequence[Edge | None]) -> Gradients:
        if self.every_output:
            return self.gradient(node, *arriving)
        if any(arriving[1:]):
            raise Unsupported("only its first output has a gradient")
        return self.gradient(node, arriving[0])


def _each(names: str, rule: GradientRule) -> dict[str, GradientRule]:
    return dict.fromkeys(names.split(), rule)


_FIXED = "The axes that it slides along need a fixed size."
_GATES = "Either or both directions. Default activations; no sequence lengths"

GROUPS: dict[str, dict[str, GradientRule]] = {
    "Layers": {
        "Gemm": GradientRule(linear.gemm),
        "MatMul": GradientRule(linear.matmul),
        "Einsum": GradientRule(einsum.einsum, note="No letter twice in one operand."),
        "Conv": GradientRule(
            convolution.conv, note=f"Any strides, padding, dilation and groups. {_FIXED}"
        ),
        "ConvTranspose": GradientRule(convolution.conv_transpose, note="As Conv."),
        "LSTM": GradientRule(
            recurrent.recurrent, note=f"{_GATES} or peepholes.", every_output=True
        ),
        "GRU": GradientRule(
            recurrent.recurrent,
            note=f"{_GATES}. `linear_before_reset = 1`, as PyTorch and Keras write it.",
            every_output=True,
        ),
        "Dropout": GradientRule(elementwise.identity, 1, "Drops in training only."),
        **_each(
            "RandomNormalLike RandomUniformLike",
            GradientRule(elementwise.identity, 0, "Follows the job's seed in training."),
        ),
    },
    "Normalisation": {
        "BatchNormalization": GradientRule(
            normalisation.frozen_batch_norm,
            3,
            "Uses the batch's statistics in training, unless it is frozen.",
        ),
        "InstanceNormalization": GradientRule(
            normalisation.instance_norm, note="GroupNorm exports as this."
        ),
        "LayerNormalization": GradientRule(normalisation.layer_norm),
        "LpNormalization": GradientRule(normalisation.lp_norm),
        "Softmax": GradientRule(normalisation.softmax),
        "LogSoftmax": GradientRule(normalisation.log_softmax),
    },
    "Pools and reductions": {
        "MaxPool": GradientRule(pooling.max_pool),
        "AveragePool": GradientRule(pooling.average_pool, note=_FIXED),
        **_each("GlobalAveragePool GlobalMaxPool", GradientRule(linear.reduce)),
        **_each("ReduceSum ReduceMean ReduceMax ReduceMin", GradientRule(linear.reduce, 1)),
        **_each("ReduceL1 ReduceL2 ReduceSumSquare ReduceProd", GradientRule(linear.reduce, 1)),
        **_each("ReduceLogSum ReduceLogSumExp", GradientRule(linear.reduce, 1)),
        "CumSum": GradientRule(linear.cumulative_sum, 1),
        "TopK": GradientRule(scattering.top_k, 1, every_output=True),
    },
    "Activations": {
        **dict.fromkeys(elementwise.SLOPES, GradientRule(elementwise.activation, 1)),
        "PRelu": GradientRule(elementwise.prelu),
    },
    "Arithmetic": {
        **_each("Add Sum", GradientRule(elementwise.add)),
        "Sub": GradientRule(elementwise.subtract),
        "Mul": GradientRule(elementwise.multiply),
        "Div": GradientRule(elementwise.divide),
        "Neg": GradientRule(elementwise.negate),
        "Pow": GradientRule(elementwise.power),
        "Mean": GradientRule(elementwise.mean),
        **_each("Max Min", GradientRule(elementwise.extreme)),
        "Where": GradientRule(elementwise.where),
    },
    "Layout": {
        **_each("Identity Cast CastLike", GradientRule(elementwise.identity, 1)),
        **_each("Reshape Flatten Squeeze Unsqueeze", GradientRule(layout.reshape, 1)),
        "Transpose": GradientRule(layout.transpose),
        "Expand": GradientRule(layout.expand, 1),
        "Concat": GradientRule(layout.concat),
        "Split": GradientRule(layout.split, 1, every_output=True),
        "Slice": GradientRule(layout.slice_, 1),
        "Gather": GradientRule(layout.gather, 1, "An embedding exports as this."),
        **_each("GatherElements GatherND Tile", GradientRule(layout.pick, 1)),
        "ArrayFeatureExtractor": GradientRule(layout.pick, 1),
        **_each(
            "ScatterElements ScatterND",
            GradientRule(scattering.scatter, note="Replacing or adding, as in `x[:, 0] = y`."),
        ),
        **_each("DepthToSpace SpaceToDepth", GradientRule(layout.shuffle)),
        "Trilu": GradientRule(layout.triangle, 1),
        "Pad": GradientRule(layout.pad, 1),
        "Resize": GradientRule(layout.resize, 1, "Nearest and linear, of axes with a fixed size."),
    },
}
RULES = {name: rule for group in GROUPS.values() for name, rule in group.items()}
