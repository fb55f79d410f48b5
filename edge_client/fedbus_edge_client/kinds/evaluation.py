"""Evaluation: the device scores a model on its held-out data."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import structlog

from fedbus_core import limits
from fedbus_core.blob import digest
from fedbus_core.errors import DeviceError
from fedbus_core.limits import LARGEST_METRIC
from fedbus_core.metrics.comparison import Side, compare
from fedbus_core.metrics.names import SKIPPED_ROWS, TRAIN, is_tallied, may_be_held_out
from fedbus_core.metrics.scored import BY_EXAMPLES, Scored, Scores
from fedbus_core.protocol.device import Announcement
from fedbus_core.secure.scores import score_terms
from fedbus_core.task import Trainer
from fedbus_core.tensors.weights import Weights
from fedbus_core.trees.forest import Forest
from fedbus_edge_client.kinds.kind import DeviceInput, Summands
from fedbus_edge_client.released_files import ReleasedFiles
from fedbus_edge_client.round.update import Update
from fedbus_edge_client.training.metrics import has_diverged
from fedbus_edge_client.trees.booster import Booster

# The keys of [data] that say how files are read and what is held out, whatever the model.
SAME_EXAMPLES = {"holdout", "max_examples", "missing", "decimal", "columns", "encoding", "table"}
SAME_EXAMPLES |= {"files", "target_mean", "target_std"}

log = structlog.get_logger()


class Evaluation:
    """The device's half of a round of scoring. Training scores its model through it too."""

    def __init__(self, trainer: Trainer, booster: Booster, files: ReleasedFiles | None) -> None:
        self._trainer, self._booster, self._files = trainer, booster, files
        self._examples: int | None = None  # when it last trained
        self._skipped: dict[str, Scores] = {}  # the rows that it left out then, under that job's id

    def run(self, input: DeviceInput) -> Update:
        weights = input.invite.weights.digest
        try:
            scored = self.score(input, input.weights())
            if scored.examples and has_diverged(scored):
                raise DeviceError("diverged", "The model's loss is not finite.")
        except Exception:
            if self._files and self._score_release(input):  # so the fault lies in the model
                self._files.note_unfit(input.brief.job.model.name, weights)
            raise
        released = self._score_release(input) if scored.scores else None
        compared = compare(*released, Side(scored, input.brief.job)) if released else ()
        fields = {"weights": weights, "comparisons": compared or None}
        return Update(self.announcement(input, scored, {}, **fields))

    def summands(self, input: DeviceInput, plain: Update) -> Summands:
        """The skipped rows are the same in every round, so they go only into this sum."""
        said = plain.announcement
        said = said.model_copy(update={"scores": self._skipped.get(said.job, {}) | said.scores})
        terms = dict(score_terms(said, input.brief.job, final=True))
        return Summands(terms, {"held_out": said.held_out, "weights": said.weights})

    def score(self, input: DeviceInput, weights: Weights) -> Scored:
        """No noise is added to metrics, so a private job gets none of them."""
        return Scored(examples=None) if input.brief.job.privacy else self._score(input, weights)

    def _score(self, input: DeviceInput, weights: Weights) -> Scored:
        if input.brief.job.trees:
            return self._booster.score(input.brief, Forest.decode(input.model), input.task)
        return self._trainer.score(input.brief, weights, input.task)

    def _score_release(self, input: DeviceInput) -> tuple[str, Side] | None:
        """The held release's digest, and its scores on the same data, by its own features."""
        job = input.brief.job
        held = self._files.held(job.model.name) if self._files and not input.invite.query else None
        if held is None or job.privacy or held[0].target != input.brief.target:
            return None
        brief, model = held
        data = brief.job.data.model_copy(update=job.data.model_dump(include=SAME_EXAMPLES))
        brief = brief.model_copy(update={"job": brief.job.model_copy(update={"data": data})})
        task = replace(input.task, config=brief.job.train.config(), data_settings=data)
        try:
            released = replace(input, brief=brief, model=model, task=task)
            before = self._score(released, released.weights())
            sound = before.scores and not has_diverged(before)
            return (digest(model), Side(before, brief.job)) if sound else None
        except Exception as error:  # such as an own trainer that has moved on to another network
            log.warning("cannot score the released model", device=task.device, cause=repr(error))
            return None

    def note_training(self, job: str, examples: int, metrics: Mapping[str, float]) -> None:
        skipped: Scores = {n: (value, 1.0) for n, value in metrics.items() if n == SKIPPED_ROWS}
        self._examples, self._skipped = examples, {job: checked(skipped)}

    def announcement(
        self,
        input: DeviceInput,
        scored: Scored,
        of_training: Mapping[str, float] = {},
        **fields: Any,
    ) -> Announcement:
        """Announces the part of `scored` that may leave the device, and the training metrics."""
        scores = dict(scored.scores)
        for name, value in of_training.items():
            taken = name in scores or (scored.tally and is_tallied(str(name)))
            scores[f"{TRAIN}{name}" if taken else name] = value, BY_EXAMPLES
        sound = checked(scores)
        plainly_named = tuple(n for n in sound if n not in scored.scores and may_be_held_out(n))
        # Where the held-out examples are unknown, they are most likely a share of the others.
        trained = 1.0 if self._examples is None else float(self._examples)
        unweighed = scores and scored.examples is None and self._examples is None
        return Announcement(
            job=input.invite.job,
            round=input.invite.round,
            scores={n: (v, trained if w == BY_EXAMPLES else w) for n, (v, w) in sound.items()},
            of_training=plainly_named or None,
            held_out=scored.examples,
            unweighed=True if unweighed else None,
            tally=scored.tally.encode() if scored.tally else None,
            **fields,
        )


def checked(scores: Scores) -> Scores:
    """A metric that is not finite is left out, as when nothing is held out."""
    if len(scores) > limits.METRICS:
        raise DeviceError("wrong_metrics", f"{len(scores)} metrics; the limit is {limits.METRICS}.")
    sound = {}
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
            sound[name] = number, weight
    return sound
