"""Fills in the keys of [data] that a job leaves out, from the data of a run on this machine."""

from collections.abc import Iterable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

from fedbus.init.spread import Values, broken_sensors, mean_and_scale
from fedbus.job.file import job_from
from fedbus.runner.partition.devices import device_entries, reading
from fedbus_core.errors import DeviceError, FedbusError
from fedbus_core.onnx.plan import Y
from fedbus_core.settings.job import Job
from fedbus_edge_client.data.cells.names import is_integer
from fedbus_edge_client.data.file_reader import column_files
from fedbus_edge_client.data.schema import count_labels, find_features
from fedbus_edge_client.data.source import DataSource

MOST_EXAMPLES = 2000  # of each device


def job_for(job: Job, data: Path) -> Job:
    """Where one file is split among the devices, `[data] files` has nothing to select."""
    if data.is_dir() or not job.data.files:
        return job
    return job.model_copy(update={"data": job.data.model_copy(update={"files": None})})


def complete_job(job: Job, data: Path) -> Job:
    """The job, with `features` and `classes` from the data where it leaves them out."""
    job = job_for(job, data)
    settings = job.data
    custom_trainer = not job.gives_onnx  # it may read any kind of file
    if custom_trainer and not settings.target:
        return job
    wants_classes = not settings.classes and job.model.loss.endswith("cross_entropy")
    found: dict[str, Any] = {}
    with reading(data), suppress(DeviceError) if custom_trainer else nullcontext():
        # The patterns of `files` apply within each device's entry.
        places = device_entries(data, job) if settings.files else [data]
        if not (files := [file for place in places for file in column_files(place, settings)]):
            return job
        if not settings.features:
            found["features"] = find_features(files[0], settings)
        if len(settings.targets) == 1 and wants_classes:
            labels = list(
                count_labels(files, settings.targets, settings)[settings.targets[0]] or ()
            )
            # Labels that count from 0 are places among the outputs, even if some never occur.
            counted = labels[:1] == ["0"] and all(map(is_integer, labels))
            if len(labels) > 1 and not (
                counted and not job.trees and int(labels[-1]) >= len(labels)
            ):
                found["classes"] = labels
    whole = job.model_dump(exclude_unset=True)
    return job_from(whole | {"data": whole.get("data", {}) | found})


def with_target_spread(job: Job, devices: Iterable[Path | None]) -> Job:
    """A job of trees, with `target_mean` and `target_std` if it needs them and has none.

    They are found as `init` finds them, so a device with a broken target has no part in them.
    """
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
