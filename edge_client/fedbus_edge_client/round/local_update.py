"""A device's work in a round: score the global model, train it, and describe the update."""

import math
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

import numpy as np
import structlog

from fedbus_core import limits, sampling
from fedbus_core.blob import Blob, Buffer
from fedbus_core.brief import Brief
from fedbus_core.errors import DeviceError
from fedbus_core.protocol.device import LARGEST_METRIC, Announcement, Invite
from fedbus_core.task import BY_EXAMPLES, Result, Scores, Task, Trainer
from fedbus_edge_client.round.compression import Compression

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Outcome:
    announcement: Announcement
    update: Buffer = b""

    def carried_to(self, invite: Invite) -> "Outcome | None":
        """This update as the answer to a later round's invitation, if that still wants it."""
        old = self.announcement
        trained = old.trained
        if invite.oldest is None or invite.duty != "train" or invite.job != old.job:
            return None
        if old.update is None or not invite.oldest <= trained <= invite.round:
            return None
        changes = {"round": invite.round, "staleness": invite.round - trained}
        return Outcome(old.model_copy(update=changes), self.update)


class LocalUpdate:
    def __init__(self, device: str, trainer: Trainer, data: Path | None) -> None:
        self._device, self._trainer, self._data = device, trainer, data
        self.compression = Compression()
        self._examples = 1  # when it last trained

    def perform(self, invite: Invite, brief: Brief, model: Buffer) -> Outcome:
        """Never raises. Of an error, only the kind leaves the device: its text may quote data."""
        try:
            return self._perform(invite, brief, model)
        except DeviceError as error:
            kind = error.kind
            log.error("cannot train", device=self._device, kind=kind, cause=str(error))
        except (Exception, SystemExit) as error:
            name = type(error).__name__
            kind = f"trainer_error:{name}"[:64] if name.isascii() else "trainer_error"
            log.error("the trainer failed", device=self._device, exc_info=error)
        return Outcome(Announcement(job=invite.job, round=invite.round, failure=kind))

    def _perform(self, invite: Invite, brief: Brief, model: Buffer) -> Outcome:
        job, manifest = brief.job, brief.manifest
        seed = sampling.key(f"{job.seed}/{invite.round}/{self._device}") >> 32
        config = job.train.config(invite.round)
        task = Task(invite.round, self._device, self._data, config, seed, job.data)
        model = self.compression.expand(invite, brief, model)
        weights = manifest.unpack(np.frombuffer(model, np.uint8).copy().data)
        # Metrics and counts take no noise, so under privacy they stay on the device.
        scores = {} if job.privacy else self._trainer.score(brief, weights, task)
        if invite.duty == "score":
            scores = self._checked(scores)
            return Outcome(Announcement(job=invite.job, round=invite.round, scores=scores))

        result = self._trainer.train(brief, weights, task)
        self._examples = _examples(result)
        delta = manifest.delta(result.weights, model)
        norms = manifest.norms(delta)
        if not all(map(math.isfinite, norms)):
            raise DeviceError(
                "not_finite",
                "Training gave NaN or infinity. Lower the learning rate, or check the data.",
            )
        for name, value in () if job.privacy else result.metrics.items():
            scores[f"train_{name}" if name in scores else name] = value, BY_EXAMPLES
        update, sent = self.compression.compress(invite.job, brief, delta, seed)
        announcement = Announcement(
            job=invite.job,
            round=invite.round,
            update=Blob.of(update),
            examples=min(self._examples, 1) if job.privacy else self._examples,
            norms=norms if sent is delta else manifest.norms(sent),
            scores=self._checked(scores),
        )
        return Outcome(announcement, update)

    def _checked(self, scores: Scores) -> Scores:
        """A metric that is not finite is left out, as when nothing is held out."""
        if len(scores) > limits.METRICS:
            raise DeviceError(
                "wrong_metrics", f"{len(scores)} metrics; the limit is {limits.METRICS}."
            )
        checked = {}
        for name, (value, weight) in scores.items():
            try:
                fits, number = 0 < len(name) <= limits.METRIC_NAME_LENGTH, float(value)
            except (TypeError, ValueError):
                fits = False
            if not fits or not isinstance(name, str):
                raise DeviceError(
                    "wrong_metrics",
                    f"The metric {name!r} must be a number, with a name of 1 to "
                    f"{limits.METRIC_NAME_LENGTH} characters.",
                )
            if abs(number) <= LARGEST_METRIC:
                checked[name] = number, float(self._examples if weight == BY_EXAMPLES else weight)
        return checked


def _examples(result: Result) -> int:
    examples: object = result.examples
    whole = isinstance(examples, Integral) or (
        isinstance(examples, float) and examples.is_integer()
    )
    if not whole or result.examples < 0:
        raise DeviceError("wrong_result", f"`examples` is {examples!r}, not a count.")
    return min(int(result.examples), 2**62)
