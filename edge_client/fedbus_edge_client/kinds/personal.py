"""A job's last step under [personal]: the device fine-tunes the final model, and reports scores."""

import math

import numpy as np

from fedbus_core.job_state import PERSONAL
from fedbus_core.metrics.scored import Scored
from fedbus_core.secure.scores import SKIPPED_ROWS, SPREAD, score_terms
from fedbus_core.secure.sums import Term
from fedbus_core.secure.terms import CHANGED
from fedbus_edge_client.kinds.evaluation import Evaluation
from fedbus_edge_client.kinds.kind import DeviceInput, Summands
from fedbus_edge_client.personal.choice import cross_fitted
from fedbus_edge_client.personal.fine_tuner import FineTuner
from fedbus_edge_client.round.update import Update


class PersonalScoring:
    """The device's half. Only scores leave."""

    def __init__(self, tuner: FineTuner, evaluation: Evaluation) -> None:
        self._tuner, self._evaluation = tuner, evaluation
        self._differs = False  # whether its last personal scores differed from the shared ones

    def run(self, input: DeviceInput) -> Update:
        job, invite = input.brief.job, input.invite
        scored = None
        if job.personal and not job.privacy:  # no noise is added to metrics
            tuned = self._tuner.run(invite.job, input.brief, input.model)
            scored = cross_fitted(tuned.copy, tuned.shared, job)
            self._differs = scored is not None and not _alike(scored, tuned.shared)
        fields = {"weights": invite.weights.digest, "duty": PERSONAL}
        return Update(self._evaluation.announcement(input, scored or Scored(), {}, **fields))

    def summands(self, input: DeviceInput, plain: Update) -> Summands:
        """The parts have the names of the final scoring's.

        A device that keeps the shared model has the same values in both. Under the same names the
        primary sees that, and unmasks no sum that differs from the first by a few devices. One
        whose values differ says so, since the difference of the sums is the gain of those alone.
        """
        said = plain.announcement
        terms = {
            name: term
            for name, term in score_terms(said, input.brief.job, final=True)
            if name != SKIPPED_ROWS and not name.startswith(SPREAD)
        }
        if terms and self._differs:
            terms[CHANGED.name] = Term(np.ones(1), CHANGED.width)
        return Summands(terms, said.model_dump(include={"held_out", "weights", "duty"}))


def _alike(personal: Scored, shared: Scored) -> bool:
    """Whether they are equal but for rounding: the personal scores are added up from folds."""
    pairs = ((value, shared.scores[name][0]) for name, (value, _) in personal.scores.items())
    return all(math.isclose(*pair, rel_tol=1e-6) for pair in pairs)
