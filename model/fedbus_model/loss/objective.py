"""What a job minimises: the weighted sum of its losses, and the examples that it needs for that."""

from dataclasses import dataclass
from functools import reduce
from typing import Literal

from fedbus_core import limits
from fedbus_core.errors import FedbusError
from fedbus_core.onnx.plan import ARRAY, GAIN, ArraySpec, ExampleSpec, Y
from fedbus_core.settings.job import Job
from fedbus_model.graph import Edge, Network, op
from fedbus_model.loss.outputs import judged_outputs
from fedbus_model.loss.terms import LossTerm, output_loss, penalty, reconstruction_loss


@dataclass(frozen=True)
class Objective:
    """A job's losses on a network. The first term is that of the main output."""

    terms: list[LossTerm]
    example: ExampleSpec
    gain: Edge

    @property
    def main(self) -> LossTerm:
        return self.terms[0]

    @property
    def sources(self) -> list[Edge]:
        return [term.source for term in self.terms]

    @property
    def targets(self) -> list[Edge]:
        return [term.target for term in self.terms if term.target]

    def loss(self) -> Edge:
        """The weighted sum of the terms' mean losses on a batch."""
        means = (_weighted(_mean(term.losses), term.output.weight) for term in self.terms)
        return reduce(Edge.__add__, means)

    def other_metrics(self) -> dict[str, Edge]:
        """A batch's means for the outputs beside the main one, by the metric's name."""
        found = {"total_loss": self.loss()} if self.terms[1:] else {}
        for term in self.terms[1:]:
            for metric, edge in {"loss": term.losses, **term.metrics}.items():
                room = limits.METRIC_NAME_LENGTH - len(f"test_{metric}_")
                found[f"{metric}_{term.output.name[-room:]}"] = _mean(edge)
        return found


def objective(network: Network, job: Job) -> Objective:
    gain = Edge(GAIN, dtype="float32")
    first, *others = judged_outputs(network, job.model)
    if job.model.autoencoder:
        terms = [reconstruction_loss(first, network.input, _weighted(gain, first.weight), job)]
    else:
        terms = [output_loss(first, _weighted(gain, first.weight), job)]
    for output in others:
        loss = penalty if output.loss == "penalty" else output_loss
        terms.append(loss(output, _weighted(gain, output.weight)))
    for term in terms:
        if term.target:
            term.target.name = Y if term is terms[0] else ARRAY + term.output.name

    return Objective(terms, _example(network.input, network.other_inputs, terms), gain)


def _mean(edge: Edge) -> Edge:
    return op("ReduceMean", edge, keepdims=0)


def _weighted(edge: Edge, weight: float) -> Edge:
    return edge if weight == 1 else edge * weight


def _example(x: Edge, inputs: list[Edge], terms: list[LossTerm]) -> ExampleSpec:
    main = terms[0]
    others = [ArraySpec(name=edge.name, shape=edge.shape[1:], dtype=edge.dtype) for edge in inputs]
    others += [
        ArraySpec(name=term.output.name, shape=y.shape[1:], dtype=y.dtype, classes=term.classes)
        for term in terms[1:]
        if (y := term.target)
    ]
    if len(others) > limits.ARRAYS:
        raise FedbusError(
            f"The model takes {len(others) + 1} inputs and targets. The limit is {limits.ARRAYS}. "
            "If most are its weights, export it with those inside."
        )
    target: Literal["class", "values", "input"] = "class" if main.classes else "values"
    shape = (main.classes,) if main.classes else (main.target or main.output.edge).shape[1:]
    # The model's own names come first where there are several, since a second input may be `y`.
    taken = {x.name, main.output.name, *(array.name for array in others)}
    x_names, y_names = (
        (own, *{usual} - taken) if others else tuple(dict.fromkeys((usual, own)))
        for own, usual in ((x.name, "x"), (main.output.name, "y"))
    )
    return ExampleSpec(
        shape=x.shape[1:],
        dtype=x.dtype,
        target=target if main.target else "input",
        outputs=tuple(filter(None, shape or (1,))),
        x_names=x_names,
        y_names=y_names,
        others=tuple(others),
    )
