"""Finds the logits behind an output of probabilities, so that no Softmax is applied twice."""

from dataclasses import dataclass

import numpy as np

from fedbus_core.errors import FedbusError
from fedbus_core.settings.model import OutputLoss
from fedbus_model.graph import Edge, Operand, op
from fedbus_model.probing import possible_values

_PASSING = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_SUITED_LOSS = {
    "Softmax": "cross_entropy",
    "LogSoftmax": "cross_entropy",
    "Sigmoid": "binary_cross_entropy",
}
_ABOVE_ZERO, _BELOW_ONE = 1e-30, 1e-7  # a probability is kept this far from 0, and from 1


@dataclass(frozen=True)
class Logits:
    """What a loss reads, and the place in the user's graph where its gradient enters."""

    source: Edge
    values: Edge  # [batch, numbers]
    slope: Operand = None  # of each value by its number of `source`, unless that is 1
    is_odds: bool = False  # one logit stands for an output of two classes

    @classmethod
    def at(cls, source: Edge, is_odds: bool = False) -> "Logits":
        return cls(source, op("Flatten", source), is_odds=is_odds)


def logits_of(final: Edge, loss: OutputLoss) -> Logits:
    """The logits behind `final`, or `final` itself if it is logits or the loss takes none."""
    if not loss.endswith("cross_entropy"):
        return Logits.at(final)
    last = _through_reshapes(final)
    if odds := _odds(last):
        return Logits.at(odds, is_odds=True)
    if last.node and last.node.op in _SUITED_LOSS and last.node.inputs[0].shape[:1] == (None,):
        _check_suits(last.node.op, loss)
        return Logits.at(last.node.inputs[0])
    if not (activation := _spelled_out(final)):
        return Logits.at(final)
    _check_suits(activation, loss)
    return _undo_softmax(final) if activation == "Softmax" else _undo_sigmoid(final)


def _check_suits(activation: str, loss: OutputLoss) -> None:
    if _SUITED_LOSS[activation] != loss:
        raise FedbusError(
            f'The model ends in {activation}, which does not go with loss = "{loss}". '
            f'Set [model] loss = "{_SUITED_LOSS[activation]}".'
        )


def _through_reshapes(edge: Edge) -> Edge:
    while edge.node and edge.node.op in _PASSING and edge.node.inputs[0].dtype == edge.dtype:
        edge = edge.node.inputs[0]
    return edge


def _operands(edge: Edge, *kinds: str) -> list[Edge]:
    """The inputs of the op that gives `edge`, if it is one of `kinds`."""
    return edge.node.inputs if edge.node and edge.node.op in kinds else []


def _is_one(edge: Edge) -> bool:
    return edge.value is not None and bool((edge.value == 1).all())


def _odds(last: Edge) -> Edge | None:
    """The logit behind scikit-learn's [1 - p, p]."""
    match _operands(last, "Concat"):
        case [first, second]:
            p = _through_reshapes(second)
            match _operands(first, "Sub"), _operands(p, "Sigmoid"):
                case [one, same], [logit] if _is_one(one) and _through_reshapes(same) is p:
                    return logit
    return None


def _spelled_out(final: Edge) -> str | None:
    """The activation that the last ops amount to. There are too many spellings to list them."""
    values = possible_values(final)
    if not values.size or values.min() < 0 or values.max() > 1 + 1e-4:
        return None
    if values.shape[1] > 1 and np.ptp(values) and np.allclose(values.sum(1), 1, atol=1e-2):
        return "Softmax"
    return "Sigmoid" if np.ptp(values) > 0.5 else None


def _undo_softmax(final: Edge) -> Logits:
    """The logarithms of probabilities are their logits, and so are those of any multiple.

    Where the graph has them already they are taken from there, since they cannot underflow.
    """
    edge = final
    while (parts := _operands(edge, "Div", "Mul", "Identity")) and edge.rank == 2:
        whole = [part for part in parts if part.shape == final.shape]
        if whole != parts[:1] or any(part.shape[-1:] not in ((), (1,)) for part in parts[1:]):
            break
        edge = parts[0]
    if edge.rank == 2 and (exponent := _operands(edge, "Exp", "Softmax")):
        return Logits.at(exponent[0])
    p = op("Max", op("Flatten", edge), _ABOVE_ZERO)
    return Logits(edge, op("Log", p), op("Reciprocal", p))


def _undo_sigmoid(final: Edge) -> Logits:
    # 1 / (1 + exp(u)) has the logit -u.
    *above, below = _operands(_through_reshapes(final), "Div", "Reciprocal") or [final]
    terms = [term for term in _operands(below, "Add") if not _is_one(term)]
    if below is not final and all(map(_is_one, above)) and len(terms) == 1:
        if (exponent := _operands(terms[0], "Exp")) and exponent[0].shape[:1] == (None,):
            return Logits(exponent[0], -op("Flatten", exponent[0]), -1)
    p = op("Flatten", final)
    yes, no = op("Max", p, _ABOVE_ZERO), op("Max", 1 - p, _BELOW_ONE)
    return Logits(final, op("Log", yes / no), op("Reciprocal", yes * no))
