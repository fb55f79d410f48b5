"""A classifier's classes: the labels that its file gives them, and how much each one counts."""

import json
import statistics

import numpy as np
from onnx.numpy_helper import to_array

from fedbus_core.errors import FedbusError
from fedbus_core.settings.job import Job
from fedbus_model.graph import Edge, Network, constant, nodes_behind, op

HEAVIEST_BATCH = 8  # class weights lengthen a step at most this many times


def own_classes(network: Network) -> tuple[str, ...]:
    """The labels that the graph itself puts on its outputs, as scikit-learn's do.

    Labels that count from 0 are mere places, which a job may name as it likes.
    """
    for node in nodes_behind(network.outputs):
        labels = next((node.get(key) for key in node.attributes if "classlabels" in key), None)
        if node.op in ("ArrayFeatureExtractor", "Gather") and _is_best_class(node.inputs[1]):
            source = node.inputs[0].node
            is_constant = source and source.op == "Constant" and "value" in source.attributes
            table = (
                to_array(source.get("value")) if source and is_constant else node.inputs[0].value
            )
            labels = table.tolist() if table is not None and table.ndim == 1 else None
        if labels and labels != list(range(len(labels))):
            return tuple(own.decode() if isinstance(own, bytes) else str(own) for own in labels)
    return ()


def _is_best_class(edge: Edge) -> bool:
    while edge.node and edge.node.op in ("Cast", "Identity", "Reshape", "Squeeze"):
        edge = edge.node.inputs[0]
    return edge.node is not None and edge.node.op == "ArgMax"


def with_own_classes(job: Job, network: Network) -> Job:
    """Gives the job the model's own classes. In another order, it would learn wrong labels."""
    classes = own_classes(network)
    if not classes or job.data.classes == classes or not job.model.loss.endswith("cross_entropy"):
        return job
    if job.data.classes:
        raise FedbusError(
            f"{job.model.file} labels its outputs itself, otherwise than the job does. "
            f"Write this under [data]: classes = {json.dumps(classes, ensure_ascii=False)}"
        )
    return job.model_copy(update={"data": job.data.model_copy(update={"classes": classes})})


def class_weights(job: Job, count: int) -> Edge | None:
    """For a model that tells `count` classes apart. Also checks the job's classes against it."""
    given, names = job.model.class_weights, job.data.classes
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


def bounded(shares: Edge) -> Edge:
    """Scales down a batch that is so heavy with rare classes that its step could diverge.

    Dividing every batch by its total, as PyTorch does, would cancel the weights on a device that
    has one class.
    """
    return shares / op("Max", shares.sum([0, 1]) * (1 / HEAVIEST_BATCH), 1)
