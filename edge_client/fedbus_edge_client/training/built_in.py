"""An agent's trainer when it is given none."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedbus_core.brief import Brief
    from fedbus_core.metrics.scored import Scored
    from fedbus_core.task import Result, Task, Trainer
    from fedbus_core.tensors.weights import Weights


class BuiltInTrainer:
    """Loads the ONNX trainer when a job first needs it. Trees and statistics never do."""

    def __init__(self, threads: int) -> None:
        self._threads = threads

    def train(self, brief: Brief, weights: Weights, task: Task) -> Result:
        return self._trainer.train(brief, weights, task)

    def score(self, brief: Brief, weights: Weights, task: Task) -> Scored:
        return self._trainer.score(brief, weights, task)

    def own_loss(self, brief: Brief, weights: Weights, task: Task) -> float | None:
        return self._trainer.own_loss(brief, weights, task)

    @cached_property
    def _trainer(self) -> Trainer:
        from fedbus_edge_client.training.onnx_trainer import OnnxTrainer

        return OnnxTrainer(self._threads)
