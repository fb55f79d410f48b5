"""Gradients of LSTM and GRU.

onnxruntime's own op runs forward. It keeps no gates, but with every hidden state known they are
one large product, so only the few operations that truly go step by step are in a Scan.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fedbus_model.graph import ABSENT, Node, Unsupported, Wire, op, ops
from fedbus_model.rules.shapes import Gradients, column_sums, fixed, reshape_like, zeros_like

_ACTIVATIONS = {"LSTM": [b"Sigmoid", b"Tanh", b"Tanh"], "GRU": [b"Sigmoid", b"Tanh"]}


@dataclass(frozen=True)
class _Pass:
    """One direction of a layer. Sequences are [time, batch, numbers]."""

    backwards: bool
    recurrence: Wire  # [gates * size, size]
    from_input: Wire  # each gate's sum, with its bias
    from_state: Wire
    previous: Wire  # the hidden state before each step
    first_cell: Wire
    dstates: Wire
    dlast: Wire
    dlast_cell: Wire

    def shifted(self, first: Wire, sequence: Wire) -> Wire:
        return _shifted(first, sequence, self.backwards)


def _shifted(first: Wire, sequence: Wire, backwards: bool) -> Wire:
    """For each step, the value of the step before it."""
    first = op("Unsqueeze", first, [0])
    parts = (sequence.part(0, 1), first) if backwards else (first, sequence.part(0, 0, -1))
    return op("Concat", *parts, axis=0)


def _scan(
    step: Callable[..., list[Wire]],
    states: Sequence[Wire],
    sequences: Sequence[Wire],
    backwards: bool,
    captured: Sequence[Wire] = (),
) -> list[Wire]:
    """`step` takes the states and a slice of each sequence, and gives new states and one output."""
    inputs = [Wire(shape=(None, None), dtype="float32") for _ in [*states, *sequences]]
    outputs = [op("Identity", wire) for wire in step(*inputs)]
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


def _join(*parts: Wire) -> Wire:
    return op("Concat", *parts, axis=-1)


def _lstm(p: _Pass) -> list[Wire]:
    """The gradients of the input's sums, the state's sums, the first state and the first cell."""
    sums = ops("Split", 4, p.from_input + p.from_state, axis=2, num_outputs=4)
    i, o, f = (op("Sigmoid", part) for part in sums[:3])
    g = op("Tanh", sums[3])
    _, cells = _scan(lambda c, f, new: [c * f + new] * 2, [p.first_cell], [f, i * g], p.backwards)
    tanh = op("Tanh", cells)
    slopes = _join(
        g * i * (1 - i),
        tanh * o * (1 - o),
        p.shifted(p.first_cell, cells) * f * (1 - f),
        i * (1 - g * g),
    )

    def step(dh: Wire, dc: Wire, dy: Wire, to_cell: Wire, f: Wire, slopes: Wire) -> list[Wire]:
        dh = dh + dy
        dc = dc + dh * to_cell
        dsums = _join(dc, dh, dc, dc) * slopes
        return [dsums @ p.recurrence, dc * f, dsums]

    sequences = [p.dstates, o * (1 - tanh * tanh), f, slopes]
    dh, dc, dsums = _scan(step, [p.dlast, p.dlast_cell], sequences, not p.backwards, [p.recurrence])
    return [dsums, dsums, dh, dc]


def _gru(p: _Pass) -> list[Wire]:
    xz, xr, xn = ops("Split", 3, p.from_input, axis=2, num_outputs=3)
    hz, hr, hn = ops("Split", 3, p.from_state, axis=2, num_outputs=3)
    z, r = op("Sigmoid", xz + hz), op("Sigmoid", xr + hr)
    n = op("Tanh", xn + r * hn)
    to_n = (1 - z) * (1 - n * n)
    to_z, to_r = (p.previous - n) * z * (1 - z), to_n * hn * r * (1 - r)
    slopes = _join(to_z, to_r, to_n * r)

    def step(dh: Wire, dy: Wire, z: Wire, slopes: Wire) -> list[Wire]:
        dh = dh + dy
        return [op("Gemm", _join(dh, dh, dh) * slopes, p.recurrence, dh * z), dh]

    dh, dhs = _scan(step, [p.dlast], [p.dstates, z, slopes], not p.backwards, [p.recurrence])
    thrice = _join(dhs, dhs, dhs)
    return [thrice * _join(to_z, to_r, to_n), thrice * slopes, dh, dh]


def _check(node: Node, directions: int) -> None:
    usual = _ACTIVATIONS[node.op] * directions
    if node.get("activations", usual) != usual or node.get("clip") or node.get("input_forget"):
        raise Unsupported("only the usual sigmoid and tanh gates have a rule")
    if node.input(4) is not ABSENT or node.input(7) is not ABSENT or node.get("layout"):
        raise Unsupported("sequence lengths, peepholes and layout = 1 have no rule")
    if node.op == "GRU" and not node.get("linear_before_reset"):
        raise Unsupported("it resets before the product; in Keras, use reset_after=True")


def recurrent(node: Node, *dys: Wire | None) -> Gradients:
    x, weights, recurrences = node.inputs[:3]
    directions, width, size = fixed(recurrences, range(3))
    _check(node, directions)
    if node.outputs[0] is ABSENT:
        node.outputs[0] = Wire(node=node)
    dy, dlast, dlast_cell = (*dys, None, None)[:3]
    rows = op("Flatten", x, axis=2)
    per_gate = op("Concat", op("Shape", x, end=2), [width], axis=0)

    def direction(index: int) -> list[Wire]:
        def own(wire: Wire | None, otherwise: Wire, axis: int = 0) -> Wire:
            missing = wire is None or wire is ABSENT
            return otherwise if missing else op("Gather", wire, np.array(index), axis=axis)

        backwards = index == 1 or node.get("direction") == "reverse"
        weight, recurrence = own(weights, ABSENT), own(recurrences, ABSENT)
        bias = own(node.input(3), op("ConstantOfShape", [2 * width]))
        states = own(node.outputs[0], ABSENT, axis=1)
        nothing = op("ConstantOfShape", op("Shape", states, start=1))
        previous = _shifted(own(node.input(5), nothing), states, backwards)
        previous_rows = op("Flatten", previous, axis=2)
        from_input = op("Gemm", rows, weight, bias.part(0, 0, width), transB=1)
        from_state = op("Gemm", previous_rows, recurrence, bias.part(0, width), transB=1)
        states.shape = (None, None, size)
        dinput, dstate, dfirst, dfirst_cell = (_lstm if node.op == "LSTM" else _gru)(
            _Pass(
                backwards,
                recurrence,
                op("Reshape", from_input, per_gate),
                op("Reshape", from_state, per_gate),
                previous,
                first_cell=own(node.input(6), nothing),
                dstates=own(dy, zeros_like(states), axis=1),
                dlast=own(dlast, nothing),
                dlast_cell=own(dlast_cell, nothing),
            )
        )
        dinput, dstate = dinput.reshape(-1, width), dstate.reshape(-1, width)
        return [
            reshape_like(dinput @ weight, x),
            op("Gemm", dinput, rows, transA=1),
            op("Gemm", dstate, previous_rows, transA=1),
            _join(column_sums(dinput), column_sums(dstate)).reshape(-1),
            dfirst,
            dfirst_cell,
        ]

    dxs, *others = zip(*map(direction, range(directions)), strict=True)
    stacked = [op("Concat", *(op("Unsqueeze", g, [0]) for g in each), axis=0) for each in others]
    return [op("Sum", *dxs), *stacked[:3], None, *stacked[3:]]
