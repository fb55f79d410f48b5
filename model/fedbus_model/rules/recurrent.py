"""Gradients of LSTM and GRU.

onnxruntime's own op runs forward. It keeps no gates, but with every hidden state known they are
one large product, so only the few operations that truly go step by step are in a Scan.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from fedbus_model.graph import ABSENT, Edge, Node, Unsupported, op, ops
from fedbus_model.rules.shapes import Gradients, fixed

_ACTIVATIONS = {"LSTM": [b"Sigmoid", b"Tanh", b"Tanh"], "GRU": [b"Sigmoid", b"Tanh"]}


@dataclass(frozen=True)
class _Pass:
    """The tensors of one direction of a layer. Sequences are [time, batch, numbers]."""

    backwards: bool
    x: Edge
    previous: Edge  # the hidden state before each step
    weight: Edge  # [gates * size, inputs]
    recurrence: Edge  # [gates * size, size]
    biases: list[Edge]  # of the input's sums and of the state's
    first_cell: Edge
    dstates: Edge
    dlast: Edge
    dlast_cell: Edge


class _Affine:
    """The sum of each sequence times its weight, plus a bias, as a single matrix product."""

    def __init__(self, sequences: list[Edge], weights: list[Edge], bias: Edge) -> None:
        leading = op("Shape", sequences[0], end=2)
        ones = op("Expand", 1, op("Concat", leading, [1], axis=0))
        self._rows = op("Flatten", _join(*sequences, ones), axis=2)
        self._weights = [*weights, bias.reshape(-1, 1)]
        sums = op("Gemm", self._rows, _join(*self._weights), transB=1)
        self.sums = op("Reshape", sums, op("Concat", leading, [-1], axis=0))

    def gradients(self, dsums: Edge) -> list[Edge]:
        """The gradient of each weight, and then of the bias."""
        joined = op("Gemm", op("Flatten", dsums, axis=2), self._rows, transA=1)
        widths = op("Concat", *(op("Shape", weight, start=1) for weight in self._weights), axis=0)
        *dweights, dbias = ops("Split", len(self._weights), joined, widths, axis=1)
        return [*dweights, dbias.reshape(-1)]


def _shifted(first: Edge, sequence: Edge, backwards: bool) -> Edge:
    """For each step, the value of the step before it."""
    first = op("Unsqueeze", first, [0])
    parts = (sequence.part(0, 1), first) if backwards else (first, sequence.part(0, 0, -1))
    return op("Concat", *parts, axis=0)


def _scan(
    step: Callable[..., list[Edge]],
    states: Sequence[Edge],
    sequences: Sequence[Edge],
    backwards: bool,
    captured: Sequence[Edge] = (),
) -> list[Edge]:
    """`step` takes the states and a slice of each sequence, and gives new states and one output."""
    inputs = [Edge(shape=(None, None), dtype="float32") for _ in [*states, *sequences]]
    outputs = step(*inputs)
    results = ops(
        "Scan",
        len(outputs),
        *states,
        *sequences,
        num_scan_inputs=len(sequences),
        scan_input_directions=[int(backwards)] * len(sequences),
        scan_output_directions=[int(backwards)],
    )
    assert results[0].node
    results[0].node.body, results[0].node.captured = (inputs, outputs), list(captured)
    return results


def _join(*parts: Edge) -> Edge:
    return op("Concat", *parts, axis=-1)


def _lstm(p: _Pass) -> list[Edge]:
    """The gradients of x, weight, recurrence, biases, first state and first cell."""
    gates = _Affine([p.x, p.previous], [p.weight, p.recurrence], p.biases[0] + p.biases[1])
    sums = ops("Split", 4, gates.sums, axis=2, num_outputs=4)
    i, o, f = (op("Sigmoid", part) for part in sums[:3])
    g = op("Tanh", sums[3])
    new = i * g

    def forward(cell: Edge, f: Edge, new: Edge) -> list[Edge]:
        kept = cell * f
        return [kept + new, kept]

    _, kept = _scan(forward, [p.first_cell], [f, new], p.backwards)
    tanh = op("Tanh", kept + new)
    state = o * tanh
    slopes = _join(new * (1 - i), state * (1 - o), kept * (1 - f), i - new * g)

    def step(dh: Edge, dc: Edge, dy: Edge, to_cell: Edge, f: Edge, slopes: Edge) -> list[Edge]:
        dh = dh + dy
        dc = dc + dh * to_cell
        dsums = _join(dc, dh, dc, dc) * slopes
        return [dsums @ p.recurrence, dc * f, dsums]

    sequences = [p.dstates, o - state * tanh, f, slopes]
    dh, dc, dsums = _scan(step, [p.dlast, p.dlast_cell], sequences, not p.backwards, [p.recurrence])
    dweight, drecurrence, dbias = gates.gradients(dsums)
    return [dsums @ p.weight, dweight, drecurrence, _join(dbias, dbias), dh, dc]


def _gru(p: _Pass) -> list[Edge]:
    """As for an LSTM, but without a cell."""
    from_input = _Affine([p.x], [p.weight], p.biases[0])
    from_state = _Affine([p.previous], [p.recurrence], p.biases[1])
    xz, xr, xn = ops("Split", 3, from_input.sums, axis=2, num_outputs=3)
    hz, hr, hn = ops("Split", 3, from_state.sums, axis=2, num_outputs=3)
    z, r = op("Sigmoid", xz + hz), op("Sigmoid", xr + hr)
    n = op("Tanh", xn + r * hn)
    to_n = (1 - z) * (1 - n * n)
    to_z, to_r = (p.previous - n) * z * (1 - z), to_n * hn * r * (1 - r)
    slopes = _join(to_z, to_r, to_n * r)

    def step(dh: Edge, dy: Edge, z: Edge, slopes: Edge) -> list[Edge]:
        dh = dh + dy
        return [op("Gemm", _join(dh, dh, dh) * slopes, p.recurrence, dh * z), dh]

    dh, dhs = _scan(step, [p.dlast], [p.dstates, z, slopes], not p.backwards, [p.recurrence])
    thrice = _join(dhs, dhs, dhs)
    dinput = thrice * _join(to_z, to_r, to_n)
    dweight, dinput_bias = from_input.gradients(dinput)
    drecurrence, dstate_bias = from_state.gradients(thrice * slopes)
    return [dinput @ p.weight, dweight, drecurrence, _join(dinput_bias, dstate_bias), dh]


def _check(node: Node, directions: int) -> None:
    usual = _ACTIVATIONS[node.op] * directions
    if node.get("activations", usual) != usual or node.get("clip") or node.get("input_forget"):
        raise Unsupported("only the usual sigmoid and tanh gates have a rule")
    if node.input(4) is not ABSENT or node.input(7) is not ABSENT or node.get("layout"):
        raise Unsupported("sequence lengths, peepholes and layout = 1 have no rule")
    if node.op == "GRU" and not node.get("linear_before_reset"):
        raise Unsupported("it resets before the product; in Keras, use reset_after=True")


def recurrent(node: Node, *dys: Edge | None) -> Gradients:
    directions, width = fixed(node.inputs[2], range(2))
    _check(node, directions)
    if node.outputs[0] is ABSENT:
        node.outputs[0] = Edge(node=node)
    dy, dlast, dlast_cell = (*(dy or ABSENT for dy in dys), ABSENT, ABSENT)[:3]

    def direction(index: int) -> _Pass:
        def own(edge: Edge, otherwise: Edge = ABSENT, axis: int = 0) -> Edge:
            if edge is ABSENT:
                return otherwise
            if directions == 1:
                return op("Squeeze", edge, [axis])
            return op("Gather", edge, np.array(index), axis=axis)

        backwards = index == 1 or node.get("direction") == "reverse"
        biases = own(node.input(3), op("ConstantOfShape", [2 * width]))
        states = own(node.outputs[0], axis=1)
        nothing = op("ConstantOfShape", op("Shape", states, start=1))
        return _Pass(
            backwards,
            x=node.inputs[0],
            previous=_shifted(own(node.input(5), nothing), states, backwards),
            weight=own(node.inputs[1]),
            recurrence=own(node.inputs[2]),
            biases=[biases.part(0, 0, width), biases.part(0, width)],
            first_cell=own(node.input(6), nothing),
            dstates=own(dy, op("ConstantOfShape", op("Shape", states)), axis=1),
            dlast=own(dlast, nothing),
            dlast_cell=own(dlast_cell, nothing),
        )

    through = _lstm if node.op == "LSTM" else _gru
    dxs, *others = zip(*(through(direction(index)) for index in range(directions)), strict=True)
    stacked = [op("Concat", *(op("Unsqueeze", g, [0]) for g in each), axis=0) for each in others]
    return [reduce(Edge.__add__, dxs), *stacked[:3], None, *stacked[3:]]
