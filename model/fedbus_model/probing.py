"""Learns every edge's shape by running the model on two batches of different sizes.

ONNX's own shape inference gives up on much of what exporters write. An axis that has the same
size in both runs is fixed, and so is a small value that is computed from shapes alone.
"""

import re
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbus_core.errors import FedbusError
from fedbus_core.onnx.session import Session, open_session
from fedbus_model.graph import ABSENT, Edge, Network, Node, nodes_behind, op, stored_behind
from fedbus_model.repairs.noise import NORMAL, UNIFORM
from fedbus_model.writing import write

BATCHES = (2, 3)
FREE_AXES = ((4, 11), (16, 35), (64, 131))  # sizes to try, since a model may need a long input
SMALL = 64  # numbers in a value that is worth remembering
_LAYERS = ("Conv", "ConvTranspose", "Einsum", "Gather", "Gemm", "GRU", "LSTM", "MatMul")
FREE_BATCH = "Export it with a free batch size, as fedbus.export_torch does."


def probe(network: Network) -> None:
    nodes = nodes_behind(network.outputs)
    edges = [edge for node in nodes for edge in node.outputs if edge is not ABSENT]
    stored = {edge: edge.value for edge in stored_behind(network.outputs) if edge.name}

    template = write(network.inputs, edges, holes=[w for w in stored if w.dtype != "object"])
    try:
        model = template.fill({w.name: value for w, value in stored.items() if value is not None})
        session = open_session(model, optimise=False)
    except FedbusError:
        raise
    except Exception as error:  # onnxruntime's errors share no base class
        raise FedbusError(f"onnxruntime cannot load the model: {cause(error)}") from error

    for edge, one, other in zip(edges, *_two_runs(session, network.inputs), strict=True):
        if isinstance(one, np.ndarray):
            if one.ndim != other.ndim:
                raise FedbusError(f"The rank of {edge.name!r} depends on the batch. {FREE_BATCH}")
            edge.shape = tuple(
                a if a == b else None for a, b in zip(one.shape, other.shape, strict=True)
            )
            edge.dtype, edge.probed_shape = one.dtype.name, one.shape
            edge.value = one if one.size <= SMALL and np.array_equal(one, other) else None

    # Equal values mean nothing where data or weights went in: a Relu may be 0 in both runs.
    varying = {*network.inputs, *(w for w in stored if w.dtype == "float32" and w.rank)}
    varying |= {edge for edge in stored if edge.name in (network.parameters or ())}
    for node in nodes:
        read = node.inputs[: {"Shape": 0, "Size": 0, "CastLike": 1}.get(node.op)] + node.captured
        if varying.intersection(read) or node.op in NORMAL + UNIFORM:
            varying.update(edge for edge in node.outputs if edge is not ABSENT)
    for edge in varying.intersection(edges):
        edge.value = None


def possible_values(output: Edge) -> NDArray[Any]:
    """Rows that `output` could hold, whatever the weights: its last layers give random numbers."""
    layers = [node for node in nodes_behind([output]) if _is_layer(node)]
    given = [edge for node in layers for edge in node.outputs if edge is not ABSENT]
    result = op("Flatten", output)
    read = [edge for node in nodes_behind([result], given) for edge in node.inputs + node.captured]
    inputs = [e for e in dict.fromkeys(read) if e.probed_shape and e.node in (None, *layers)]
    session = open_session(write(inputs, [result]).data, optimise=False)
    random, rows = np.random.default_rng(0), []
    for scale, shift in product((0.1, 1, 4, 8), (-2, 0, 0, 2)):
        feed = {
            info.name: (scale * random.normal(shift, 1, edge.probed_shape)).astype(np.float32)
            if edge.dtype == "float32"
            else np.full(edge.probed_shape, shift > 0, edge.dtype)
            for info, edge in zip(session.get_inputs(), inputs, strict=True)
        }
        with suppress(Exception):  # it may use such a number as an index
            rows += [row for row in session.run(None, feed)[0] if np.isfinite(row).all()]
    return np.array(rows)


def _is_layer(node: Node) -> bool:
    """Whether it combines the examples with weights, and so could give any number."""
    is_shared = [None not in edge.shape for edge in node.inputs[:2] if edge.dtype == "float32"]
    return node.op in _LAYERS and any(is_shared) and any(None in y.shape for y in node.outputs)


def sample_shape(edge: Edge, batch: int, free: int) -> tuple[int, ...]:
    return batch, *(size or free for size in edge.shape[1:])


def _sample(edge: Edge, batch: int, free: int) -> NDArray[Any]:
    return np.random.default_rng(0).random(sample_shape(edge, batch, free)).astype(edge.dtype)


def cause(error: Exception) -> str:
    """An onnxruntime error without its codes and C++ signatures."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error).strip())
    text = re.sub(r"/\S+\.(cc|h):\d+ .*?\)( const)? ", "", text)
    return " ".join(text.split())[:300]


def _two_runs(session: Session, inputs: list[Edge]) -> list[list[Any]]:
    is_free = any(None in x.shape[1:] for x in inputs)
    for sizes in FREE_AXES if is_free else FREE_AXES[:1]:
        for x in inputs:
            x.probed_shape = sample_shape(x, BATCHES[0], sizes[0])
        try:
            return [
                session.run(None, {x.name: _sample(x, batch, free) for x in inputs})
                for batch, free in zip(BATCHES, sizes, strict=True)
            ]
        except Exception as error:
            failure = error
    several = " Every input needs the batch as its first axis." if inputs[1:] else ""
    raise FedbusError(
        f"The model fails on batches of 2 and 3 examples. {FREE_BATCH}{several}\n{cause(failure)}"
    ) from failure
