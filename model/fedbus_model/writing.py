"""From edges to the bytes of an ONNX file."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from onnx import GraphProto, TensorProto, ValueInfoProto, helper, numpy_helper

from fedbus_core.onnx.plan import Template
from fedbus_core.onnx.protobuf import field_head
from fedbus_model.graph import ABSENT, Edge, nodes_behind

OPSET, ML_OPSET, IR_VERSION = 20, 3, 9  # what onnxruntime 1.20 runs
UNNAMED = "fedbus/"  # before the number of an edge or a node that has no name
_MODEL_GRAPH, _GRAPH_INITIALIZER, _TENSOR_RAW_DATA = 7, 5, 9  # field numbers


def write(
    inputs: Sequence[Edge],
    outputs: Sequence[Edge],
    *,
    holes: Collection[Edge] = (),
    types: Mapping[str, ValueInfoProto] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> Template:
    """The nodes between `inputs` and `outputs`, and their stored edges' values but for `holes`."""
    writer = _Writer(set(holes), types or {})
    graph = writer.graph(inputs, outputs, inputs)
    opsets = [helper.make_opsetid("", OPSET)]
    if any(node.domain == "ai.onnx.ml" for node in graph.node):
        opsets.append(helper.make_opsetid("ai.onnx.ml", ML_OPSET))
    model = helper.make_model(
        GraphProto(), opset_imports=opsets, ir_version=IR_VERSION, producer_name="fedbus"
    )
    model.ClearField("graph")
    helper.set_model_props(model, dict(sorted((metadata or {}).items())))

    # Protobuf takes fields in any order, so each hole's tensor is appended with its bytes last.
    body, places, missing = bytearray(graph.SerializeToString()), [], 0
    for edge in writer.left_out:
        assert edge.value is not None
        size = edge.value.nbytes
        tensor = TensorProto(name=edge.name, dims=edge.value.shape, data_type=_element(edge))
        head = tensor.SerializeToString() + field_head(_TENSOR_RAW_DATA, size)
        body += field_head(_GRAPH_INITIALIZER, len(head) + size) + head
        places.append((len(body), edge.name))
        missing += size
    start = model.SerializeToString() + field_head(_MODEL_GRAPH, len(body) + missing)
    return Template(data=start + body, holes=tuple((len(start) + at, n) for at, n in places))


def _element(edge: Edge) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(edge.dtype))


class _Writer:
    """Converts nodes and edges to ONNX's protobuf messages, and names the unnamed edges."""

    def __init__(self, holes: set[Edge], types: Mapping[str, ValueInfoProto]) -> None:
        self.holes, self.types = holes, types
        self.names: dict[Edge, str] = {ABSENT: ""}
        self.left_out: list[Edge] = []

    def name(self, edge: Edge) -> str:
        return self.names.setdefault(edge, edge.name or f"{UNNAMED}{len(self.names)}")

    def describe(self, edge: Edge) -> ValueInfoProto:
        name = self.name(edge)
        if name in self.types:
            return self.types[name]
        if edge.dtype:
            return helper.make_tensor_value_info(name, _element(edge), edge.shape)
        return ValueInfoProto(name=name)  # onnxruntime works out an output's type

    def graph(
        self, inputs: Sequence[Edge], outputs: Sequence[Edge], outside: Sequence[Edge] = ()
    ) -> GraphProto:
        graph = GraphProto(name="model", input=[self.describe(edge) for edge in inputs])
        for node in nodes_behind(outputs, outside):
            for edge in node.inputs + node.captured:
                if edge.is_stored and edge not in self.names:
                    self.store(edge, graph)
            # onnxruntime 1.20 names what it fuses after the nodes, and then refuses equal names.
            name = node.name or f"{UNNAMED}{len(graph.node)}"
            written = graph.node.add(op_type=node.op, name=name, domain=node.domain)
            written.input.extend(self.name(edge) for edge in node.inputs)
            # An output that was redefined belongs to another node now.
            written.output.extend(
                self.name(edge if edge is ABSENT or edge.node is node else Edge())
                for edge in node.outputs
            )
            written.attribute.extend(node.attributes.values())
            if node.body:
                body = self.graph(*node.body, node.captured)
                written.attribute.append(helper.make_attribute("body", body))
        graph.output.extend(self.describe(edge) for edge in outputs)
        return graph

    def store(self, edge: Edge, graph: GraphProto) -> None:
        assert edge.value is not None
        name = self.name(edge)
        if edge in self.holes:
            self.left_out.append(edge)
        else:
            graph.initializer.append(numpy_helper.from_array(edge.value, name))
