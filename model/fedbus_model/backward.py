"""Reverse-mode differentiation: from the loss's gradient back to each trained tensor."""

from collections import defaultdict
from collections.abc import Sequence

from fedbus_core.errors import FedbusError
from fedbus_model.graph import DETACH, Edge, Node, Unsupported, stored_behind
from fedbus_model.rules.layout import total
from fedbus_model.rules.table import RULES, GradientRule


def gradient_inputs(node: Node) -> list[tuple[int, Edge]]:
    """The inputs that the loss's gradient would flow to."""
    if node.name.startswith(DETACH):
        return []
    rule = RULES.get(node.op)
    inputs = node.inputs[: rule.inputs] if rule else node.inputs + node.captured
    # A node's output that has no dtype is a sequence or a map.
    return [
        (index, edge)
        for index, edge in enumerate(inputs)
        if edge.dtype.startswith("float") or (edge.node and not edge.dtype)
    ]


def differentiate(
    nodes: Sequence[Node],
    losses: Sequence[tuple[Edge, Edge]],
    trained: Sequence[Edge],
    own: dict[Node, GradientRule],
) -> list[Edge]:
    """The gradient of each of `trained`, from each loss's edge and its gradient there.

    `own` holds the rules of nodes that differ in training.
    """
    affected = set(trained)
    for node in nodes:
        if any(edge in affected for _, edge in gradient_inputs(node)):
            affected.update(node.outputs)

    terms: dict[Edge, list[Edge]] = defaultdict(list)
    for output, gradient in losses:
        terms[output].append(gradient)
    for node in reversed(nodes):
        wanted = [(index, edge) for index, edge in gradient_inputs(node) if edge in affected]
        if not wanted or not any(edge in terms for edge in node.outputs):
            continue
        arriving = [total(terms[edge], edge) if edge in terms else None for edge in node.outputs]
        try:
            rule = own.get(node) or RULES.get(node.op)
            if rule is None:
                raise Unsupported("Fedbus has no gradient rule for this op")
            if odd := {edge.dtype for _, edge in wanted} - {"float32"}:
                raise Unsupported(f"it works on {odd.pop() or 'a sequence'}, not on float32")
            gradients = rule.apply(node, arriving)
            for index, edge in wanted:
                if (found := gradients[index] if index < len(gradients) else None) is None:
                    raise Unsupported(f"its input {edge.name!r} must not depend on trained tensors")
                terms[edge].append(found)
        except Unsupported as reason:
            raise _refusal(node, str(reason), trained) from None
    return [total(terms[edge], edge) for edge in trained]


def _refusal(node: Node, reason: str, trained: Sequence[Edge]) -> FedbusError:
    behind = [edge.name for edge in stored_behind(node.outputs) if edge in trained]
    names = ", ".join(behind[:4]) + (f" and {len(behind) - 4} more" if behind[4:] else "")
    return FedbusError(
        f"{node} cannot be trained, since {reason}. Replace it (docs/ops.md lists the ops), or "
        f"put the tensors before it in [model] freeze: {names}."
    )
