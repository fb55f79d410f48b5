"""Rewrites runs of layers into equal ones that train in fewer passes over their numbers."""

from collections import Counter

import numpy as np
from onnx import helper

from fedbus_model.graph import ABSENT, Edge, Node, constant, nodes_behind

GROUP_NORM = "fedbus/GroupNorm"  # no op of ONNX: `set_training_mode` spells it out


def fuse(outputs: list[Edge], trained: list[Edge]) -> None:
    """Changes the nodes behind `outputs` in place."""
    nodes = nodes_behind(outputs)
    readers = Counter([*outputs, *(edge for node in nodes for edge in node.inputs + node.captured)])

    def chain(last: Node, *kinds: str) -> list[Node]:
        """The nodes that end in `last`, if they are of these kinds and each feeds only the next."""
        found = [last]
        while len(found) < len(kinds):
            edge = found[0].input(0)
            if not edge.node or readers[edge] > 1:
                return []
            found.insert(0, edge.node)
        return found if tuple(node.op for node in found) == kinds else []

    for node in nodes:
        if pair := chain(node, "Relu", "MaxPool"):
            if not any(readers[places] for places in node.outputs[1:]):
                _pool_first(*pair)
        elif run := chain(node, "Reshape", "InstanceNormalization", "Reshape", "Mul", "Add"):
            _group_norm(run, trained)
        elif node.op == "Gather" and _known(node.inputs[1]) == -1:
            _last_state(node)


def _pool_first(relu: Node, pool: Node) -> None:
    """A Relu keeps the order of numbers, so it may come after the pool, where there are fewer."""
    y = pool.outputs[0]
    pooled = Edge(node=pool, shape=y.shape, dtype=y.dtype)
    pool.inputs, pool.outputs = relu.inputs, [pooled]
    relu.inputs, relu.outputs, y.node = [pooled], [y], relu


def _group_norm(run: list[Node], trained: list[Edge]) -> None:
    """PyTorch writes a GroupNorm as an InstanceNorm of the groups, which is then scaled."""
    split, norm, join, multiply, add = run
    x, scale, bias, y = split.inputs[0], multiply.inputs[1], add.inputs[1], add.outputs[0]
    grouped, ones, zeros = norm.inputs
    if x.rank < 3 or not x.shape == join.outputs[0].shape == y.shape or None in x.shape[1:]:
        return
    channels, groups = x.shape[1] or 0, grouped.shape[1] or 0
    column = (1, channels, *[1] * (x.rank - 2))
    if (
        grouped.probed_shape[0] == x.probed_shape[0]
        and channels % groups == 0
        and {scale.shape, bias.shape} <= {column, column[1:]}
        and all(
            edge.value is not None and edge not in trained and (edge.value == number).all()
            for edge, number in ((ones, 1), (zeros, 0))
        )
    ):
        attributes = norm.attributes | {"size": helper.make_attribute("size", channels // groups)}
        y.node = Node(GROUP_NORM, [x, scale, bias], [y], attributes, norm.name, place=norm.place)


def _last_state(gather: Node) -> None:
    """`states[:, -1]` is a recurrent layer's own second output, whose gradient is no sequence."""
    moves, layer = [], gather.inputs[0].node
    while layer and (layer.op in ("Transpose", "Reshape", "Squeeze") or _takes_all(layer)):
        moves.append(layer)
        layer = layer.inputs[0].node
    states = (moves[-1] if moves else gather).inputs[0]
    if not layer or layer.op not in ("LSTM", "GRU") or states is not layer.outputs[0]:
        return
    is_forward = layer.get("direction", "forward") == "forward"
    if not is_forward or layer.get("layout") or layer.input(4) is not ABSENT:
        return

    # Follow each number's place through the moves, to see which ones the Gather picks.
    moved = places = np.arange(np.prod(states.probed_shape)).reshape(states.probed_shape)
    for move in reversed(moves):
        is_transpose, shape = move.op == "Transpose", move.outputs[0].probed_shape
        moved = moved.transpose(move.get("perm")) if is_transpose else moved.reshape(shape)
    if np.array_equal(moved.take(-1, gather.get("axis", 0)), places[-1, 0]):
        if len(layer.outputs) < 2 or layer.outputs[1] is ABSENT:
            layer.outputs[1:2] = [Edge(node=layer, shape=states.shape[1:], dtype=states.dtype)]
        y = gather.outputs[0]
        y.node = Node("Squeeze", [layer.outputs[1], constant([0])], [y])


def _takes_all(node: Node) -> bool:
    """Whether this is the Slice that PyTorch writes for a bare `:`."""
    bounds = (_known(node.input(index)) for index in (1, 2, 4))  # start, end and step
    return node.op == "Slice" and [*bounds] == [[0], [2**63 - 1], [1]]


def _known(edge: Edge) -> object:
    """Its value, if that is one number and the same for every batch."""
    return edge.value.tolist() if edge.value is not None and edge.value.size == 1 else None
