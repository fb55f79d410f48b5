"""The loss: the output that it is taken from, its value for each example, and its gradient."""

import math
import statistics
from dataclasses import dataclass

import numpy as np

from fedbus_core.errors import FedbusError
from fedbus_core.onnx.plan import GAIN, ExampleSpec, Y
from fedbus_core.settings.job import Job
from fedbus_core.settings.model import Loss
from fedbus_model.graph import Edge, Network, constant, op
from fedbus_model.probing import FREE_BATCH
from fedbus_model.rules.shapes import reshape_like, size_of

_PASSING = ("Identity", "Cast", "ZipMap", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
HEAVIEST_BATCH = 8  # class weights lengthen a step at most this many times


@dataclass(frozen=True)
class Objective:
    """The edges that a job's loss adds to a network, for training and for scoring."""

    example: ExampleSpec
    output: Edge  # of the user's graph: the logits, where the loss takes logits
    prediction: Edge  # the same as [batch, numbers]
    inputs: list[Edge]  # y, unless the input is the target
    gain: Edge
    losses: Edge  # of each example, without class weights
    errors: Edge  # what scoring needs beside them
    loss: Edge  # their mean
    gradient: Edge  # of the loss with class weights, by `output`, times `gain`


def main_output(network: Network) -> Edge:
    """The first output that holds numbers. scikit-learn puts the label first, and then a map."""
    for edge in network.outputs:
        while edge.node and edge.node.op == "ZipMap":
            edge = edge.node.inputs[0]
        if edge.dtype.startswith("float"):
            if edge.shape[:1] != (None,):
                raise FedbusError(
                    f"The model's output {edge.name!r} has no row for each example. {FREE_BATCH}"
                )
            return edge
    raise FedbusError("The model has no float output. Export it without its final ArgMax.")


def objective(network: Network, job: Job) -> Objective:
    loss, x = job.model.loss, network.input
    final = main_output(network)
    output, odds_only = _logits(final, loss)
    example = _example(x, final, job)
    gain = Edge(GAIN, dtype="float32")
    prediction = op("Flatten", output)
    if odds_only and loss == "binary_cross_entropy":
        example = example.model_copy(update={"outputs": (1,)})
    elif odds_only:
        prediction = op("Pad", prediction, [0, 1, 0, 0])
    weights = _class_weights(job, example)

    if example.target == "class":
        y = Edge(Y, shape=(None,), dtype="int64")
        labels = y.reshape(-1, 1)
        logs = op("LogSoftmax", prediction)
        losses = -op("GatherElements", logs, labels, axis=1)
        slope = op("Exp", logs) - op("Equal", labels, np.arange(example.outputs[0])).cast()
        slope = slope.part(1, 1) if odds_only else slope
        share = mean = op("Reciprocal", op("Size", y).cast())
        if weights is not None:
            share = _bounded(op("Gather", weights, labels) * mean)
        inputs, errors = [y], prediction
    else:
        y = Edge(Y, shape=(None, *example.outputs), dtype="float32")
        inputs = [y] if example.target == "values" else []
        target = op("Flatten", y if inputs else x.cast())
        losses, slope = _elementwise(loss, prediction, target)
        share = mean = op("Reciprocal", size_of(output))
        if weights is not None:
            no, yes = weights.part(0, 0, 1), weights.part(0, 1)
            share = _bounded((target * (yes - no) + no) * mean)
        errors = prediction if inputs else op("Flatten", final) - target
    return Objective(
        example,
        output,
        prediction,
        inputs,
        gain,
        losses=losses.mean([1]),
        errors=errors,
        loss=losses.sum([0, 1]) * mean,
        gradient=reshape_like(slope * (share * gain), output),
    )


def _bounded(shares: Edge) -> Edge:
    """Scales down a batch that is so heavy with rare classes that its step could diverge.

    Dividing every batch by its total, as PyTorch does, would cancel the weights on a device that
    has one class.
    """
    return shares / op("Max", shares.sum([0, 1]) * (1 / HEAVIEST_BATCH), 1)


def _elementwise(loss: Loss, prediction: Edge, target: Edge) -> tuple[Edge, Edge]:
    """The loss of each number, and its derivative."""
    error = prediction - target
    if loss == "mse":
        return error * error, error * 2
    if loss == "mae":
        return op("Abs", error), op("Sign", error)
    return op("Softplus", prediction) - prediction * target, op("Sigmoid", prediction) - target


def _through_reshapes(edge: Edge) -> Edge:
    while edge.node and edge.node.op in _PASSING and edge.node.inputs[0].dtype == edge.dtype:
        edge = edge.node.inputs[0]
    return edge


def _logits(final: Edge, loss: Loss) -> tuple[Edge, bool]:
    """What a final Softmax or Sigmoid reads, and whether that is one logit for two classes."""
    node = _through_reshapes(final).node
    if node is None or loss in ("mse", "mae"):
        return final, False
    if node.op == "Concat" and len(node.inputs) == 2:  # scikit-learn's [1 - p, p]
        rest, p = node.inputs[0].node, _through_reshapes(node.inputs[1])
        is_rest = rest and rest.op == "Sub" and _through_reshapes(rest.inputs[1]) is p
        if is_rest and p.node and p.node.op == "Sigmoid":
            return p.node.inputs[0], True
    suited = {"Softmax": "cross_entropy", "LogSoftmax": "cross_entropy"}
    suited["Sigmoid"] = "binary_cross_entropy"
    if node.op not in suited or node.inputs[0].shape[:1] != (None,):
        return final, False
    if suited[node.op] != loss:
        raise FedbusError(
            f'The model ends in {node.op}, which does not go with loss = "{loss}". '
            f'Set [model] loss = "{suited[node.op]}".'
        )
    return node.inputs[0], False


def _example(x: Edge, final: Edge, job: Job) -> ExampleSpec:
    loss, shape = job.model.loss, final.shape[1:] or (1,)
    outputs = tuple(size for size in shape if size)
    spec = ExampleSpec(shape=x.shape[1:], dtype=x.dtype, target="values", outputs=outputs)
    if job.model.autoencoder:
        if loss == "cross_entropy":
            raise FedbusError('An autoencoder has no classes. Set [model] loss = "mse".')
        if loss == "binary_cross_entropy" and job.data.mean:
            raise FedbusError(
                "binary_cross_entropy needs targets from 0 to 1, and [data] mean moves them. "
                'Set [model] loss = "mse".'
            )
        if final.shape != x.shape and (
            None in (*shape, *spec.shape)
            or math.prod(outputs) != math.prod(filter(None, spec.shape))
        ):
            raise FedbusError(
                f"An autoencoder's output must match its input, but {list(shape)} is not "
                f"{list(spec.shape)}. Mend the model, or remove [model] autoencoder."
            )
        return spec.model_copy(update={"target": "input"})
    if None in shape:
        raise FedbusError(
            "The size of the model's output is not fixed. Only the batch may be free."
        )
    if loss != "cross_entropy":
        return spec
    classes = math.prod(outputs)
    if classes == 1 or classes not in outputs:
        raise FedbusError(
            f"cross_entropy needs one output for each class, and the model gives {list(shape)}. "
            'Set [model] loss = "binary_cross_entropy" for yes or no, or "mse" for numbers.'
        )
    return spec.model_copy(update={"target": "class", "outputs": (classes,)})


def _class_weights(job: Job, example: ExampleSpec) -> Edge | None:
    """Also checks the job's classes against the model."""
    given, names = job.model.class_weights, job.data.classes
    is_binary = job.model.loss == "binary_cross_entropy" and math.prod(example.outputs) == 1
    count = example.outputs[0] if example.target == "class" else 2 if is_binary else 0
    if names and count and len(names) != count:
        raise FedbusError(
            f"[data] classes lists {len(names)} classes, and the model tells {count} apart. "
            "Make them agree."
        )
    if given is None:
        return None
    if not count:
        raise FedbusError("[model] class_weights needs one class for each example. Remove it.")
    if isinstance(given, dict):
        names = names or tuple(map(str, range(count)))
        if unknown := sorted(given.keys() - set(names)):
            raise FedbusError(
                f"[model] class_weights: {unknown[0]!r} is not a class. "
                f"Use one of {', '.join(names[:20])}."
            )
        given = tuple(given.get(name, 1) for name in names)
    if len(given) != count:
        raise FedbusError(
            f"[model] class_weights has {len(given)} numbers. Give one for each of {count} classes."
        )
    # Only the ratios count. In a fleet whose classes they balance, these weights average 1.
    return constant(np.array(given, np.float32) / np.float32(statistics.harmonic_mean(given)))
