"""A Flower `NumPyClient` as a trainer. It is known by its methods, so Flower is not imported."""

import importlib
import inspect
import sys
import weakref
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from fedbus_core import sampling
from fedbus_core.brief import Brief
from fedbus_core.errors import DeviceError
from fedbus_core.metrics.scored import Scored
from fedbus_core.task import Result, Task
from fedbus_core.tensors.weights import Weights
from fedbus_edge_client.training.custom_trainer import count_of
from fedbus_edge_client.training.own_state import state_folder


class FlowerTrainer:
    """Calls a client's `fit` and `evaluate` as Flower would.

    `source` is a client, or a class or `client_fn` that makes one.
    """

    def __init__(self, source: Any, state: Path | None, node_config: Mapping[str, Any]) -> None:
        self._source, self._state, self._node_config = source, state, node_config
        self._runs: dict[int, tuple[Any, Any]] = {}  # by `id` of a brief: a context and a source

    def train(self, brief: Brief, weights: Weights, task: Task) -> Result:
        returned = self._client(brief, task).fit(list(weights.values()), _config(brief, task))
        arrays, examples, metrics = _three(returned, "fit", "parameters")
        if not isinstance(arrays, list | tuple) or len(arrays) != len(weights):
            raise DeviceError(
                "wrong_result",
                f"`fit` must return a list of {len(weights)} arrays, as {brief.job.model.file} "
                "holds. Save that file from the client's `get_parameters`.",
            )
        return Result(dict(zip(weights, arrays, strict=True)), examples, metrics)

    def score(self, brief: Brief, weights: Weights, task: Task) -> Scored:
        if not hasattr(client := self._client(brief, task), "evaluate"):
            return Scored(examples=None)
        copies = [array.copy() for array in weights.values()]
        loss, examples, metrics = _three(
            client.evaluate(copies, _config(brief, task)), "evaluate", "loss"
        )
        scores = {name: (v, float(examples)) for name, v in (metrics | {"loss": loss}).items()}
        return Scored(scores, examples) if examples else Scored()

    def own_loss(self, brief: Brief, weights: Weights, task: Task) -> float | None:
        return self.score(brief, weights, task).objective(brief.job)

    def _client(self, brief: Brief, task: Task) -> Any:
        if not brief.job.model.file.lower().endswith(".npz"):
            raise DeviceError(
                "no_order",
                "A Flower client takes its parameters in order, and only an .npz file keeps one. "
                "Save the first weights with numpy.savez.",
            )
        if id(brief) not in self._runs:  # a context lasts for one job, as for one of Flower's runs
            context, source = self._new_context(brief, task), self._source
            source = _make(source, context) if inspect.isclass(source) else source
            self._runs[id(brief)] = context, source
            weakref.finalize(brief, self._runs.pop, id(brief))
        context, client = self._runs[id(brief)]
        if not _is_client(client):
            client = _make(client, context)  # anew for each task, as in Flower
        client = getattr(client, "numpy_client", client)  # what `to_client()` has wrapped
        if not hasattr(client, "fit"):
            raise DeviceError(
                "wrong_result",
                f"The trainer gave {type(client).__name__}. Give a function of (weights, task), "
                "or one that returns a Flower NumPyClient.",
            )
        return client

    def _new_context(self, brief: Brief, task: Task) -> Any:
        state = state_folder(self._state, task.model)
        places = {"data-path": task.data, "state-path": state, "device-id": task.device}
        fields = {
            "run_id": sampling.key(brief.job.name) >> 1,
            "node_id": sampling.key(task.device) >> 1,
            "node_config": {k: str(v) for k, v in places.items() if v} | dict(self._node_config),
            "run_config": _settings(brief, brief.job.train.config()),
        }
        if "flwr" not in sys.modules:
            return SimpleNamespace(state={}, **fields)
        flower = importlib.import_module("flwr.common")  # the client's own
        records = getattr(flower, "RecordDict", None) or flower.RecordSet
        return flower.Context(state=records(), **fields)


def is_flower_source(source: Any) -> bool:
    """Whether it is a client or makes one. A training function takes two arguments."""
    if _is_client(source) or (inspect.isclass(source) and hasattr(source, "fit")):
        return True
    if not callable(source):
        return False
    return can_make(source) or (_takes(source, 1) and not _takes(source, 2))


def can_make(factory: Any) -> bool:
    """Whether it needs no argument, or one that is known by its name."""
    if _first_argument(factory) in ("context", "cid", "partition_id"):
        return _takes(factory, 1)
    return _takes(factory, 0) and (inspect.isclass(factory) or not _takes(factory, 2))


def _is_client(source: Any) -> bool:
    is_instance = hasattr(source, "fit") and not inspect.isclass(source)
    return is_instance and (hasattr(source, "to_client") or not callable(source))


def _takes(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    return True


def _first_argument(function: Any) -> str | None:
    return next(iter(inspect.signature(function).parameters), None)


def _make(factory: Any, context: Any) -> Any:
    partition = context.node_config.get("partition-id", context.node_id)
    name = _first_argument(factory)
    if name in ("cid", "partition_id"):
        return factory(str(partition) if name == "cid" else partition)
    return factory() if name != "context" and _takes(factory, 0) else factory(context)


def _settings(brief: Brief, config: Mapping[str, Any]) -> dict[str, Any]:
    """Only what the job file says: Fedbus's defaults would override the client's own."""
    said = {*brief.train_keys, *brief.job.train.extra}
    return {key: value for key, value in config.items() if key in said}


def _config(brief: Brief, task: Task) -> dict[str, Any]:
    return {"server_round": task.round, "current_round": task.round} | _settings(brief, task.config)


def _three(returned: Any, method: str, first: str) -> tuple[Any, int, dict[str, Any]]:
    """Flower's metrics may be text or bytes, which cannot be averaged and are left out."""
    match returned:
        case [value, examples, Mapping() as metrics]:
            numbers = {name: v for name, v in metrics.items() if isinstance(v, Real)}
            return value, count_of(examples), numbers
    raise DeviceError("wrong_result", f"`{method}` must return ({first}, num_examples, metrics).")
