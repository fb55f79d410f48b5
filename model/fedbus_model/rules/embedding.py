"""The gradient of a lookup of rows in a table."""

import math

import numpy as np

from fedbus_model.graph import Edge, Node, op, ops
from fedbus_model.rules.shapes import Backward, Gradients, fixed, zeros_like

WIDE_ROW = 32  # numbers, from which sorting the rows takes less time than scattering each number


def embedding(node: Node, dy: Edge) -> Gradients:
    """Adds up the rows of `dy` that were looked up at the same place.

    ScatterND could add them itself, but loses some of the sums when it runs on several threads.
    """
    table, at = node.inputs
    size, *row = fixed(table, range(table.rank))
    if math.prod(row) < WIDE_ROW:
        rows = dy.reshape(-1, *row)
        places = op("Expand", at.reshape(-1, *[1] * len(row)), op("Shape", rows))
        return [op("ScatterElements", zeros_like(table), places, rows, reduction="add")]
    at = op("Mod", at.reshape(-1).cast("int64"), [size])  # -1 is the last row
    places, sums = _sums_by_place(at, dy.reshape(-1, math.prod(row)))
    return [op("ScatterND", zeros_like(table), places.reshape(-1, 1), sums.reshape(-1, *row))]


def _sums_by_place(at: Edge, rows: Edge) -> tuple[Edge, Edge]:
    """Each place once, and its sum. Among sorted rows, that is a difference of running totals."""
    places, order = ops("TopK", 2, at, op("Shape", at))
    ends = op("NonZero", places - op("Concat", places.part(0, 1), [-1], axis=0)).reshape(-1)
    running = op("CumSum", op("Gather", rows, order).cast("float64"), np.array(0))
    totals = op("Gather", running, ends)
    sums = totals - op("Pad", totals, [1, 0, 0, 0]).part(0, 0, -1)
    return op("Gather", places, ends), sums.cast()


def padded_embedding(node: Node, row: int) -> Backward:
    """The gradient of a lookup that does not train `row`, which other uses of the table may."""
    counts = op("Not", op("Equal", node.inputs[1].cast("int64"), np.array(row))).cast()
    return lambda _, dy: embedding(node, dy * op("Unsqueeze", counts, [-1]))
