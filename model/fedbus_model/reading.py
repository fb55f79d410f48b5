"""From a user's ONNX file to edges, at the one opset that the rules know."""

import ast
import json
import re
from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx import GraphProto, ModelProto, NodeProto, helper, inliner, numpy_helper, version_converter

from fedbus_core import limits
from fedbus_core.errors import FedbusError
from fedbus_core.onnx.protobuf import DOMAINS
from fedbus_model.graph import ABSENT, Edge, Network, Node, constant
from fedbus_model.repairs.noise import switch_noise_off
from fedbus_model.writing import OPSET, UNNAMED

NOTES = "fedbus.training"  # metadata, as JSON: {"parameters": [name], "padding_rows": {name: row}}


def read_network(path: Path) -> Network:
    model = _at_our_opset(_load(path), path)
    graph = model.graph
    switch_noise_off(graph)
    edges = {t.name: constant(numpy_helper.to_array(t), t.name) for t in graph.initializer}
    inputs = [info for info in graph.input if info.name not in edges]
    if not inputs:
        raise FedbusError(f"{path.name} has no input. Export it again.")
    edges |= {"": ABSENT} | {info.name: _input(info) for info in inputs}
    try:
        for place, node in enumerate(graph.node):
            _link(node, place, edges)
        outputs = [edges[info.name] for info in graph.output]
    except KeyError as error:
        raise FedbusError(f"{path.name} is damaged: it reads {error} before making it.") from None
    for edge in edges.values():
        edge.name = _own(edge.name)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    types = {i.name: helper.make_value_info(i.name, i.type) for i in [*inputs, *graph.output]}
    first, *others = (edges[info.name] for info in inputs)
    network = Network(first, others, outputs, types, metadata, model.producer_name)
    network.fixed_batch = max(inputs[0].type.tensor_type.shape.dim[0].dim_value, 0) or None
    if NOTES in metadata:
        notes = json.loads(metadata[NOTES])
        network.parameters, network.padding_rows = set(notes["parameters"]), notes["padding_rows"]
    else:
        network.parameters = _pytorch_parameters(graph)
    return network


def check_valid(path: Path) -> None:
    model = _load(path)
    try:
        onnx.checker.check_model(model, full_check=True)
        for tensor in model.graph.initializer:
            numpy_helper.to_array(tensor)
    except Exception as error:  # its C++ raises several kinds
        cause = str(error).strip().partition("\n")[0][:200]
        raise FedbusError(f"{path.name} is not valid ONNX ({cause}). Export it again.") from error


def _load(path: Path) -> ModelProto:
    try:
        if (size := path.stat().st_size) > limits.MODEL_BYTES:
            raise FedbusError(f"{path} has {size:,} bytes; the limit is {limits.MODEL_BYTES:,}.")
        model = onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise FedbusError(f"Cannot read the model {path}: {error.strerror}.") from error
    except FedbusError:
        raise
    except Exception as error:  # protobuf's DecodeError
        raise FedbusError(
            f"{path} is not an ONNX file, or is cut short. Export it again."
        ) from error
    if not model.graph.node or not model.graph.output:
        raise FedbusError(f"{path} holds no ONNX graph. Export it again.")
    try:
        # onnx refuses a side file that is outside this folder, or a link to one.
        onnx.load_external_data_for_model(model, str(path.absolute().parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise FedbusError(
            f"{path.name} keeps weights in a side file, which must be an ordinary file in the "
            f"same folder. {error}"
        ) from error
    return model


def _at_our_opset(model: ModelProto, path: Path) -> ModelProto:
    if model.functions:
        model = inliner.inline_local_functions(model)
    for node in model.graph.node:
        if node.domain not in DOMAINS:
            raise FedbusError(
                f"{node.op_type} (node {node.name!r}) is from {node.domain!r}, and devices run "
                "only standard ONNX. Export the model without custom ops or runtime optimisations."
            )
    opset = next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), OPSET)
    if opset == OPSET:
        return model
    try:
        converted = version_converter.convert_version(model, OPSET)
    except Exception as error:  # its C++ raises several kinds
        cause = str(error).strip().rpartition("failed: ")[2]
        raise FedbusError(
            f"{path.name} has opset {opset}, and cannot be converted: {cause} "
            f"Export it with opset {OPSET}."
        ) from error
    # The converter drops what exporters say about their tensors.
    converted.graph.metadata_props.extend(model.graph.metadata_props)
    converted.graph.value_info.extend(model.graph.value_info)
    return converted


def _input(info: onnx.ValueInfoProto) -> Edge:
    tensor = info.type.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type).name if tensor.elem_type else "list"
    if dtype not in ("float32", "int64", "int32", "uint8", "bool"):
        raise FedbusError(
            f"The model's input {info.name!r} is {dtype}. Export it with float32 input and "
            "weights, or with whole numbers for an embedding."
        )
    if not tensor.shape.dim:
        raise FedbusError(
            f"The model's input {info.name!r} has no shape. Export it as [batch, ...]."
        )
    shape = [dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim]
    return Edge(info.name, shape=(None, *shape[1:]), dtype=dtype)


def _link(proto: NodeProto, place: int, edges: dict[str, Edge]) -> None:
    inputs = [edges[name] for name in proto.input]
    attributes = {attribute.name: attribute for attribute in proto.attribute}
    domain = "" if proto.domain == "ai.onnx" else proto.domain
    node = Node(proto.op_type, inputs, [], attributes, _own(proto.name), domain, place=place)
    node.captured = [edges[name] for name in _read_by_subgraphs(proto) if name and name in edges]
    node.outputs = [Edge(name, node) if name else ABSENT for name in proto.output]
    edges |= zip(proto.output, node.outputs, strict=True)


def _own(name: str) -> str:
    """Empty for a name that we generated, since we will number it again."""
    return "" if re.fullmatch(rf"{UNNAMED}\d+", name) else name


def _read_by_subgraphs(node: NodeProto) -> Iterator[str]:
    for attribute in node.attribute:
        yield from (info.name for info in attribute.g.output)
        for inner in attribute.g.node:
            yield from inner.input
            yield from _read_by_subgraphs(inner)


def _pytorch_parameters(graph: GraphProto) -> set[str] | None:
    """PyTorch lists its parameters, and says what each tensor that it folded was made from."""
    notes = {entry.key: entry.value for entry in graph.metadata_props}
    if not (signature := notes.get("pkg.torch.export.ExportedProgram.graph_signature")):
        return None
    parameters = set(re.findall(r"PARAMETER target='(.*?)'", signature))
    for info in graph.value_info:
        for entry in info.metadata_props:
            is_folded = entry.key == "pkg.onnxscript.optimizer.folded_from"
            if is_folded and parameters.intersection(ast.literal_eval(entry.value)):
                parameters.add(info.name)
    return parameters or None
