"""Rewrites scikit-learn's linear models, whose weights are attributes of one node, as layers."""

import numpy as np

from fedbus_model.graph import Edge, Network, Node, constant, nodes_behind, op

# ONNX's other models, which have no weights that a gradient could change.
WITHOUT_GRADIENT = ("SVM", "TreeEnsemble")


def expand_ml_ops(network: Network) -> None:
    for node in nodes_behind(network.outputs):
        transform = node.get("post_transform", "NONE")
        if node.op == "LinearRegressor" and transform == "NONE":
            node.outputs[0].redefine(_dense(node, *_coefficients(node, node.get("targets", 1))))
        elif node.op == "LinearClassifier" and transform in ("NONE", "LOGISTIC", "SOFTMAX"):
            _classifier(node, transform)
        elif node.op == "Normalizer" and node.get("norm") in ("L1", "L2"):
            x = node.inputs[0].cast()
            node.outputs[0].redefine(x / op("Max", op(f"Reduce{node.get('norm')}", x, [-1]), 1e-30))


def _coefficients(node: Node, rows: int) -> tuple[np.ndarray, np.ndarray]:
    weight = np.array(node.get("coefficients"), np.float32).reshape(rows, -1)
    return weight, np.array(node.get("intercepts") or [0] * rows, np.float32)


def _dense(node: Node, weight: np.ndarray, bias: np.ndarray) -> Edge:
    name = node.name or node.outputs[-1].name
    tensors = constant(weight, f"{name}.coefficients"), constant(bias, f"{name}.intercepts")
    return op("Gemm", node.inputs[0].cast(), *tensors, transB=1)


def _classifier(node: Node, transform: str) -> None:
    if names := node.get("classlabels_strings"):
        labels = np.array([name.decode() for name in names], object)
    else:
        labels = np.array(node.get("classlabels_ints"), np.int64)
    weight, bias = _coefficients(node, len(node.get("intercepts") or labels))
    # Two classes have one row of weights, which the file holds a second time, negated.
    is_mirrored = len(weight) == 2 and not weight.sum(0).any() and not bias.sum()
    if is_mirrored or len(weight) == 1:
        odds = _dense(node, weight[-1:], bias[-1:])
        logits, p = op("Concat", -odds, odds, axis=1), op("Sigmoid", odds)
        logistic = op("Concat", 1 - p, p, axis=1)
    else:
        logits = _dense(node, weight, bias)
        logistic = op("Sigmoid", logits)
    scores = {"NONE": logits, "LOGISTIC": logistic, "SOFTMAX": op("Softmax", logits)}[transform]
    node.outputs[0].redefine(op("Gather", labels, op("ArgMax", logits, axis=1, keepdims=0)))
    node.outputs[1].redefine(scores)
