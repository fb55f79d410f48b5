"""Boosted trees: devices return histograms, and the primary grows a level from their total."""

from collections.abc import Mapping

import numpy as np

from fedbus_core import limits
from fedbus_core.protocol.device import Announcement
from fedbus_core.secure.sums import Numbers
from fedbus_core.secure.terms import Layout
from fedbus_core.tensors.sketch import Precision
from fedbus_core.trees.forest import MOST_BYTES, Forest
from fedbus_core.trees.histograms import Integers
from fedbus_fl_server.aggregation.aggregate import Contribution, Encoded, Update
from fedbus_fl_server.aggregation.part_sums import PartSums
from fedbus_fl_server.aggregation.round_stats import RoundStats
from fedbus_fl_server.aggregation.scores import ScoreSums
from fedbus_fl_server.kinds.kind import JobChanges, RoundInput, RoundResult, Unmasked
from fedbus_fl_server.kinds.scoring import Scoring
from fedbus_fl_server.secure.pooled_scores import PooledScores
from fedbus_fl_server.trees.binning import Binning
from fedbus_fl_server.trees.growth import Growth

SCORE_BYTES = 16 * limits.KIB  # the most that a round's scores have under masks
NOTHING_TO_SPLIT = (
    "The job has stopped: trees have nothing to split on. Either no feature has two different "
    "values, or the fleet has too few examples to tell them apart. See `fedbus stats`."
)


class TreeSums:
    """The sum of a round's answers. A plain one is checked before it is added."""

    def __init__(self, step: Binning | Growth, parts: PartSums, scores: ScoreSums) -> None:
        self.parts, self.scores, self.size = parts, scores, parts.size
        self.examples = 0
        self._step = step

    def add_scores(self, device: str, announcement: Announcement) -> None:
        self.scores.add_scores(device, announcement)

    def add(self, contribution: Contribution, update: Update) -> str | None:
        alone, examples = PartSums(self._step.layout), contribution.announcement.examples
        if refusal := alone.add(contribution, update):
            return refusal
        if not self._step.could_be(_integers(alone.numbers()), examples):
            return "wrong_sums"
        self.parts.merge(Encoded(None, update[:]))
        self.examples += examples
        return None

    def merge(self, other: Encoded) -> None:
        examples, scores = other.head
        self.examples += examples
        self.scores.merge(Encoded(scores))
        self.parts.merge(other)

    def encode(self) -> Encoded:
        head = min(self.examples, 2**63 - 1), self.scores.encode().head
        return Encoded(head, self.parts.encode().body)

    def clear(self) -> None:
        self.parts.clear()


class Trees:
    """The server's half of a round of trees."""

    screened = False
    download: Precision | None = None

    def __init__(self, input: RoundInput) -> None:
        self._input, self._job = input, input.brief.job
        self._forest = forest = Forest.decode(input.weights)
        self._step = (Binning if forest.bins.rounds_left else Growth)(self._job, forest)
        self.update_size = sum(part.size for part in self._step.layout)

    def aggregate(self) -> TreeSums:
        return TreeSums(self._step, PartSums(self._step.layout), ScoreSums(self._job))

    def refusal(self, announcement: Announcement) -> str | None:
        if announcement.update is None or announcement.update.size != self.update_size:
            return "wrong_shape"
        return None if announcement.examples else "no_examples"

    def model_norm(self) -> float:
        return 0.0

    def masked_parts(self) -> tuple[Layout, int]:
        return (), self.update_size + SCORE_BYTES

    def unmasked(self, total: Unmasked, stats: RoundStats) -> TreeSums | None:
        layout = self._step.layout
        if not all(part.name in total.sums for part in layout) or not all(
            set(layout) <= set(parts) for parts in {answer.parts for answer in total.answers}
        ):
            return None
        numbers = {part.name: total.sums[part.name].values for part in layout}
        sums = TreeSums(self._step, PartSums(layout, numbers), PooledScores(self._job, total))
        sums.examples = sum(answer.examples for answer in total.answers)
        return sums if self._step.could_be(_integers(numbers), sums.examples) else None

    def finish(self, total: TreeSums, result: RoundResult) -> JobChanges:
        stats, changes, numbers = result.stats, JobChanges(result.job), total.parts.numbers()
        if stats.counts_twice():
            stats.refuse("device_at_two_sites", stats.updates)
        elif numbers and stats.updates >= result.opening.min_updates:
            examples = min(total.examples, 2**63 - 1)
            self._take(self._step.grown(_integers(numbers), examples), changes)
            changes.committed, changes.by_examples, changes.examples = True, True, examples
        if not changes.committed and result.job.secure:
            # The round's sum may have been unmasked, so the next must be over other rows.
            draw = self._forest.frontier.draw + 1
            self._keep(self._forest.revised(draw=draw, is_new=False), changes)
        if changes.job.phase != "stopped":
            is_scored = self._forest.frontier.is_new
            Scoring(self._input, total.scores, result).end_round(changes, is_scored=is_scored)
        return changes

    def _take(self, grown: bytes, changes: JobChanges) -> None:
        bins = self._keep(grown, changes).bins
        if not (bins.rounds_left or any(map(len, bins.edges)) or any(bins.has_gaps)):
            changes.set(phase="stopped", notice=NOTHING_TO_SPLIT, weights=self._input.job.weights)
        elif len(grown) > MOST_BYTES:
            changes.end(f"The job ended early: its trees have {MOST_BYTES // limits.MIB} MiB.")

    def _keep(self, data: bytes, changes: JobChanges) -> Forest:
        forest, job = Forest.decode(data), self._input.job
        # A job that [stop] has ended is extended from its best forest. The rounds after that one
        # have used up their samples.
        if used := job.round - job.final_round:
            data = forest.revised(draw=forest.frontier.draw + used)
        changes.set(weights=changes.attach(data), trees=forest.tree_count)
        return forest


def _integers(numbers: Mapping[str, Numbers]) -> dict[str, Integers]:
    return {name: own.astype(np.int64) for name, own in numbers.items()}
