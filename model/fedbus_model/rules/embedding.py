"""The gradient of a lookup of rows in a table."""

import math

import numpy as np

from fedbus_model.graph import Edge, Node, op, ops
from fedbus_model.rules.shapes import Gradients, fixed, zeros_like

WIDE_ROW = 32  # numbers, from which sorting the rows takes less time than scattering each number


def embedding(node: Node, dy: Edge, padding_row: int = -1) -> Gradients:
    """Adds up the rows of `dy` that were looked up at the same place, but for `padding_row`.

    ScatterND could add them itself, but loses some of the sums when it runs on several threads.
    """
    table = node.inputs[0]
    size, *row = fixed(table, range(table.rank))
    at = op("Mod", node.inputs[1].reshape(-1).cast("int64"), [size])  # -1 is the last row
    width = math.prod(row)

    def trains(places: Edge) -> Edge:
        return op("Not", op("Equal", places, [padding_row])).cast()

    def by_row(vector: Edge) -> Edge:  # broadcasting along short rows is several times slower
        return op("Expand", vector, [width, 1]).transpose(1, 0).reshape(-1, *row)

    if width < WIDE_ROW:
        places, numbers = by_row(at.cast("int32")), dy.reshape(-1, *row) * by_row(trains(at))
        return [op("ScatterElements", zeros_like(table), places, numbers, reduction="add")]
    places, sums = _sums_by_place(at, dy.reshape(-1, width))
    places = places.reshape(-1, 1)
    return [op("ScatterND", zeros_like(table), places, (sums * trains(places)).reshape(-1, *row))]


def _sums_by_place(at: Edge, rows: Edge) -> tuple[Edge, Edge]:
    """Each place once, and its sum. Among sorted rows, that is a difference of running totals."""
    places, order = ops("TopK", 2, at, op("Shape", at))
    ends = op("NonZero", places - op("Concat", places.part(0, 1), [-1], axis=0)).reshape(-1)
    running = op("CumSum", op("Gather", rows, order).cast("float64"), np.array(0))
    totals = op("Gather", running, ends)
    sums = totals - op("Pad", totals, [1, 0, 0, 0]).part(0, 0, -1)
    return op("Gather", places, ends), sums.cast()
