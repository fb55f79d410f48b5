"""Gradients of ops that write some numbers of a tensor over others, as `x[:, 0] = y` does."""

from fedbus_model.graph import Edge, Node, Unsupported, op
from fedbus_model.rules.shapes import Gradients, zeros_like


def scatter(node: Node, dy: Edge) -> Gradients:
    _, places, updates = node.inputs
    reduction = node.get("reduction", "none")
    if reduction not in ("none", "add"):
        raise Unsupported("only replacing and adding have a rule")
    if node.op == "ScatterND":
        picked = op("GatherND", dy, places)
    else:
        picked = op("GatherElements", dy, places, axis=node.get("axis", 0))
    return [dy if reduction == "add" else node.rerun(dy, places, zeros_like(updates)), None, picked]


def top_k(node: Node, dy: Edge, _: None) -> Gradients:
    x, places = node.inputs[0], node.outputs[1]
    return [op("ScatterElements", zeros_like(x), places, dy, axis=node.get("axis", -1))]
