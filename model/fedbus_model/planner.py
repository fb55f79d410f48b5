"""From a user's ONNX file and a job to the plan. One network is changed into each graph in turn."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedbus_core.errors import FedbusError
from fedbus_core.onnx.plan import (
    ARRAY,
    LOSS,
    MEAN,
    OUTPUT,
    THRESHOLD,
    UPDATE,
    Frozen,
    Plan,
    Template,
    X,
)
from fedbus_core.onnx.session import open_session
from fedbus_core.onnx.usage import SPLIT
from fedbus_core.release import JOB_KEY, ROUND_KEY
from fedbus_core.settings.data import DataSettings
from fedbus_core.settings.job import Job
from fedbus_core.tensors.weights import TensorKind, Weights
from fedbus_model.backward import differentiate
from fedbus_model.fusing import fuse
from fedbus_model.graph import Edge, Network, nodes_behind, op, stored_behind
from fedbus_model.loss.classes import with_own_classes
from fedbus_model.loss.objective import Objective, objective
from fedbus_model.loss.outputs import note_on_choice
from fedbus_model.probing import cause
from fedbus_model.reading import NOTES, check_valid, read_network
from fedbus_model.repairs.fixed_batch import probe_with_free_batch
from fedbus_model.repairs.free_axes import fix_free_axes
from fedbus_model.repairs.ml_ops import expand_ml_ops
from fedbus_model.repairs.tensors import repair, set_inference_mode
from fedbus_model.rules.maps.transposes import cancel_transposes
from fedbus_model.rules.shapes import reshape_like
from fedbus_model.scaling import ANOMALY_SCORE, RECONSTRUCTION, SCALED, Scaling, scaling_of, unwrap
from fedbus_model.selection import Selection, check_trainable, select
from fedbus_model.simplifying import name_cast_types, simplify
from fedbus_model.training_mode import set_training_mode
from fedbus_model.usage import check_categories, check_gaps, usage_of_network, with_own_gaps
from fedbus_model.writing import write

INLINE_BYTES = 256  # a larger constant is sent once, not inside each of the graphs


@dataclass(frozen=True)
class Planned:
    """A plan and its first weights, with what to tell the user about them."""

    job: Job  # with the classes that the model names itself
    plan: Plan
    weights: Weights
    kinds: dict[str, TensorKind]
    frozen: list[str]
    untrainable: list[str]
    notes: list[str]


def make_plan(path: Path, job: Job, *, to_train: bool = True) -> Planned:
    """A model that is only scored needs no gradients, and its training graph is empty."""
    with _blaming_the_file(path):
        return _plan(read_network(path), job, to_train)


def complete_classes(path: Path, job: Job) -> Job:
    with _blaming_the_file(path):
        return with_own_classes(job, read_network(path))


@contextmanager
def _blaming_the_file(path: Path) -> Iterator[None]:
    try:
        yield
    except FedbusError:
        raise
    except Exception:
        check_valid(path)  # only after a failure, since it also rejects files that train well
        raise


def _plan(network: Network, job: Job, to_train: bool) -> Planned:
    _check_order(network, job)
    check_categories(network, job)
    check_gaps(network, job := with_own_gaps(job, network))
    job = submitted = with_own_classes(job, network)
    job = job.model_copy(update={"data": unwrap(network, job.data)})
    fix_free_axes(network, job)
    set_inference_mode(network)
    expand_ml_ops(network)
    notes = repair(network)
    probe_with_free_batch(network)
    name_cast_types(network.outputs)
    goal = objective(network, job)
    notes += note_on_choice(network, job.model, goal.main.output.name)
    chosen = select(network, goal.sources, job.model.freeze)
    if to_train:
        check_trainable(chosen, goal.sources)
    usage = usage_of_network(goal, job)
    changing = chosen.trained + chosen.statistics
    fixed = _fixed(network, chosen)

    raw, scaling = network.input, scaling_of(job.data, network.input)
    if scaling:
        raw = _insert_scaling(network, scaling)
    if job.model.autoencoder:
        _add_anomaly_score(network, goal, scaling)
    metadata = _metadata(network, chosen, job.data) | usage
    inference = write(
        [raw, *network.other_inputs],
        network.outputs,
        holes=changing + fixed,
        types=network.types,
        metadata=metadata,
    )

    fed = [_fed_as(raw, X), *(_fed_as(edge, ARRAY + edge.name) for edge in network.other_inputs)]
    simplify(goal.sources)
    inputs, means = [*fed, *goal.targets, *changing], goal.other_metrics()
    scores = [_named(goal.main.losses, LOSS), _named(goal.main.scored, OUTPUT)]
    scores += [_named(edge, MEAN + name) for name, edge in means.items()]
    scoring = write(inputs, scores, holes=fixed)
    training, dropouts = Template(data=b"", holes=()), 0
    if to_train:
        training, dropouts = _training_graph(network, goal, chosen, inputs, fixed, job)

    frozen = tuple(
        Frozen(name=name, shape=value.shape, dtype=value.dtype.name, data=value.tobytes())
        for name, value in _values(fixed).items()
    )
    plan = Plan(
        example=goal.example,
        training=training,
        scoring=scoring,
        inference=inference,
        frozen=frozen,
        dropouts=dropouts,
        means=tuple(means),
    )
    _check_loads(plan, to_train)
    kinds = {edge.name: TensorKind.TRAINED for edge in chosen.trained}
    kinds |= {edge.name: TensorKind.STATISTIC for edge in chosen.statistics}
    if job.model.autoencoder and not job.data.holdout:
        notes.append("With holdout = 0 the model gets no anomaly threshold.")
    frozen_names = [edge.name for edge in chosen.frozen]
    untrainable = [edge.name for edge in chosen.untrainable]
    return Planned(submitted, plan, _values(changing), kinds, frozen_names, untrainable, notes)


def _check_order(network: Network, job: Job) -> None:
    if NOTES in network.metadata:  # Fedbus exported it
        for key in "features", "classes":
            job.data.check_order(key, json.loads(network.metadata.get(key, "[]")), job.model.file)


def _values(edges: list[Edge]) -> Weights:
    return {edge.name: edge.value for edge in edges if edge.value is not None}


def _named(edge: Edge, name: str) -> Edge:
    output = op("Identity", edge)
    output.name = name
    return output


def _fed_as(input: Edge, name: str) -> Edge:
    """The input of the training and scoring graphs that takes the place of the user's."""
    fed = Edge(name, shape=input.shape, dtype=input.dtype)
    input.redefine(fed)
    return fed


