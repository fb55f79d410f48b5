"""Two other layouts of maps [batch, channels, *places], in which their rows are long.

*Batch last* is [channels * places, batch]: all examples go into one matrix product.
*Places first* is [places, batch * channels]: Gather and MatMul work along the places.

Each rule takes and gives maps in the usual layout. `cancel_transposes` then removes the way there
and back between two rules that work in the same one.
"""

import math

from fedbus_model.graph import ABSENT, Edge, nodes_behind, op
from fedbus_model.rules.elementwise import SLOPES
from fedbus_model.rules.shapes import fixed

BATCH_LAST, PLACES_FIRST = 1, 2  # the axis at which maps are flattened, before they are transposed

_ARITHMETIC = "Identity Cast Add Sum Sub Mul Div Neg Max Min Greater Less And Where"
_ELEMENTWISE = {*SLOPES, *_ARITHMETIC.split()}


def batch_last(maps: Edge) -> Edge:
    return op("Flatten", maps, axis=BATCH_LAST).transpose(1, 0)


def places_first(maps: Edge) -> Edge:
    return op("Flatten", maps, axis=PLACES_FIRST).transpose(1, 0)


def maps_from(layout: int, numbers: Edge, like: Edge) -> Edge:
    """Takes `numbers` from that layout back to the shape of `like`."""
    matrix = numbers.reshape(math.prod(fixed(like, range(layout, like.rank))), -1)
    maps = matrix.transpose(1, 0).reshape(-1, *fixed(like, range(1, like.rank)))
    maps.layouts, maps.shape = {layout: matrix}, like.shape
    return maps


def cancel_transposes(outputs: list[Edge]) -> None:
    """Also moves elementwise ops into the layout of their inputs, as they lie between the rules."""
    origins: dict[Edge, Edge] = {}  # for each edge, the result of `maps_from` that it is like
    for node in nodes_behind(outputs):
        result, source = node.outputs[0], node.input(0).node
        if node.op == "Reshape" and result.layouts:
            origins[result] = result
        elif node.op in _ELEMENTWISE:
            likes = [origins.get(edge) for edge in node.inputs if not _is_scalar(edge)]
            kinds = {like and (like.shape, *like.layouts) for like in likes}
            if len(kinds) == 1 and (like := likes[0]):
                origins[result], [layout] = like, like.layouts
                moved = node.rerun(*(edge.layouts.get(layout, edge) for edge in node.inputs))
                result.redefine(maps_from(layout, moved, like))
        elif node.op == "Transpose" and source and source.op == "Flatten":
            matrix = source.inputs[0].layouts.get(source.get("axis", 1))
            if matrix and node.get("perm") == [1, 0]:
                result.redefine(matrix)


def _is_scalar(edge: Edge) -> bool:
    return edge is ABSENT or (edge.value is not None and not edge.value.ndim)
