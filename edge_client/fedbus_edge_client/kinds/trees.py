"""Boosted trees: the device scores the forest, and sums its gradients for the next level."""

from fedbus_core.blob import Blob
from fedbus_core.metrics.names import SKIPPED_ROWS
from fedbus_core.metrics.scored import Scored
from fedbus_core.secure.scores import LOSSES, score_terms
from fedbus_core.secure.sums import Sums, Term
from fedbus_core.trees.forest import Forest
from fedbus_edge_client.kinds.evaluation import Evaluation
from fedbus_edge_client.kinds.kind import DeviceInput, Summands
from fedbus_edge_client.round.update import Update
from fedbus_edge_client.trees.booster import Booster


class Trees:
    """The device's half of a round of trees."""

    def __init__(self, booster: Booster, evaluation: Evaluation) -> None:
        self._booster, self._evaluation = booster, evaluation
        self._terms: dict[str, Term] = {}  # of the last answer

    def run(self, input: DeviceInput) -> Update:
        brief, task, forest = input.brief, input.task, Forest.decode(input.model)
        data, layout, numbers = self._booster.sums(brief, forest, task)
        self._terms = {p.name: Term(numbers[p.name], p.width, wraps=True) for p in layout}
        sums = Sums()
        for part in layout:
            sums.put(part, self._terms[part.name], 1)
        # Two sums of the same scores would show a device that is in only one of them.
        is_new = forest.frontier.is_new
        scored = self._booster.score(brief, forest, task, data) if is_new else Scored(examples=None)
        skipped = {SKIPPED_ROWS: data.skipped_rows} if data.skipped_rows else {}
        self._evaluation.note_training(input.invite.job, len(data.train), skipped)
        update = sums.encode(layout)
        fields = {"update": Blob.of(update), "examples": len(data.train)}
        return Update(self._evaluation.announcement(input, scored, skipped, **fields), update)

    def summands(self, input: DeviceInput, plain: Update) -> Summands:
        said = plain.announcement
        scores = dict(score_terms(said, input.brief.job, final=False))
        scores.pop(LOSSES, None)  # only the limits on a network's updates need it
        return Summands(
            self._terms | scores, {"examples": said.examples, "held_out": said.held_out}
        )
