"""Fine-tunes a copy of a model on the device's data. Call it from `Work`, in the trainer's lane."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedbus_core import sampling
from fedbus_core.blob import Buffer, digest
from fedbus_core.brief import Brief
from fedbus_core.errors import DeviceError
from fedbus_core.metrics.scored import Scored
from fedbus_core.settings.job import Job
from fedbus_core.task import Task, Trainer
from fedbus_edge_client.kinds.kind import writable_weights
from fedbus_edge_client.training.metrics import has_diverged


class FineTuned(NamedTuple):
    """A copy, and how it and the shared model score on the device's held-out data."""

    model: Buffer
    copy: Scored
    shared: Scored


class FineTuner:
    """Makes one copy for both of its uses: the job's metrics, and the device's application."""

    def __init__(self, device: str, trainer: Trainer, data: Path | None) -> None:
        self._device, self._trainer, self._data = device, trainer, data
        self._spare: dict[tuple[str, str], Buffer] = {}  # the last copy, by job and shared model

    def run(self, job: str, brief: Brief, model: Buffer) -> FineTuned:
        """With nothing to judge a copy by, or if it diverges, the copy is `model` itself."""
        settings = brief.job
        task = Task(0, self._device, self._data, settings.train.config(), 0, settings.data)
        task = replace(task, round=settings.rounds + 1, model=settings.model.name)
        if not (shared := self._score(brief, model, task)).scores:
            return FineTuned(model, shared, shared)
        key = job, digest(model)
        try:
            if (copy := self._spare.pop(key, None)) is None:
                copy = self._train(brief, model, task)
                self._spare = {key: copy}
                shared = self._score(brief, model, task)  # the data may have grown meanwhile
            scored = self._score(brief, copy, task)
            if not has_diverged(scored):
                return FineTuned(copy, scored, shared)
        except DeviceError as error:
            if error.kind != "diverged":
                raise
        return FineTuned(model, shared, shared)

    def _score(self, brief: Brief, model: Buffer, task: Task) -> Scored:
        return self._trainer.score(brief, writable_weights(brief, model), task)

    def _train(self, brief: Brief, model: Buffer, task: Task) -> Buffer:
        personal, manifest = brief.job.personal, brief.manifest
        assert personal
        tensors = tuple(manifest.matching(personal.tensors)) if personal.tensors else None
        for epoch, rate in enumerate(learning_rates(brief.job)):
            own = replace(
                task,
                config={**task.config, "epochs": 1, "learning_rate": rate},
                seed=sampling.key(f"{brief.job.seed}/personal/{epoch}/{self._device}") >> 32,
                tensors=tensors,
            )
            trained = self._trainer.train(brief, writable_weights(brief, model), own).weights
            if not np.isfinite(manifest.delta(trained, model)).all():
                raise DeviceError("diverged", "Fine-tuning gave NaN or infinity.")
            weights = manifest.unpack(model)
            model = manifest.pack(weights | {name: trained[name] for name in tensors or weights})
        return model


def learning_rates(job: Job) -> list[float]:
    """One for each epoch. They fall with the square of the epochs left, to damp the last ones."""
    assert job.personal
    first, epochs = job.personal.learning_rate or job.train.learning_rate, job.personal.epochs
    return [first * (1 - epoch / epochs) ** 2 for epoch in range(epochs)]
