"""The loss on one output: its value for each example, and its gradient."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedbus_core.errors import FedbusError
from fedbus_core.settings.job import Job
from fedbus_model.graph import Edge, Operand, op
from fedbus_model.loss.classes import bounded, class_weights
from fedbus_model.loss.logits import Logits, logits_of
from fedbus_model.loss.outputs import JudgedOutput
from fedbus_model.rules.shapes import reshape_like, shape_of, size_of


@dataclass(frozen=True)
class LossTerm:
    """The edges that one loss adds to a network, for training and for scoring."""

    output: JudgedOutput
    source: Edge  # of the user's graph: the logits, where the loss takes logits
    gradient: Edge  # by `source`, with class weights, and times the gain
    losses: Edge  # of each example, without class weights
    scored: Edge  # what metrics are made of: logits, predictions, or an autoencoder's errors
    metrics: dict[str, Edge]  # each is the mean of its numbers
    target: Edge | None = None  # an input of the graphs, which has no name yet
    classes: int = 0  # if the target is a class


def output_loss(output: JudgedOutput, gain: Edge, job: Job | None = None) -> LossTerm:
    """A loss against a target in the data. `job` is given for the output that has its classes."""
    logits = logits_of(output.edge, output.loss)
    shape = tuple(filter(None, output.edge.shape[1:])) or (1,)
    if output.loss == "cross_entropy":
        return _cross_entropy(output, logits, _count_classes(output, shape), gain, job)
    shape = (1,) if logits.is_odds else shape
    is_binary = output.loss == "binary_cross_entropy"
    y = Edge(shape=(None, *shape), dtype="float32")
    target, share = op("Flatten", y), op("Reciprocal", size_of(logits.source))
    weights = job and class_weights(job, 2 if is_binary and math.prod(shape) == 1 else 0)
    if weights:
        no, yes = weights.part(0, 0, 1), weights.part(0, 1)
        share = bounded((target * (yes - no) + no) * share)
    if job and job.model.target_scale:
        unit = _target_unit(output, job.model.target_scale, math.prod(shape))
        losses, slope = _elementwise(output, logits.values * unit, target * unit)
        slope = slope * unit
    else:
        losses, slope = _elementwise(output, logits.values, target)
    metrics = {"mae": op("Abs", logits.values - target)}
    if is_binary:
        wrong = op("Xor", op("Greater", logits.values, 0), op("Greater", target, 0.5))
        metrics = {"accuracy": 1 - wrong.cast()}
    gradient = _gradient(logits, slope, share * gain)
    return LossTerm(output, logits.source, gradient, losses.mean([1]), logits.values, metrics, y)


def reconstruction_loss(output: JudgedOutput, x: Edge, gain: Edge, job: Job) -> LossTerm:
    """An autoencoder's loss against its own input."""
    _check_autoencoder(output, x, job)
    class_weights(job, 0)
    logits, target = logits_of(output.edge, output.loss), op("Flatten", x.cast())
    losses, slope = _elementwise(output, logits.values, target)
    gradient = _gradient(logits, slope, gain / size_of(logits.source))
    errors = op("Flatten", output.edge) - target
    return LossTerm(output, logits.source, gradient, losses.mean([1]), errors, {})


def penalty(output: JudgedOutput, gain: Edge) -> LossTerm:
    """An output that is a loss itself, such as a variational autoencoder's KL divergence."""
    edge = output.edge
    gradient = op("Expand", gain / size_of(edge), shape_of(edge))
    return LossTerm(output, edge, gradient, edge, edge, {})


def _cross_entropy(
    output: JudgedOutput, logits: Logits, classes: int, gain: Edge, job: Job | None
) -> LossTerm:
    y = Edge(shape=(None,), dtype="int64")
    labels = y.reshape(-1, 1)
    values = op("Pad", logits.values, [0, 1, 0, 0]) if logits.is_odds else logits.values
    logs = op("LogSoftmax", values)
    losses = -op("GatherElements", logs, labels, axis=1).reshape(-1)
    slope = op("Exp", logs) - op("Equal", labels, np.arange(classes)).cast()
    share = op("Reciprocal", op("Size", y).cast())
    if weights := job and class_weights(job, classes):
        share = bounded(op("Gather", weights, labels) * share)
    gradient = _gradient(logits, slope.part(1, 1) if logits.is_odds else slope, share * gain)
    metrics = {"accuracy": op("Equal", op("ArgMax", values, axis=1), labels).cast()}
    return LossTerm(output, logits.source, gradient, losses, values, metrics, y, classes)


def _elementwise(output: JudgedOutput, prediction: Edge, target: Edge) -> tuple[Edge, Edge]:
    """The loss of each number, and its derivative."""
    error = prediction - target
    if output.loss == "mse":
        return error * error, error * 2
    if output.loss == "mae":
        return op("Abs", error), op("Sign", error)
    return op("Softplus", prediction) - prediction * target, op("Sigmoid", prediction) - target


def _target_unit(output: JudgedOutput, scale: Sequence[float], targets: int) -> NDArray[np.float32]:
    if output.loss not in ("mse", "mae") or len(scale) != targets:
        raise FedbusError(
            f"target_scale has {len(scale)} numbers, and {output.name!r} has {targets}, with the "
            f'loss "{output.loss}". Give one for each, and a loss of "mse" or "mae".'
        )
    return np.reciprocal(np.array(scale, np.float32))


def _gradient(logits: Logits, slope: Edge, share: Operand) -> Edge:
    gradient = slope * share
    return reshape_like(
        gradient if logits.slope is None else gradient * logits.slope, logits.source
    )


def _count_classes(output: JudgedOutput, shape: tuple[int, ...]) -> int:
    classes = math.prod(shape)
    if classes == 1 or classes not in shape:
        raise FedbusError(
            f"cross_entropy needs one output for each class, and {output.name!r} is {list(shape)}. "
            'Set [model] loss = "binary_cross_entropy" for yes or no, or "mse" for numbers.'
        )
    return classes


def _check_autoencoder(output: JudgedOutput, x: Edge, job: Job) -> None:
    if output.loss == "cross_entropy":
        raise FedbusError('An autoencoder has no classes. Set [model] loss = "mse".')
    if output.loss == "binary_cross_entropy" and job.data.mean:
        raise FedbusError(
            "binary_cross_entropy needs targets from 0 to 1, and [data] mean moves them. "
            'Set [model] loss = "mse".'
        )
    given, taken = output.edge.shape[1:] or (1,), x.shape[1:]
    if output.edge.shape != x.shape and (
        None in (*given, *taken) or math.prod(filter(None, given)) != math.prod(filter(None, taken))
    ):
        raise FedbusError(
            f"An autoencoder's output must match its input, but {output.name!r} is {list(given)}, "
            f"not {list(taken)}. Mend the model, or remove [model] autoencoder."
        )
