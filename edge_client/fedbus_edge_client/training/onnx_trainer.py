"""The built-in trainer: a job's plan on the device's data files, with no code from the user."""

import numpy as np
from numpy.typing import NDArray

from fedbus_core.brief import Brief
from fedbus_core.metrics.names import SKIPPED_ROWS
from fedbus_core.metrics.scored import Scored
from fedbus_core.onnx.plan import Batch
from fedbus_core.onnx.session import require_onnxruntime
from fedbus_core.task import Result, Task
from fedbus_core.tensors.weights import Weights
from fedbus_edge_client.data.dataset import Dataset, Examples, data_path
from fedbus_edge_client.data.source import CachedSource
from fedbus_edge_client.training.onnx_steps import plan_of, score_examples, train_examples

LOSS_EXAMPLES = 2048


class _Sample:
    """At most `LOSS_EXAMPLES` of some examples, spread evenly over them."""

    def __init__(self, examples: Examples) -> None:
        count = len(examples)
        self._examples = examples
        self._chosen = np.linspace(0, count - 1, min(count, LOSS_EXAMPLES)).astype(np.intp)

    def __len__(self) -> int:
        return len(self._chosen)

    def take(self, indices: NDArray[np.intp]) -> Batch:
        return self._examples.take(self._chosen[indices])


class OnnxTrainer:
    """Trains and scores a job's ONNX plan on the data files at `task.data`."""

    def __init__(self, threads: int = 1) -> None:
        require_onnxruntime()
        self._threads = threads
        self._source = CachedSource()

    def train(self, brief: Brief, weights: Weights, task: Task) -> Result:
        data = self._load(brief, task)
        data.check_trainable(task.data)
        settings = brief.job.train.model_copy(update=task.config)
        loss = train_examples(
            brief, weights, data.train, settings, task.seed, self._threads, task.tensors
        )
        skipped = {SKIPPED_ROWS: data.skipped_rows} if data.skipped_rows else {}
        return Result(weights, len(data.train), {"train_loss": loss, **skipped})

    def score(self, brief: Brief, weights: Weights, task: Task) -> Scored:
        return score_examples(brief, weights, self._load(brief, task).held_out, self._threads)

    def own_loss(self, brief: Brief, weights: Weights, task: Task) -> float | None:
        """On the training data, since what is new there may not be among the few held out."""
        sample = _Sample(self._load(brief, task).train)
        return score_examples(brief, weights, sample, self._threads).objective(brief.job)

    def _load(self, brief: Brief, task: Task) -> Dataset:
        spec = plan_of(brief).example
        return self._source.load(data_path(task.data), brief.job.data, spec)
