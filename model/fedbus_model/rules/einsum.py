"""The gradient of Einsum: the same sum, with one operand and the result in each other's place."""

import string

from fedbus_model.graph import Edge, Node, Unsupported, op
from fedbus_model.rules.shapes import Gradients, shape_of, unbroadcast


def einsum(node: Node, dy: Edge) -> Gradients:
    terms, result = _terms(node)
    sizes = {
        letter: size
        for term, x in zip(terms, node.inputs, strict=True)
        for letter, size in zip(term, x.shape, strict=True)
        if size != 1
    }
    gradients = []
    for at, (term, x) in enumerate(zip(terms, node.inputs, strict=True)):
        others = ",".join([result, *terms[:at], *terms[at + 1 :]])
        shared = "".join(letter for letter in term if letter in others)
        operands = dy, *node.inputs[:at], *node.inputs[at + 1 :]
        dx = op("Einsum", *operands, equation=f"{others}->{shared}")
        if summed := [axis for axis, letter in enumerate(term) if letter not in shared]:
            dx = op("Unsqueeze", dx, summed)
        dx = op("Expand", dx, shape_of(x))
        gradients.append(unbroadcast(dx, x, [sizes.get(letter, 1) for letter in term]))
    return gradients


def _terms(node: Node) -> tuple[list[str], str]:
    """A letter for every axis of each operand and of the result, also where `...` stands."""
    equation = node.get("equation").replace(" ", "")
    left, arrow, result = equation.partition("->")
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)

    def spelled(term: str, x: Edge) -> str:
        return term.replace("...", spare[: x.rank - len(term.replace("...", ""))][::-1])

    terms = [spelled(term, x) for term, x in zip(left.split(","), node.inputs, strict=True)]
    if any(len(set(term)) < len(term) for term in terms):
        raise Unsupported("it takes a diagonal")
    return terms, spelled(result, node.outputs[0])
