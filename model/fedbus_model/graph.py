"""A computation as linked objects, with arithmetic on them, so that rules read as formulas.

A graph is whatever its outputs lead back to. So a rule may build more than is needed: what no
output uses is never written.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Union

import numpy as np
from numpy.typing import NDArray
from onnx import AttributeProto, helper

Shape = tuple[int | None, ...]  # None: it depends on the batch, or on a free axis
Operand = Union["Edge", float, Sequence[int], NDArray[Any], None]


@dataclass(eq=False, repr=False)
class Edge:
    """A tensor in a graph: an input, a stored value, or the output of a node.

    `shape` and `dtype` are known for constants and, after probing, for the user's own tensors.
    """

    name: str = ""  # empty until it is written, unless it is the user's
    node: "Node | None" = None  # what computes it
    value: NDArray[Any] | None = None  # set for a stored tensor, and where the probe found it fixed
    shape: Shape = ()
    dtype: str = ""
    probed_shape: tuple[int, ...] = ()  # as it was in the probe's first run
    # The same numbers in another layout of rules/maps/transposes.py, if it was made from those.
    layouts: dict[int, "Edge"] = field(default_factory=dict)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_stored(self) -> bool:
        return self.node is None and self.value is not None

    def redefine(self, source: "Edge") -> None:
        """Makes this edge a copy of `source`, so that every node that reads it gets that value."""
        self.node, self.value = Node("Identity", [source], [self]), None
        self.layouts = source.layouts

    def store(self, value: NDArray[Any]) -> None:
        """Makes this edge a stored tensor."""
        self.node, self.value, self.shape, self.dtype = None, value, value.shape, value.dtype.name

    def __add__(self, other: Operand) -> "Edge":
        return op("Add", self, other)

    def __sub__(self, other: Operand) -> "Edge":
        return op("Sub", self, other)

    def __rsub__(self, other: float) -> "Edge":
        return op("Sub", other, self)

    def __mul__(self, other: Operand) -> "Edge":
        return op("Mul", self, other)

    def __truediv__(self, other: Operand) -> "Edge":
        return op("Div", self, other)

    def __matmul__(self, other: Operand) -> "Edge":
        return op("MatMul", self, other)

    def __neg__(self) -> "Edge":
        return op("Neg", self)

    def reshape(self, *shape: int) -> "Edge":
        return op("Reshape", self, shape)

    def transpose(self, *order: int) -> "Edge":
        return op("Transpose", self, perm=order)

    def sum(self, axes: Iterable[int], keep: bool = False) -> "Edge":
        axes = list(axes)
        return op("ReduceSum", self, axes, keepdims=keep) if axes else self

    def mean(self, axes: Iterable[int], keep: bool = False) -> "Edge":
        return op("ReduceMean", self, list(axes), keepdims=keep)

    def part(self, axis: int, start: int, end: int = 2**62) -> "Edge":
        return op("Slice", self, [start], [end], [axis])

    def cast(self, dtype: str = "float32") -> "Edge":
        return op("Cast", self, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


# fedbus.export_torch begins a node's name so, where ONNX cannot say how PyTorch would train it.
DETACH = "fedbus/detach/"  # an Identity that no gradient passes
EVAL_MODE = "fedbus/eval/"  # a BatchNorm that keeps to its running statistics in training

ABSENT = Edge()  # an optional input or output that is left out


@dataclass(eq=False, repr=False)
class Node:
    """One ONNX op in a graph, with its input and output edges."""

    op: str
    inputs: list[Edge]
    outputs: list[Edge]
    attributes: dict[str, AttributeProto] = field(default_factory=dict)
    name: str = ""
    domain: str = ""
    captured: list[Edge] = field(default_factory=list)  # what its subgraphs read from outside
    body: tuple[list[Edge], list[Edge]] | None = None  # inputs and outputs, for a Scan of ours
    place: int = 0  # in the user's file, whose order is that in which the model made its calls

    def __str__(self) -> str:
        return f"{self.op} (node {self.name or self.outputs[0].name!r})"

    def get(self, attribute: str, default: Any = None) -> Any:
        if attribute not in self.attributes:
            return default
        value = helper.get_attribute_value(self.attributes[attribute])
        return value.decode() if isinstance(value, bytes) else value

    def input(self, index: int) -> Edge:
        return self.inputs[index] if index < len(self.inputs) else ABSENT

    def setting(self, index: int, default: Any = None) -> Any:
        """An input that must be the same for every batch, as a number or a list."""
        edge = self.input(index)
        if edge is ABSENT:
            return default
        if edge.value is None:
            raise Unsupported(f"its input {edge.name!r} changes from batch to batch")
        return edge.value.tolist()

    def rerun(self, *inputs: Operand) -> Edge:
        """The same op on other inputs."""
        output = op(self.op, *inputs)
        assert output.node
        output.node.attributes, output.node.domain = self.attributes, self.domain
        return output


class Unsupported(Exception):
    """No rule covers this use of an op. The text completes "... cannot be trained, since"."""


def constant(value: Operand, name: str = "") -> Edge:
    """A bare number is float32. A list is int64, and so is an array of integers without a name."""
    if isinstance(value, Edge):
        return value
    if value is None:
        return ABSENT
    if not isinstance(value, np.ndarray):
        value = np.array(value, np.int64 if isinstance(value, Sequence) else np.float32)
    elif value.dtype.kind == "i" and not name:  # on a 32-bit machine, numpy's default is int32
        value = value.astype(np.int64, copy=False)
    return Edge(name, value=value, shape=value.shape, dtype=value.dtype.name)


def ops(kind: str, count: int, *inputs: Operand, **attributes: Any) -> list[Edge]:
    node = Node(kind, [constant(x) for x in inputs], [])
    node.attributes = {key: helper.make_attribute(key, v) for key, v in attributes.items()}
    node.outputs = [Edge(node=node) for _ in range(count)]
    return node.outputs


def op(kind: str, *inputs: Operand, **attributes: Any) -> Edge:
    return ops(kind, 1, *inputs, **attributes)[0]


def nodes_behind(outputs: Iterable[Edge], given: Iterable[Edge] = ()) -> list[Node]:
    """The nodes that compute `outputs` from `given`, each after those that it reads."""
    ordered: list[Node] = []
    seen = {None, *(edge.node for edge in given)}
    pending = [(edge.node, False) for edge in reversed(list(outputs))]
    while pending:
        node, ready = pending.pop()
        if node and ready:
            ordered.append(node)
        elif node and node not in seen:
            seen.add(node)
            pending.append((node, True))
            pending += [(edge.node, False) for edge in reversed(node.inputs + node.captured)]
    return ordered


def stored_behind(outputs: Iterable[Edge]) -> list[Edge]:
    read = (edge for node in nodes_behind(outputs) for edge in node.inputs + node.captured)
    return list(dict.fromkeys(edge for edge in read if edge.is_stored))


@dataclass
class Network:
    """The user's model as a graph, with what its file says about it."""

    input: Edge  # the first, which is the data's x
    other_inputs: list[Edge]
    outputs: list[Edge]
    types: dict[str, Any]  # the ValueInfoProto of each input and output, by name
    metadata: dict[str, str]
    producer: str
    # Where the file says so: the names of the tensors that its author trains.
    parameters: set[str] | None = None
    fixed_batch: int | None = None  # the size that the file declares
    padding_rows: dict[str, int] = field(default_factory=dict)  # rows that no lookup trains

    @property
    def inputs(self) -> list[Edge]:
        return [self.input, *self.other_inputs]
