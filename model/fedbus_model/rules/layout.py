"""Gradients of ops that only move, repeat or pick numbers."""

import numpy as np

from fedbus_model.graph import ABSENT, Edge, Node, Unsupported, op, ops
from fedbus_model.rules.embedding import embedding
from fedbus_model.rules.shapes import (
    Gradients,
    fixed,
    indices,
    reshape_like,
    shape_of,
    unbroadcast,
    zeros_like,
)


def reshape(node: Node, dy: Edge) -> Gradients:
    return [reshape_like(dy, node.inputs[0])]


def transpose(node: Node, dy: Edge) -> Gradients:
    order = node.get("perm", range(node.inputs[0].rank)[::-1])
    return [dy.transpose(*np.argsort(order).tolist())]


def triangle(node: Node, dy: Edge) -> Gradients:
    return [node.rerun(dy, *node.inputs[1:])]


def shuffle(node: Node, dy: Edge) -> Gradients:
    """DepthToSpace and SpaceToDepth undo each other, with the channels in the same order."""
    size = node.get("blocksize")
    if node.op == "SpaceToDepth":
        return [op("DepthToSpace", dy, blocksize=size)]
    dx = op("SpaceToDepth", dy, blocksize=size)
    if node.get("mode") != "CRD":
        return [dx]
    [channels] = fixed(node.inputs[0], [1])
    return [op("Gather", dx, np.arange(channels).reshape(size * size, -1).T.ravel(), axis=1)]


def expand(node: Node, dy: Edge) -> Gradients:
    return [unbroadcast(dy, node.inputs[0], node.outputs[0].shape)]


def concat(node: Node, dy: Edge) -> Gradients:
    axis = node.get("axis")
    sizes = op("Concat", *(op("Gather", shape_of(x), [axis]) for x in node.inputs), axis=0)
    return ops("Split", len(node.inputs), dy, sizes, axis=axis)


def split(node: Node, *dys: Edge | None) -> Gradients:
    parts = [dy or zeros_like(y) for dy, y in zip(dys, node.outputs, strict=True)]
    return [op("Concat", *parts, axis=node.get("axis", 0))]


def scatter(dy: Edge, positions: Edge, x: Edge) -> Edge:
    """Adds each number of `dy` at its position in the flattened `x`."""
    zeros = op("ConstantOfShape", op("Size", x).reshape(1))
    total = op("ScatterElements", zeros, positions.reshape(-1), dy.reshape(-1), reduction="add")
    return reshape_like(total, x)


def pick(node: Node, dy: Edge) -> Gradients:
    """Any op that picks numbers: run on their positions, it tells where each one came from."""
    x = node.inputs[0]
    positions = reshape_like(indices(op("Size", x)), x)
    return [scatter(dy, node.rerun(positions, *node.inputs[1:]), x)]


def slice_(node: Node, dy: Edge) -> Gradients:
    x, y = node.inputs[0], node.outputs[0]
    if any(edge is not ABSENT and edge.value is None for edge in node.inputs[1:]):
        return pick(node, dy)
    starts = node.setting(1)
    axes = node.setting(3, list(range(len(starts))))
    if set(node.setting(4, [1])) != {1}:
        return pick(node, dy)
    # PyTorch writes the ":" of x[:, -1] as a slice of the whole batch.
    cuts = zip(axes, starts, node.setting(2), strict=True)
    cut = {axis: start for axis, start, end in cuts if start or end < 2**31 - 1}
    axes, starts = list(cut), list(cut.values())
    if not axes:
        return [dy]
    if any(x.shape[axis] is None for axis in axes):
        return pick(node, dy)
    sizes = fixed(x, axes)
    before = [slice(start, None).indices(n)[0] for start, n in zip(starts, sizes, strict=True)]
    after = np.subtract(sizes, before) - fixed(y, axes)
    return [op("Pad", dy, [*before, *after], None, axes)]


def total(terms: list[Edge], x: Edge) -> Edge:
    """The sum of the gradients of `x`. Those of slices that tile it are joined instead."""
    if len(terms) == 1:
        return terms[0]
    parts: dict[tuple[int, int, int], Edge] = {}  # by axis, start and end
    for pad in (term.node for term in terms):
        if pad and pad.op == "Pad" and pad.inputs[1].is_stored and pad.input(3).shape == (1,):
            (before, after), [axis] = pad.setting(1), pad.setting(3)
            if (size := x.shape[axis]) and min(before, after) >= 0:
                parts[axis, before, size - after] = pad.inputs[0]
    if len(parts) == len(terms):
        axes, starts, ends = zip(*sorted(parts), strict=True)
        if len(set(axes)) == 1 and (*starts, x.shape[axes[0]]) == (0, *ends):
            return op("Concat", *(parts[key] for key in sorted(parts)), axis=axes[0])
    return op("Sum", *terms)


def gather(node: Node, dy: Edge) -> Gradients:
    x, at = node.inputs
    axis = node.get("axis", 0) % x.rank
    size = x.shape[axis]
    if size and at.value is not None and not at.rank:
        before = int(at.value) % size
        return [op("Pad", op("Unsqueeze", dy, [axis]), [before, size - before - 1], None, [axis])]
    if axis or None in x.shape:
        return pick(node, dy)
    return embedding(node, dy)


def pad(node: Node, dy: Edge) -> Gradients:
    if node.get("mode", "constant") != "constant":
        return pick(node, dy)
    return [op("Pad", dy, -node.inputs[1], None, node.input(3))]


def resize(node: Node, dy: Edge) -> Gradients:
    """Resizing is a matrix product along each axis, and resizing the identity gives the matrix."""
    x, y = node.inputs[0], node.outputs[0]
    cropped = node.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if cropped or node.get("axes") or node.get("mode") == "cubic":
        raise Unsupported("only nearest and linear resizing of a whole tensor have a rule")
    scales = node.input(2).value
    for axis in range(1, x.rank):
        [size], [new] = fixed(x, [axis]), fixed(y, [axis])
        if size == new and (scales is None or not scales.size or scales[axis] == 1):
            continue
        eye = op("EyeLike", op("ConstantOfShape", [size, size]))
        if node.input(3) is ABSENT:
            matrix = node.rerun(
                eye,
                None,
                op("Concat", op("Gather", node.inputs[2], [axis]), np.ones(1, np.float32), axis=0),
            )
        else:
            matrix = node.rerun(eye, None, None, [new, size])
        order = list(range(x.rank))
        order[axis], order[-1] = order[-1], order[axis]
        dy = (dy.transpose(*order) @ matrix).transpose(*order)
    return [dy]
