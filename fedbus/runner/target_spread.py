"""Gives a run's job of trees the `target_mean` and `target_std` that it leaves out."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from fedbus.init.spread import Values, broken_sensors, mean_and_scale
from fedbus_core.errors import DeviceError, FedbusError
from fedbus_core.onnx.plan import Y
from fedbus_core.settings.job import Job
from fedbus_edge_client.data.source import DataSource

MOST_EXAMPLES = 2000  # of each device


def with_target_spread(job: Job, devices: Iterable[Path | None]) -> Job:
    """They are found as `init` finds them, so a device with a broken target has no part in them."""
    if not job.trees or job.model.loss != "mse" or job.data.target_mean or job.data.classes:
        return job
    samples, errors = [], []
    for data in filter(None, devices):
        try:
            samples.append(_targets(job, data))
        except DeviceError as error:  # the device will fail with it
            errors.append(error)
    if not samples:
        raise FedbusError(str(errors[0]))
    spreads = []
    for columns in zip(*(sample.T for sample in samples), strict=False):
        broken = broken_sensors(columns, is_target=True)
        sound = [own for at, own in enumerate(columns) if at not in broken]
        spreads.append(mean_and_scale(np.concatenate(sound)))
    mean, std = zip(*spreads, strict=True)
    settings = job.data.model_copy(update={"target_mean": mean, "target_std": std})
    return job.model_copy(update={"data": settings})


def _targets(job: Job, data: Path) -> Values:
    """[examples, targets]"""
    examples = DataSource(data, job.data.model_copy(update={"holdout": 0}), None).load().train
    chosen = np.arange(0, len(examples), len(examples) // MOST_EXAMPLES + 1)
    if Y not in (batch := examples.take(chosen)):
        raise DeviceError("no_target", f"{data} has no target. Name it under [data].")
    return np.asarray(batch[Y].reshape(len(chosen), -1), np.float32)
