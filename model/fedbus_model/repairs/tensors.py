"""Undoes what exporters do to a model because they expect it never to be trained again."""

from collections import defaultdict

import numpy as np
from onnx.numpy_helper import to_array

from fedbus_model.graph import (
    ABSENT,
    Edge,
    Network,
    Node,
    constant,
    nodes_behind,
    op,
    stored_behind,
)
from fedbus_model.reading import NOTES


def set_inference_mode(network: Network) -> None:
    """A model that was exported while training must still score and predict as a finished one."""
    updated: dict[Edge, Edge] = {}  # a BatchNorm's next statistics, which its second use reads
    for node in nodes_behind(network.outputs):
        if node.op == "Dropout":
            del node.inputs[2:]
        elif node.op == "BatchNormalization":
            node.attributes.pop("training_mode", None)
            node.inputs[3:] = [updated.get(edge, edge) for edge in node.inputs[3:]]
            updated |= zip(node.outputs[1:3], node.inputs[3:], strict=False)
            del node.outputs[1:]


def repair(network: Network) -> list[str]:
    """Returns what the user should know."""
    # If Fedbus wrote the file, every tensor is as it should be.
    notes = [] if NOTES in network.metadata else _restore_tensors(network)
    _share_statistics(network)
    return notes


def _restore_tensors(network: Network) -> list[str]:
    _store_constants(network)
    notes = []
    if separated := _separate_aliases(network) + _separate_equal_tensors(network):
        notes.append(f"Separated {separated} tensors that the exporter had merged for being equal.")
    if added := _restore_biases(network):
        notes.append(f"Restored {added} biases that the exporter had dropped for being zero.")
    if network.producer == "pytorch":
        notes.append(
            "torch.onnx.export can drop Dropout, fold BatchNorm and tie equal tensors; "
            "fedbus.export_torch keeps them as they are."
        )
    return notes


def _readers(network: Network) -> dict[Edge, list[tuple[Node, int]]]:
    readers = defaultdict(list)
    for node in nodes_behind(network.outputs):
        for index, edge in enumerate(node.inputs):
            readers[edge].append((node, index))
    return readers


def _share_statistics(network: Network) -> None:
    """A BatchNorm that is used twice reads a copy of its statistics the second time."""
    for node in nodes_behind(network.outputs):
        if node.op == "BatchNormalization":
            for index in 3, 4:
                while (copy := node.inputs[index].node) and copy.op == "Identity":
                    node.inputs[index] = copy.inputs[0]


def _store_constants(network: Network) -> None:
    """Some exporters write weights as Constant nodes.

    Where PyTorch's file has stored weights, its Constant nodes are what they say.
    """
    if network.producer == "pytorch" and any(
        edge.rank and edge.dtype == "float32" for edge in stored_behind(network.outputs)
    ):
        return
    for node in nodes_behind(network.outputs):
        if node.op == "Constant" and node.attributes.keys() & {"value", "value_floats"}:
            given = node.get("value_floats")
            value = np.array(given, np.float32) if given else to_array(node.get("value"))
            if value.ndim and value.dtype.kind == "f" and node.outputs[0] not in network.outputs:
                node.outputs[0].store(value)


def _separate_aliases(network: Network) -> int:
    """PyTorch's TorchScript exporter writes a tensor that equals another as its Identity."""
    if network.producer != "pytorch" or network.parameters is not None:
        return 0
    count = 0
    for node in nodes_behind(network.outputs):
        if node.op == "Identity" and (value := node.inputs[0].value) is not None:
            node.outputs[0].store(value)
            count += 1
    return count


def _separate_equal_tensors(network: Network) -> int:
    """Fresh biases, scales and statistics are all 0 or all 1, so exporters keep one of each."""
    count = 0
    for edge, readers in _readers(network).items():
        value = edge.value
        if value is None or edge.dtype != "float32" or value.size < 2:
            continue
        if value.any() and (value != 1).any():
            continue
        for number, (node, index) in enumerate(readers[1:], 2):
            copy = node.inputs[index] = constant(value, f"{edge.name}#{number}")
            if network.parameters and edge.name in network.parameters:
                network.parameters.add(copy.name)
            count += 1
    return count


def _restore_biases(network: Network) -> int:
    """Adds back the zero biases that an exporter dropped, and returns how many.

    PyTorch's file still lists their names. Keras leaves no trace, so every layer gets one.
    """
    readers = _readers(network)
    biases: dict[str, Edge] = {}
    dropped = (network.parameters or set()) - {edge.name for edge in readers}

    def is_shifted(edge: Edge) -> bool:
        return any(
            node.op == "BatchNormalization"
            or (node.op == "Add" and node.inputs[1 - index].is_stored)
            or (node.op in ("Reshape", "Transpose", "Squeeze") and is_shifted(node.outputs[0]))
            for node, index in readers[edge]
        )

    for node in nodes_behind(network.outputs):
        kernel, output = node.input(1), node.outputs[0]
        if node.op not in ("Conv", "Gemm", "MatMul") or node.input(2) is not ABSENT:
            continue
        if kernel.value is None or kernel.rank < 2:
            continue
        name = kernel.name.removesuffix("weight") + "bias"
        if name not in dropped or node.op == "MatMul":
            if not network.producer.startswith(("tf2onnx", "keras")) or is_shifted(output):
                continue
            name = f"{kernel.name}#bias"
        width = kernel.value.shape[0 if node.op == "Conv" or node.get("transB") else -1]
        bias = biases.setdefault(name, constant(np.zeros(width, np.float32), name))
        if node.op == "MatMul":
            node.op, node.inputs = "Add", [op("MatMul", *node.inputs), bias]
        else:
            node.inputs[2:] = [bias]
    return len(biases)
