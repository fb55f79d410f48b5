"""Decides which of a file's tensors train, which are statistics, and which stay as they are."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from fedbus_core.errors import FedbusError
from fedbus_model.backward import gradient_inputs
from fedbus_model.graph import Network, Node, Wire, nodes_behind, stored_behind
from fedbus_model.reading import NOTES

_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "LSTM", "GRU")
_MASKING = -1e4  # an attention mask adds 0, or at most this


@dataclass(frozen=True)
class Selection:
    trained: list[Wire]
    statistics: list[Wire]
    frozen: list[Wire]  # by the job's patterns
    untrainable: list[Wire]  # buffers, constants, and weights that no gradient reaches


def select(network: Network, output: Wire, patterns: Sequence[str]) -> Selection:
    nodes = nodes_behind([output])
    uses: dict[Wire, list[tuple[Node, int]]] = defaultdict(list, {output: []})
    for node in reversed(nodes):
        if any(wire in uses for wire in node.outputs):
            for index, wire in gradient_inputs(node):
                uses[wire].append((node, index))

    norms = [node for node in nodes if node.op == "BatchNormalization"]
    running = {wire for node in norms for wire in node.inputs[3:] if wire.is_stored}
    stored = [w for w in stored_behind(network.outputs) if w.dtype.startswith("float") and w.name]
    fixed = running | (_variances(nodes) if network.parameters is None else set())
    weights = [
        w for w in stored if w in uses and w not in fixed and _is_weight(w, uses[w], network)
    ]
    if wide := next((wire for wire in weights if wire.dtype != "float32"), None):
        raise FedbusError(f"Tensor {wide.name!r} is {wide.dtype}. Export the model as float32.")

    frozen = {wire for pattern in patterns for wire in _matches(pattern, stored)}
    trained = [wire for wire in weights if wire not in frozen]
    if not trained:
        cure = "Freeze less." if weights else "Export it with its weights as initializers."
        raise FedbusError(f"The model has no tensor left to train. {cure}")
    # A BatchNorm that is frozen, or was folded into constants, keeps its statistics too.
    statistics: list[Wire] = []
    for node in norms:
        affine, pair = node.inputs[1:3], node.inputs[3:]
        if frozen.issuperset(affine) or frozen.intersection(pair):
            frozen.update(running.intersection(pair))
        elif running.issuperset(pair):
            statistics += [wire for wire in pair if wire not in statistics]
    placed = {*trained, *statistics, *frozen}
    return Selection(
        trained,
        statistics,
        [wire for wire in stored if wire in frozen],
        [wire for wire in stored if wire not in placed and wire.rank],
    )


def _variances(nodes: Sequence[Node]) -> set[Wire]:
    """Of a BatchNorm that is spelled out in arithmetic. A gradient step could make one negative."""
    sums: dict[Wire, set[Wire]] = {}  # each is a sum of these stored tensors, in some shape
    variances: set[Wire] = set()
    for node in nodes:
        terms = node.inputs if node.op == "Add" else node.inputs[:1]
        if all(wire.is_stored or wire in sums for wire in terms):
            sources = {source for wire in terms for source in sums.get(wire, {wire})}
            if node.op == "Sqrt":
                variances |= sources
            elif node.op in ("Add", "Cast", "Expand", "Identity", "Reshape", "Unsqueeze"):
                sums[node.outputs[0]] = sources
    return variances


def _matches(pattern: str, stored: list[Wire]) -> list[Wire]:
    found = [wire for wire in stored if wire.name == pattern or fnmatchcase(wire.name, pattern)]
    if not found:
        names = ", ".join(wire.name for wire in stored[:6])
        raise FedbusError(
            f"[model] freeze: {pattern!r} matches no tensor. Use * for any text; the names "
            f"begin with {names}."
        )
    return found


def _is_weight(wire: Wire, uses: list[tuple[Node, int]], network: Network) -> bool:
    """ONNX stores weights and constants alike. Unless the file tells them apart, use does."""
    if network.parameters is not None and wire.name in network.parameters:
        return True
    if network.parameters is not None:
        # PyTorch's optimiser makes some weights anew, and does not say from what.
        is_made = network.producer == "pytorch" and NOTES not in network.metadata
        return is_made and any(node.op in _WEIGHTED and 1 <= at <= 3 for node, at in uses)
    value = wire.value
    if value is None or not wire.rank or not value.size:
        return False
    return any(
        node.op not in ("Sub", "Div", "Pow", "Where", "Expand", "Max", "Min")
        and (node.op != "Mul" or value.size > 1)
        and not (node.op == "Add" and value.max() <= 0 and value.min() <= _MASKING)
        and (node.op not in ("LSTM", "GRU") or index <= 3)
        for node, index in uses
    )
