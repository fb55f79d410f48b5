"""Rewrites the probed graph into fewer and plainer nodes."""

import numpy as np
from onnx import helper

from fedbus_model.graph import Edge, Node, constant, nodes_behind


def name_cast_types(outputs: list[Edge]) -> None:
    """onnxruntime cannot fold a CastLike, and warns of each one in the user's application."""
    for node in nodes_behind(outputs):
        if node.op == "CastLike":
            to = helper.np_dtype_to_tensor_dtype(np.dtype(node.outputs[0].dtype))
            node.op, node.inputs = "Cast", node.inputs[:1]
            node.attributes["to"] = helper.make_attribute("to", to)


def simplify(outputs: list[Edge]) -> None:
    for node in nodes_behind(outputs):
        result = node.outputs[0]
        is_known = result.dtype and result.shape.count(None) <= 1 and 0 not in result.shape
        if is_known and node.op in ("Reshape", "Squeeze", "Flatten"):
            _reshape(node.inputs[0], result)
        elif is_known and node.get("ceil_mode"):
            # Opset 20 infers one place too many for some of these pools, so state their shape.
            node.outputs[0] = Edge(node=node, shape=result.shape, dtype=result.dtype)
            _reshape(node.outputs[0], result)
        elif is_known and node.op == "SequenceAt":
            _slice_instead(node)
        for edge in node.outputs:  # arithmetic on shapes would otherwise run at every step
            if edge.value is not None and edge not in outputs:
                edge.node = None


def _reshape(source: Edge, result: Edge) -> None:
    shape = constant([size or -1 for size in result.shape])
    result.node = Node("Reshape", [source, shape], [result])


def _slice_instead(node: Node) -> None:
    """PyTorch writes chunk, split and unbind as a sequence, which has no gradient."""
    split, result = node.inputs[0].node, node.outputs[0]
    if split is None or split.op != "SplitToSequence" or node.inputs[1].value is None:
        return
    x, given, index = split.inputs[0], split.input(1), node.setting(1)
    axis = split.get("axis", 0) % x.rank
    if not (length := x.shape[axis]) or (given.name and given.value is None):
        return
    sizes = split.setting(1, 1)
    if isinstance(sizes, int):
        sizes = [min(sizes, length - start) for start in range(0, length, sizes)]
    start = sum(sizes[:index])
    part = x.part(axis, start, start + sizes[index])
    part.shape, part.dtype = (*x.shape[:axis], sizes[index], *x.shape[axis + 1 :]), x.dtype
    _reshape(part, result)
