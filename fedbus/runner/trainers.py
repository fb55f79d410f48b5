"""A trainer for each device of a run."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from fedbus_core.brief import Brief
from fedbus_core.errors import FedbusError
from fedbus_core.metrics.scored import Scored
from fedbus_core.task import Result, Task, Trainer
from fedbus_core.tensors.weights import Weights
from fedbus_edge_client.training.loading import OwnTrainer, load_trainer, trainer_of
from fedbus_edge_client.training.onnx_trainer import OnnxTrainer

Train = Callable[[Weights, Task], Result]
Evaluate = Callable[[Weights, Task], Scored | Mapping[str, Any] | None]

NEEDS_OWN_TRAINER = (
    "This job's model is no ONNX file, so it needs your own trainer. Add --trainer FILE.py:NAME."
)


class Trainers:
    """Makes each device's trainer: the built-in one, or the user's file, function or client."""

    def __init__(self, trainer: object, evaluate: Evaluate | None) -> None:
        self.file = fspath(trainer) if isinstance(trainer, str | PathLike) else None
        self.is_custom = trainer is not None
        self.is_function = self.is_custom and self.file is None
        if evaluate is not None and not self.is_function:
            raise FedbusError(
                "`evaluate` goes with a `trainer` that is a function. "
                "For FILE.py:NAME, put `evaluate` in that file."
            )
        self._source, self._evaluate = trainer, evaluate
        # A function may close over one model, so all its calls take turns.
        self.turn: AbstractContextManager[object] = (
            threading.Lock() if self.is_function else nullcontext()
        )

    def custom(
        self, state: Path | None = None, node_config: Mapping[str, Any] | None = None
    ) -> OwnTrainer | None:
        """The user's trainer, if any. A file is loaded anew, so that devices share no globals."""
        if self.file:
            return load_trainer(self.file, state, node_config)
        if self.is_function:
            return trainer_of(self._source, self._evaluate, state, node_config)
        return None

    def for_devices(self, ids: Sequence[str], states: Path) -> dict[str, "DeviceTrainer"]:
        """Each device's trainer keeps its state in a folder under `states`."""
        trainers = {}
        for place, id in enumerate(ids):
            own = self.custom(states / id, {"partition-id": place, "num-partitions": len(ids)})
            trainers[id] = DeviceTrainer(own or OnnxTrainer(), self.turn)
        return trainers


class DeviceTrainer:
    """Wraps a device's trainer, and keeps its last error for the run to show.

    In a real fleet the error's text stays on the device. In a run the data is the user's own.
    """

    def __init__(self, trainer: Trainer, turn: AbstractContextManager[object]) -> None:
        self.error: BaseException | None = None
        self.busy = False
        self._trainer, self._turn = trainer, turn

    def train(self, brief: Brief, weights: Weights, task: Task) -> Result:
        with self._calling():
            return self._trainer.train(brief, weights, task)

    def score(self, brief: Brief, weights: Weights, task: Task) -> Scored:
        with self._calling():
            return self._trainer.score(brief, weights, task)

    def own_loss(self, brief: Brief, weights: Weights, task: Task) -> float | None:
        with self._calling():
            return self._trainer.own_loss(brief, weights, task)

    def note_error(self, error: BaseException) -> None:
        """The agent reports any duty's error here, since growing trees calls no trainer."""
        self.error = error

    @contextmanager
    def _calling(self) -> Iterator[None]:
        with self._turn:
            self.busy, self.error = True, None
            try:
                yield
            except BaseException as error:
                self.error = error
                raise
            finally:
                self.busy = False
