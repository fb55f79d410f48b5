"""Evaluation: the device scores a model on its held-out data."""

from fedbus_core import limits
from fedbus_core.errors import DeviceError
from fedbus_core.protocol.device import LARGEST_METRIC, Announcement
from fedbus_core.task import BY_EXAMPLES, Scores, Trainer
from fedbus_core.tensors.weights import Weights
from fedbus_edge_client.kinds.kind import DeviceInput, Update


class Evaluation:
    """The device's half of a round of scoring. Training scores its model through it too."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._examples = 1  # when it last trained

    def run(self, input: DeviceInput) -> Update:
        scores = self.checked(self.score(input, input.weights()))
        return Update(Announcement(job=input.invite.job, round=input.invite.round, scores=scores))

    def score(self, input: DeviceInput, weights: Weights) -> Scores:
        """Metrics take no noise, so under privacy there are none."""
        brief = input.brief
        return {} if brief.job.privacy else self._trainer.score(brief, weights, input.task)

    def note_examples(self, examples: int) -> None:
        self._examples = examples

    def checked(self, scores: Scores) -> Scores:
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
