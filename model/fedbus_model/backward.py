"""Reverse-mode differentiation: from the loss's gradient back to each trained tensor."""

from collections import defaultdict
from collections.abc import Sequence

from fedbus_core.errors import FedbusError
from fedbus_model.graph import Node, Unsupported, Wire, op, stored_behind
from fedbus_model.rules.table import RULES, Rule


def gradient_inputs(node: Node) -> list[tuple[int, Wire]]:
    """The inputs that the loss's gradient would flow to."""
    rule = RULES.get(node.op)
    inputs = node.inputs[: rule.inputs] if rule else node.inputs + node.captured
    # A wire without a dtype, but for one that is left out, is a sequence or a map.
    return [
        (index, wire)
        for index, wire in enumerate(inputs)
        if wire.dtype.startswith("float") or (wire.node and not wire.dtype)
    ]


def differentiate(
    nodes: Sequence[Node],
    output: Wire,
    gradient: Wire,
    trained: Sequence[Wire],
    own: dict[Node, Rule],
) -> list[Wire]:
    """The gradient of each of `trained`. `own` holds the rules of nodes that differ in training."""
    affected = set(trained)
    for node in nodes:
        if any(wire in affected for _, wire in gradient_inputs(node)):
            affected.update(node.outputs)

    terms: dict[Wire, list[Wire]] = defaultdict(list, {output: [gradient]})
    for node in reversed(nodes):
        wanted = [(index, wire) for index, wire in gradient_inputs(node) if wire in affected]
        if not wanted or not any(wire in terms for wire in node.outputs):
            continue
        arriving = [_total(terms[wire]) if wire in terms else None for wire in node.outputs]
        try:
            rule = own.get(node) or RULES.get(node.op)
            if rule is None:
                raise Unsupported("Fedbus has no gradient rule for this op")
            if odd := {wire.dtype for _, wire in wanted} - {"float32"}:
                raise Unsupported(f"it works on {odd.pop() or 'a sequence'}, not on float32")
            gradients = rule.apply(node, arriving)
            for index, wire in wanted:
                if (found := gradients[index] if index < len(gradients) else None) is None:
                    raise Unsupported(f"its input {wire.name!r} must not depend on trained tensors")
                terms[wire].append(found)
        except Unsupported as reason:
            raise _refusal(node, str(reason), trained) from None
    return [_total(terms[wire]) for wire in trained]


def _total(terms: list[Wire]) -> Wire:
    return terms[0] if len(terms) == 1 else op("Sum", *terms)


def _refusal(node: Node, reason: str, trained: Sequence[Wire]) -> FedbusError:
    behind = [wire.name for wire in stored_behind(node.outputs) if wire in trained]
    names = ", ".join(behind[:4]) + (f" and {len(behind) - 4} more" if behind[4:] else "")
    return FedbusError(
        f"{node} cannot be trained, since {reason}. Replace it (docs/ops.md lists the ops), or "
        f"put the tensors before it in [model] freeze: {names}."
    )
