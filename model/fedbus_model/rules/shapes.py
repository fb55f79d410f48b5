"""Shape arithmetic that rules share. It is done at submit time wherever the sizes are fixed."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from fedbus_model.graph import Edge, Node, Operand, Unsupported, constant, op

Gradients = Sequence[Edge | None]  # one for each input; None where the rule has none
Backward = Callable[[Node, Edge], Gradients]  # from the gradient of the node's output


def fixed(x: Edge, axes: Iterable[int]) -> list[int]:
    sizes = [x.shape[axis] for axis in axes]
    if None in sizes:
        raise Unsupported("it works along an axis of free size, which [model] axis_sizes can fix")
    return [size for size in sizes if size is not None]


def shape_of(x: Edge) -> Edge:
    return op("Shape", x) if None in x.shape else constant(fixed(x, range(x.rank)))


def size_of(x: Edge, axes: Iterable[int] | None = None) -> Edge:
    """How many numbers lie along `axes`, as a float scalar."""
    axes = list(range(x.rank) if axes is None else axes)
    if all(x.shape[axis] is not None for axis in axes):
        return constant(math.prod(fixed(x, axes)))
    return op("ReduceProd", op("Gather", op("Shape", x), axes), keepdims=0).cast()


def reshape_like(edge: Edge, x: Edge) -> Edge:
    if x.shape.count(None) > 1:
        return op("Reshape", edge, op("Shape", x))
    return edge.reshape(*(-1 if size is None else size for size in x.shape))


def indices(count: Operand) -> Edge:
    """0, 1, 2 and so on, below an int64 scalar."""
    return op("Range", np.array(0), count, np.array(1))


def zeros_like(x: Edge) -> Edge:
    return op("ConstantOfShape", shape_of(x))


def column_sums(matrix: Edge) -> Edge:
    """[rows, n] to [1, n]. A product with ones is several times faster than ReduceSum."""
    rows = op("Concat", [1], op("Shape", matrix, end=1), axis=0)
    return op("Expand", 1, rows) @ matrix


def unbroadcast(gradient: Edge, x: Edge, shape: Sequence[int | None]) -> Edge:
    """Sums a gradient of `shape` over the axes along which `x` was repeated."""
    padded = (1,) * (len(shape) - x.rank) + x.shape
    axes = [axis for axis, size in enumerate(shape) if padded[axis] == 1 and size != 1]
    if not axes:
        return gradient if x.rank == len(shape) else reshape_like(gradient, x)
    if set(padded[: axes[-1]]) <= {1}:
        return reshape_like(column_sums(op("Flatten", gradient, axis=axes[-1] + 1)), x)
    return reshape_like(gradient.sum(axes), x)


def flip(matrices: Edge, rank: int = 3) -> Edge:
    """Transposes each matrix of a stack."""
    return matrices.transpose(*range(rank - 2), rank - 1, rank - 2)


def transposed(matrices: Edge) -> Edge:
    """As `flip`, for the left side of a product.

    The extra axis keeps onnxruntime from merging it into the product, which transposes far slower.
    """
    return op("Unsqueeze", matrices, [3]).transpose(0, 2, 1, 3).reshape(0, 0, -1)
