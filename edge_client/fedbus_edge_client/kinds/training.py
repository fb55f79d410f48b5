"""Training a network: the device scores the model, trains it, and describes its update."""

import math
from functools import partial

import numpy as np

from fedbus_core.blob import Blob
from fedbus_core.errors import DeviceError
from fedbus_core.metrics.scored import Scored
from fedbus_core.screening import UNSCALED, Scales, clip_factors
from fedbus_core.secure.scores import score_terms
from fedbus_core.secure.sums import power_above
from fedbus_core.secure.updates import update_terms
from fedbus_core.task import Result, Trainer
from fedbus_core.tensors.weights import Weights
from fedbus_edge_client.kinds.evaluation import Evaluation
from fedbus_edge_client.kinds.kind import DeviceInput, Summands
from fedbus_edge_client.round.compression import Compression
from fedbus_edge_client.round.update import Update, failure_of
from fedbus_edge_client.training.custom_trainer import count_of


class Training:
    """The device's half of a round of training."""

    def __init__(self, trainer: Trainer, evaluation: Evaluation, compression: Compression) -> None:
        self._trainer, self._evaluation, self._compression = trainer, evaluation, compression

    def run(self, input: DeviceInput) -> Update:
        weights = input.weights()
        scored = self._evaluation.score(input, weights)
        try:
            return self._train(input, weights, scored)
        except (Exception, SystemExit) as error:  # the scores still count
            failure = failure_of(error, input.task.device)
            return Update(self._evaluation.announcement(input, scored, failure=failure))

    def summands(self, input: DeviceInput, plain: Update) -> Summands:
        """No server can see the update, so the device applies the limits and the clip itself."""
        said, job, manifest = plain.announcement, input.brief.job, input.brief.manifest
        baseline = input.invite.masking.baseline if input.invite.masking else None
        visible = {"examples": said.examples, "held_out": said.held_out, "norms": said.norms}
        scales: Scales | str = UNSCALED
        clip, peak = job.aggregate.clip, None
        if job.privacy:  # then even the norm is private, and the clip stands in for it
            clip = peak = job.privacy.safe_clip
            visible["norms"] = clip, 0, 0
        elif baseline:
            stats = said.stats._replace(losses=said.losses and _rough(*said.losses))
            scales = baseline.screen(stats, partial(manifest.trained_norm, input.model))
        if isinstance(scales, str):
            return Summands({}, visible, refused=scales)
        fixed, typical = (None, baseline) if clip == "auto" else (clip, None)
        factors = clip_factors(said.norms, scales, fixed, typical)
        delta = np.frombuffer(plain.data, "<f4")
        terms = dict(update_terms(manifest, delta, said.examples, factors, peak))
        return Summands(terms | dict(score_terms(said, job, final=False)), visible, scales)

    def _train(self, input: DeviceInput, weights: Weights, scored: Scored) -> Update:
        invite, brief = input.invite, input.brief
        private, manifest = brief.job.privacy is not None, brief.manifest
        result = self._trainer.train(brief, weights, input.task)
        examples, metrics = count_of(result.examples), {} if private else result.metrics
        self._evaluation.note_training(invite.job, examples, metrics)
        delta = manifest.delta(result.weights, input.model)
        norms = manifest.norms(delta)
        if not all(map(math.isfinite, norms)):
            raise DeviceError(
                "not_finite",
                "Training gave NaN or infinity. Lower the learning rate, or check the data.",
            )
        data, sent = self._compression.compress(brief, delta, input.task.seed)
        norms = norms if sent is delta else manifest.norms(sent)
        baseline = invite.masking.baseline if invite.masking else None
        limit = baseline.large if baseline else invite.large
        large = limit is not None and norms[0] > limit
        announcement = self._evaluation.announcement(
            input,
            scored,
            metrics,
            update=Blob.of(data),
            examples=min(examples, 1) if private else examples,
            norms=norms,
            losses=self._losses(input, result) if large else None,
        )
        return Update(announcement, data)

    def _losses(self, input: DeviceInput, result: Result) -> tuple[float, float] | None:
        """The loss before and after training, which shows that a large update is no fault."""
        brief, weights = input.brief, input.weights()
        try:
            with np.errstate(all="ignore"):
                if (before := self._trainer.own_loss(brief, weights, input.task)) is None:
                    return None
                for name, tensor in weights.items():
                    tensor[...] = result.weights[name]
                after = self._trainer.own_loss(brief, weights, input.task)
        except Exception:  # as a wild update may cause. It then goes by its size alone.
            return None
        return None if after is None else (before, after)


def _rough(before: float, after: float) -> tuple[float, float]:
    """The scale that follows from a loss is visible, and must not give the loss away."""
    rough = power_above(before)
    return rough, after * rough / before if before else after
