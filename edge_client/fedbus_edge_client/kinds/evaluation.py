"""Evaluation: the device scores a model on its held-out data."""

from collections.abc import Mapping
from typing import Any

from fedbus_core import limits
from fedbus_core.errors import DeviceError
from fedbus_core.metrics.names import TRAIN, is_tallied
from fedbus_core.metrics.scored import BY_EXAMPLES, LARGEST_METRIC, Scored, Scores
from fedbus_core.protocol.device import Announcement
from fedbus_core.task import Trainer
from fedbus_core.tensors.weights import Weights
from fedbus_edge_client.kinds.kind import DeviceInput, Update


class Evaluation:
    """The device's half of a round of scoring. Training scores its model through it too."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._examples: int | None = None  # when it last trained

    def run(self, input: DeviceInput) -> Update:
        return Update(self.announcement(input, self.score(input, input.weights())))

    def score(self, input: DeviceInput, weights: Weights) -> Scored:
        """Metrics take no noise, so under privacy there are none."""
        if input.brief.job.privacy:
            return Scored(examples=None)
        return self._trainer.score(input.brief, weights, input.task)

    def note_examples(self, examples: int) -> None:
        self._examples = examples

    def announcement(
        self,
        input: DeviceInput,
        scored: Scored,
        of_training: Mapping[str, float] = {},
        **fields: Any,
    ) -> Announcement:
        """With the part of `scored` that may leave the device, and the metrics of its training."""
        scores = dict(scored.scores)
        for name, value in of_training.items():
            taken = name in scores or (scored.tally and is_tallied(str(name)))
            scores[f"{TRAIN}{name}" if taken else name] = value, BY_EXAMPLES
        # Where the held-out examples are unknown, they are most likely a share of the others.
        trained = 1.0 if self._examples is None else float(self._examples)
        unweighed = scores and scored.examples is None and self._examples is None
        return Announcement(
            job=input.invite.job,
            round=input.invite.round,
            scores={
                n: (v, trained if w == BY_EXAMPLES else w) for n, (v, w) in checked(scores).items()
            },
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