def _fixed(network: Network, chosen: Selection) -> list[Edge]:
    changing = {*chosen.trained, *chosen.statistics}
    weights = {*chosen.frozen, *chosen.untrainable}
    return [
        edge
        for edge in stored_behind(network.outputs)
        if edge.value is not None and edge.value.dtype.kind in "fiub" and edge not in changing
        if edge in weights or (edge.name and edge.value.nbytes > INLINE_BYTES)
    ]


def _insert_scaling(network: Network, scaling: Scaling) -> Edge:
    """Returns the new input, which takes over the name of the old."""
    inner = network.input
    if node := next((n for n in nodes_behind(network.outputs) if inner in n.captured), None):
        raise FedbusError(
            f"{node} reads the model's input from a subgraph, where it cannot be scaled. "
            "Remove [data] mean and scale."
        )
    raw = Edge(inner.name, shape=inner.shape, dtype=inner.dtype)
    inner.redefine(scaling.apply(raw))
    inner.name = SCALED
    return raw


def _add_anomaly_score(network: Network, goal: Objective, scaling: Scaling | None) -> None:
    """An application gets the reconstruction in raw units, and a score for the threshold."""
    outer = inner = goal.main.output.edge
    if scaling:
        outer = reshape_like(scaling.undo(reshape_like(inner, network.input)), inner)
    score = _named(goal.main.losses, ANOMALY_SCORE)
    score.shape, score.dtype = (None,), "float32"
    others = [edge for edge in network.outputs if edge is not inner]
    network.outputs = [_named(outer, inner.name), *others, score]
    inner.name = RECONSTRUCTION


def _metadata(network: Network, chosen: Selection, data: DataSettings) -> dict[str, str]:
    settings = data.model_dump(include={"features", "classes", "mean", "scale", "window"})
    parameters = {edge.name for edge in chosen.trained}
    parameters |= (
        {edge.name for edge in chosen.frozen} if network.parameters is None else network.parameters
    )
    notes = {"parameters": sorted(parameters), "padding_rows": network.padding_rows}
    ours = {key: json.dumps(value, ensure_ascii=False) for key, value in settings.items() if value}
    stale = {THRESHOLD, JOB_KEY, ROUND_KEY, SPLIT}
    stale |= {"mean", "scale"} if data.mean or data.scale else set()
    theirs = {key: value for key, value in network.metadata.items() if key not in stale}
    return theirs | ours | {NOTES: json.dumps(notes)}


def _training_graph(
    network: Network,
    goal: Objective,
    chosen: Selection,
    inputs: list[Edge],
    fixed: list[Edge],
    job: Job,
) -> tuple[Template, int]:
    fuse(goal.sources, chosen.trained)
    nodes = nodes_behind(goal.sources)
    mode = set_training_mode(nodes, chosen.statistics, network.padding_rows, job.train.batch_size)
    losses = [(term.source, term.gradient) for term in goal.terms]
    gradients = differentiate(nodes, losses, chosen.trained, mode.rules)
    updates = dict(zip(chosen.trained, gradients, strict=True)) | mode.statistics
    outputs = [_named(goal.loss(), LOSS)]
    outputs += [_named(update, UPDATE + edge.name) for edge, update in updates.items()]
    cancel_transposes(outputs)
    inputs = [*inputs, goal.gain, *([mode.noise] if mode.dropouts else [])]
    return write(inputs, outputs, holes=fixed), mode.dropouts


def _check_loads(plan: Plan, to_train: bool) -> None:
    """Loads the graph, so that a fault shows at submit and not on every device."""
    graph, verb = (plan.training, "train") if to_train else (plan.scoring, "run")
    try:
        open_session(graph.fill(plan.frozen_weights()), optimise=False)
    except Exception as error:
        raise FedbusError(f"onnxruntime cannot {verb} this model: {cause(error)}") from error
