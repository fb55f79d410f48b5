"""Learns every edge's shape by running the model on two batches of different sizes.

ONNX's own shape inference gives up on much of what exporters write. An axis that has the same
size in both runs is fixed, and so is a small value that is computed from shapes alone.
"""

import re
from typing import Any

import numpy as np

from fedbus_core.errors import FedbusError
from fedbus_core.onnx.session import Session, open_session
from fedbus_model.graph import ABSENT, Edge, Network, nodes_behind, stored_behind
from fedbus_model.writing import write

BATCHES = (2, 3)
FREE_AXES = ((4, 11), (16, 35), (64, 131))  # sizes to try, since a model may need a long input
SMALL = 64  # numbers in a value that is worth remembering
FREE_BATCH = "Export it with a free batch size, as fedbus.export_torch does."


def probe(network: Network) -> None:
    nodes = nodes_behind(network.outputs)
    edges = [edge for node in nodes for edge in node.outputs if edge is not ABSENT]
    stored = {edge: edge.value for edge in stored_behind(network.outputs) if edge.name}

    template = write([network.input], edges, holes=[w for w in stored if w.dtype != "object"])
    try:
        model = template.fill({w.name: value for w, value in stored.items() if value is not None})
        session = open_session(model, optimise=False)
    except FedbusError:
        raise
    except Exception as error:  # onnxruntime's errors share no base class
        raise FedbusError(f"onnxruntime cannot load the model: {cause(error)}") from error

    for edge, one, other in zip(edges, *_two_runs(session, network.input), strict=True):
        if isinstance(one, np.ndarray):
            if one.ndim != other.ndim:
                raise FedbusError(f"The rank of {edge.name!r} depends on the batch. {FREE_BATCH}")
            edge.shape = tuple(
                a if a == b else None for a, b in zip(one.shape, other.shape, strict=True)
            )
            edge.dtype = one.dtype.name
            edge.value = one if one.size <= SMALL and np.array_equal(one, other) else None

    # Equal values mean nothing where data or weights went in: a Relu may be 0 in both runs.
    varying = {network.input, *(w for w in stored if w.dtype == "float32" and w.rank)}
    varying |= {edge for edge in stored if edge.name in (network.parameters or ())}
    for node in nodes:
        read = node.inputs[: {"Shape": 0, "Size": 0, "CastLike": 1}.get(node.op)] + node.captured
        if varying.intersection(read):
            varying.update(edge for edge in node.outputs if edge is not ABSENT)
    for edge in varying.intersection(edges):
        edge.value = None


def _sample(edge: Edge, batch: int, free: int) -> np.ndarray[Any, Any]:
    shape = (batch, *(size or free for size in edge.shape[1:]))
    return np.random.default_rng(0).random(shape).astype(edge.dtype)


def cause(error: Exception) -> str:
    """An onnxruntime error without its codes and C++ signatures."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error).strip())
    text = re.sub(r"/\S+\.(cc|h):\d+ .*?\)( const)? ", "", text)
    return " ".join(text.split())[:300]


def _two_runs(session: Session, x: Edge) -> list[list[Any]]:
    for sizes in FREE_AXES if None in x.shape[1:] else FREE_AXES[:1]:
        try:
            batches = [_sample(x, batch, free) for batch, free in zip(BATCHES, sizes, strict=True)]
            return [session.run(None, {x.name: batch}) for batch in batches]
        except Exception as error:
            failure = error
    raise FedbusError(
        f"The model fails on batches of 2 and 3 examples. {FREE_BATCH}\n{cause(failure)}"
    ) from failure
