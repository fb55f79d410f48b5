"""Gaussian noise in a model acts as Dropout does: it is drawn in training, and else is its mean."""

import numpy as np
from onnx import GraphProto, helper, numpy_helper

NORMAL = ("RandomNormal", "RandomNormalLike")
UNIFORM = ("RandomUniform", "RandomUniformLike")
IS_TRAINING = "fedbus/is_training"  # a stored tensor, which is false in all but the training graph


def switch_noise_off(graph: GraphProto) -> None:
    """Puts the noise behind a switch, so that it is still there for the next job to train with."""
    places = [at for at, node in enumerate(graph.node) if node.op_type in NORMAL]
    if not places or any(tensor.name == IS_TRAINING for tensor in graph.initializer):
        return
    graph.initializer.append(numpy_helper.from_array(np.array(False), IS_TRAINING))
    for at in reversed(places):
        node = graph.node[at]
        name, mean = node.output[0], next((a.f for a in node.attribute if a.name == "mean"), 0)
        node.output[0] = f"{name}#noise"
        graph.initializer.append(numpy_helper.from_array(np.array(mean, "f4"), f"{name}#mean"))
        choices = [IS_TRAINING, f"{name}#noise", f"{name}#mean"]
        graph.node.insert(at + 1, helper.make_node("Where", choices, [name]))
