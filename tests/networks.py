"""A plain network of any size, for tests and benchmarks that need a model file."""

from itertools import pairwise

import numpy as np

from fedbus_model.graph import Edge, op
from fedbus_model.networks import new_layer, onnx_file


def mlp(sizes, seed=0):
    """Dense layers with Relu between them, from [batch, sizes[0]] to [batch, sizes[-1]]."""
    random = np.random.default_rng(seed)
    x = y = Edge("input", shape=(None, sizes[0]), dtype="float32")
    for number, (inputs, outputs) in enumerate(pairwise(sizes), 1):
        layer = new_layer(
            f"dense{number}", (outputs, inputs), random, last=number == len(sizes) - 1
        )
        y = op("Gemm", op("Relu", y) if number > 1 else y, *layer, transB=1)
    return onnx_file(x, y, sizes[-1])
