"""What a job of trees begins with."""

import numpy as np

from fedbus_core.blob import Buffer
from fedbus_core.brief import Brief
from fedbus_core.errors import FedbusError
from fedbus_core.settings.job import Job
from fedbus_core.tensors.weights import Manifest
from fedbus_core.trees.columns import MOST_COLUMNS, Columns
from fedbus_core.trees.edges import first_edges
from fedbus_core.trees.forest import BINNING_ROUNDS, Bins, Forest, Frontier
from fedbus_core.trees.histograms import class_weights

MOST_OUTPUTS = 200


def first_forest(job: Job) -> tuple[Brief, bytes]:
    from fedbus_model.trees import plan_trees  # imports onnx

    _check_data(job)
    if job.rounds <= BINNING_ROUNDS:
        raise FedbusError(
            f"rounds = {job.rounds} is too few for [trees]. The first {BINNING_ROUNDS} find the "
            "bins, and each later one grows one level of a tree. A few hundred are usual."
        )
    classes, sizes = job.data.classes or (), Columns.of(job.data).sizes
    outputs = (1 if len(classes) == 2 else len(classes)) or len(job.data.targets) or 1
    sizes += [] if classes else [0] * outputs
    edges = [np.empty(0, np.float32) if size else first_edges() for size in sizes]
    bins = Bins(BINNING_ROUNDS, edges, [False] * len(edges), [0.0] * outputs, [1.0] * outputs)
    brief = Brief(job=job, manifest=Manifest(tensors=()), plan=plan_trees(job))
    return brief, Forest.start(bins, Frontier())


def continued_forest(job: Job, earlier: Buffer) -> bytes:
    """An earlier job's trees. Gradients are sent in units of the largest class weight."""
    forest = Forest.decode(earlier)
    top = float(class_weights(job).max()) if job.data.classes else forest.frontier.top
    return bytes(earlier) if top == forest.frontier.top else forest.revised(top=top)


def describe_trees(job: Job) -> str:
    assert job.trees
    columns, depth = Columns.of(job.data), job.trees.depth
    what = f"{len(columns.sources):,} summaries of a window" if columns.window else "the features"
    return f"Trees of up to {depth} level{'s' * (depth > 1)} split on {what}."


def _check_data(job: Job) -> None:
    data, cure = job.data, "`fedbus init DIR --template trees` writes them"
    wants_classes = job.model.loss.endswith("cross_entropy")
    if not data.features:
        raise FedbusError(f"[trees] needs the features under [data]. {cure}.")
    if wants_classes and not data.classes:
        raise FedbusError(
            f"[trees] needs the classes under [data]. {cure}. To predict a number, write "
            'loss = "mse" under [model].'
        )
    if data.classes and not wants_classes:
        raise FedbusError('[data] has classes, and [model] has loss = "mse". Remove one of them.')
    if not wants_classes and not data.target_mean:
        # Trees have no limit on an update, so only the device itself can keep such a target out.
        raise FedbusError(
            "[trees] needs target_mean and target_std under [data], by which a device finds that "
            f"its target's sensor is broken. Rough values will do. {cure}, also with --from-fleet."
        )
    _check_weights(job)
    if (columns := len(Columns.of(data).sources)) > MOST_COLUMNS:
        raise FedbusError(
            f"Trees would split on {columns:,} columns; the limit is {MOST_COLUMNS:,}. A window "
            "gives 7 for each feature. List fewer features."
        )
    if (outputs := len(data.classes or data.targets)) > MOST_OUTPUTS:
        raise FedbusError(
            f"Trees take {MOST_OUTPUTS} classes or targets, and the job has {outputs}."
        )


def _check_weights(job: Job) -> None:
    weights, classes = job.model.class_weights, job.data.classes or ()
    if weights and not classes:
        raise FedbusError("class_weights needs classes under [data]. Remove it.")
    if isinstance(weights, tuple) and len(weights) != len(classes):
        raise FedbusError(f"class_weights has {len(weights)} numbers for {len(classes)} classes.")
    if unknown := sorted(job.model.weights_by_label(classes).keys() - set(classes)):
        raise FedbusError(f"class_weights names {unknown[0]!r}, which is not among the classes.")
