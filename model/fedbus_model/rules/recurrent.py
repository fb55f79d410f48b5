"""Gradients of LSTM and GRU.

onnxruntime's own op runs forward. It keeps no gates, but with every hidden state known they are
one large product, so only the few operations that truly go step by step are in a Scan.

An LSTM can instead run forward in a Scan that keeps its gates. That saves the product, and holds
six more sequences until its gradient is done.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from fedbus_model.graph import ABSENT, Edge, Node, Unsupported, op, ops
from fedbus_model.rules.shapes import Gradients, fixed, transposed

_ACTIVATIONS = {"LSTM": [b"Sigmoid", b"Tanh", b"Tanh"], "GRU": [b"Sigmoid", b"Tanh"]}
# Of one direction: what replaces the op's outputs, if anything, and the gradients of its inputs.
_Result = tuple[list[Edge], list[Edge]]
KEEPING_LAYERS = 2  # the last LSTMs of a model keep their gates. All would take too much memory
KEEPING_NUMBERS = 512  # in a batch's state, below which a Scan's steps cost more than they save


@dataclass(frozen=True)
class _Pass:
    """The tensors of one direction of a layer. Sequences are [time, batch, numbers]."""

    backwards: bool
    x: Edge
    states: Edge  # from the op itself
    weight: Edge  # [gates * size, inputs]
    recurrence: Edge  # [gates * size, size]
    biases: list[Edge]  # of the input's sums and of the state's
    first: Edge
    first_cell: Edge
    dstates: list[Edge]  # empty if only the last state or cell has a gradient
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
        columns = op("Squeeze", transposed(op("Unsqueeze", self._rows, [0])), [0])
        joined = (columns @ op("Flatten", dsums, axis=2)).transpose(1, 0)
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
    """`step` takes the states and a slice of each sequence, and gives new states, then outputs."""
    inputs = [Edge(shape=(None, None), dtype="float32") for _ in [*states, *sequences]]
    outputs = step(*inputs)
    results = ops(
        "Scan",
        len(outputs),
        *states,
        *sequences,
        num_scan_inputs=len(sequences),
        scan_input_directions=[int(backwards)] * len(sequences),
        scan_output_directions=[int(backwards)] * (len(outputs) - len(states)),
    )
    assert results[0].node
    results[0].node.body, results[0].node.captured = (inputs, outputs), list(captured)
    return results


def _join(*parts: Edge) -> Edge:
    return op("Concat", *parts, axis=-1)


def _lstm_steps(p: _Pass) -> tuple[list[Edge], list[Edge]]:
    """Runs the layer. Gives its last state and cell, and for each step what `_lstm_again` does."""
    joined = _join(p.weight, (p.biases[0] + p.biases[1]).reshape(-1, 1), p.recurrence)
    by_gate = [weight.transpose(1, 0) for weight in ops("Split", 4, joined, num_outputs=4)]

    def step(state: Edge, cell: Edge, x: Edge) -> list[Edge]:
        row = _join(x, state)
        i, o, f, g = _activated([op("Gemm", row, weight) for weight in by_gate])
        kept = cell * f
        cell = kept + i * g
        tanh = op("Tanh", cell)
        return [o * tanh, cell, i, o, f, g, kept, tanh]

    x = op("Pad", p.x, [0, 1], 1, [2])  # the bias is the weight of this one
    results = _scan(step, [p.first, p.first_cell], [x], p.backwards, by_gate)
    return results[:2], results[2:]


def _lstm_again(p: _Pass, sums: Edge) -> list[Edge]:
    """For each step: the four gates, what is kept of the cell, and the tanh of the new cell."""
    i, o, f, g = _activated(ops("Split", 4, sums, axis=2, num_outputs=4))
    new = i * g

    def step(cell: Edge, f: Edge, new: Edge) -> list[Edge]:
        kept = cell * f
        return [kept + new, kept]

    _, kept = _scan(step, [p.first_cell], [f, new], p.backwards)
    return [i, o, f, g, kept, op("Tanh", kept + new)]


def _activated(sums: list[Edge]) -> list[Edge]:
    return [*(op("Sigmoid", part) for part in sums[:3]), op("Tanh", sums[3])]


def _lstm(p: _Pass, keep_gates: bool) -> _Result:
    """The gradients of x, weight, recurrence, biases, first state and first cell."""

    def affine(states: Edge) -> _Affine:
        previous = _shifted(p.first, states, p.backwards)
        return _Affine([p.x, previous], [p.weight, p.recurrence], p.biases[0] + p.biases[1])

    if keep_gates:
        lasts, (i, o, f, g, kept, tanh) = _lstm_steps(p)
        states = o * tanh
        gates, outputs = affine(states), [states, *lasts]
    else:
        states, gates, outputs = p.states, affine(p.states), []
        i, o, f, g, kept, tanh = _lstm_again(p, gates.sums)
    new = i * g
    slopes = _join(new * (1 - i), states * (1 - o), kept * (1 - f), i - new * g)

    def step(dh: Edge, dc: Edge, to_cell: Edge, f: Edge, slopes: Edge, *dy: Edge) -> list[Edge]:
        dh = sum(dy, dh)
        dc = dc + dh * to_cell
        dsums = _join(dc, dh, dc, dc) * slopes
        return [dsums @ p.recurrence, dc * f, dsums]

    sequences = [o - states * tanh, f, slopes, *p.dstates]
    dh, dc, dsums = _scan(step, [p.dlast, p.dlast_cell], sequences, not p.backwards, [p.recurrence])
    dweight, drecurrence, dbias = gates.gradients(dsums)
    return outputs, [dsums @ p.weight, dweight, drecurrence, _join(dbias, dbias), dh, dc]


def _gru(p: _Pass) -> _Result:
    """As for an LSTM, but without a cell."""
    previous = _shifted(p.first, p.states, p.backwards)
    from_input = _Affine([p.x], [p.weight], p.biases[0])
    from_state = _Affine([previous], [p.recurrence], p.biases[1])
    xz, xr, xn = ops("Split", 3, from_input.sums, axis=2, num_outputs=3)
    hz, hr, hn = ops("Split", 3, from_state.sums, axis=2, num_outputs=3)
    z, r = op("Sigmoid", xz + hz), op("Sigmoid", xr + hr)
    n = op("Tanh", xn + r * hn)
    to_n = (1 - z) * (1 - n * n)
    to_z, to_r = (previous - n) * z * (1 - z), to_n * hn * r * (1 - r)
    slopes = _join(to_z, to_r, to_n * r)

    def step(dh: Edge, z: Edge, slopes: Edge, *dy: Edge) -> list[Edge]:
        dh = dh + dy[0] if dy else op("Identity", dh)  # an input cannot be an output itself
        return [op("Gemm", _join(dh, dh, dh) * slopes, p.recurrence, dh * z), dh]

    dh, dhs = _scan(step, [p.dlast], [z, slopes, *p.dstates], not p.backwards, [p.recurrence])
    thrice = _join(dhs, dhs, dhs)
    dinput = thrice * _join(to_z, to_r, to_n)
    dweight, dinput_bias = from_input.gradients(dinput)
    drecurrence, dstate_bias = from_state.gradients(thrice * slopes)
    return [], [dinput @ p.weight, dweight, drecurrence, _join(dinput_bias, dstate_bias), dh]


def worth_keeping_gates(nodes: Sequence[Node], batch: int) -> list[Node]:
    """The LSTMs that should run forward in a Scan."""
    last = [node for node in nodes if node.op == "LSTM"][-KEEPING_LAYERS:]
    return [node for node in last if batch * node.get("hidden_size", 0) >= KEEPING_NUMBERS]


def _check(node: Node, directions: int) -> None:
    usual = _ACTIVATIONS[node.op] * directions
    if node.get("activations", usual) != usual or node.get("clip") or node.get("input_forget"):
        raise Unsupported("only the usual sigmoid and tanh gates have a rule")
    if node.input(4) is not ABSENT or node.input(7) is not ABSENT or node.get("layout"):
        raise Unsupported("sequence lengths, peepholes and layout = 1 have no rule")
    if node.op == "GRU" and not node.get("linear_before_reset"):
        raise Unsupported("it resets before the product; in Keras, use reset_after=True")


def recurrent(node: Node, *dys: Edge | None, keep_gates: bool = False) -> Gradients:
    directions, width, size = fixed(node.inputs[2], range(3))
    _check(node, directions)
    if node.outputs[0] is ABSENT:
        node.outputs[0] = Edge(node=node)
    dy, dlast, dlast_cell = (*(dy or ABSENT for dy in dys), ABSENT, ABSENT)[:3]
    batch = op("Shape", node.inputs[0], start=1, end=2)
    nothing = op("ConstantOfShape", op("Concat", batch, [size], axis=0))

    def direction(index: int) -> _Pass:
        def own(edge: Edge, otherwise: Edge = ABSENT, axis: int = 0) -> Edge:
            if edge is ABSENT:
                return otherwise
            if directions == 1:
                return op("Squeeze", edge, [axis])
            return op("Gather", edge, np.array(index), axis=axis)

        backwards = index == 1 or node.get("direction") == "reverse"
        biases = own(node.input(3), op("ConstantOfShape", [2 * width]))
        return _Pass(
            backwards,
            x=node.inputs[0],
            states=own(node.outputs[0], axis=1),
            first=own(node.input(5), nothing),
            weight=own(node.inputs[1]),
            recurrence=own(node.inputs[2]),
            biases=[biases.part(0, 0, width), biases.part(0, width)],
            first_cell=own(node.input(6), nothing),
            dstates=[] if dy is ABSENT else [own(dy, axis=1)],
            dlast=own(dlast, nothing),
            dlast_cell=own(dlast_cell, nothing),
        )

    through = partial(_lstm, keep_gates=keep_gates) if node.op == "LSTM" else _gru
    outputs, gradients = zip(*(through(direction(at)) for at in range(directions)), strict=True)
    for edge, parts, axis in zip(node.outputs, zip(*outputs, strict=True), (1, 0, 0), strict=False):
        if edge is not ABSENT:
            edge.redefine(_stacked(parts, axis))
    dxs, *others = zip(*gradients, strict=True)
    stacked = [_stacked(each, 0) for each in others]
    return [reduce(Edge.__add__, dxs), *stacked[:3], None, *stacked[3:]]


def _stacked(parts: Sequence[Edge], axis: int) -> Edge:
    layers = [op("Unsqueeze", part, [axis]) for part in parts]
    return op("Concat", *layers, axis=axis) if layers[1:] else layers[0]
