"""A trainer for each device of a run."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from os import PathLike, fspath
from typing import Any

from fedbus_core.brief import Brief
from fedbus_core.errors import FedbusError
from fedbus_core.metrics.scored import Scored
from fedbus_core.task import Result, Task, Trainer
from fedbus_core.tensors.weights import Weights
from fedbus_edge_client.training.custom_trainer import CustomTrainer
from fedbus_edge_client.training.onnx_trainer import OnnxTrainer

Train = Callable[[Weights, Task], Result]
Evaluate = Callable[[Weights, Task], Scored | Mapping[str, Any] | None]


class Trainers:
    """Makes each device's trainer: the built-in one, or the user's file or function."""

    def __init__(
        self, trainer: str | PathLike[str] | Train | None, evaluate: Evaluate | None
    ) -> None:
        if evaluate is not None and not callable(trainer):
            raise FedbusError(
                "`evaluate` goes with a `trainer` that is a function. "
                "For FILE.py:NAME, put `evaluate` in that file."
            )
        self._shared = CustomTrainer(trainer, evaluate) if callable(trainer) else None
        self.file = None if trainer is None or callable(trainer) else fspath(trainer)
        self.is_custom = trainer is not None
        self.is_function = self._shared is not None
        # A function may close over one model, so all its calls take turns.
        self.turn: AbstractContextManager[object] = (
            threading.Lock() if self._shared else nullcontext()
        )

    def custom(self) -> CustomTrainer | None:
        """The user's trainer, if any. A file is loaded anew, so that devices share no globals."""
        return self._shared if self.file is None else CustomTrainer.load(self.file)

    def for_device(self) -> "DeviceTrainer":
        return DeviceTrainer(self.custom() or OnnxTrainer(), self.turn)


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
