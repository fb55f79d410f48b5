"""Rewrites runs of layers into equal ones that train in fewer passes over their numbers."""

from collections import Counter

from onnx import helper

from fedbus_model.graph import Edge, Node, nodes_behind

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
