"""Evaluation: devices score a model and train nothing. A job's final scoring is one."""

from fedbus_core import limits
from fedbus_core.errors import FedbusError
from fedbus_core.job_state import FineTuning
from fedbus_core.metrics.names import RECALL
from fedbus_core.protocol.device import Announcement
from fedbus_core.release import Candidate
from fedbus_core.secure.scores import FINAL_BYTES
from fedbus_core.secure.terms import Layout
from fedbus_core.settings.job import Job
from fedbus_core.tensors.sketch import Precision
from fedbus_core.trees.forest import Forest
from fedbus_fl_server.aggregation.aggregate import Contribution, Encoded, Update
from fedbus_fl_server.aggregation.breakdown import BreakdownSums
from fedbus_fl_server.aggregation.comparisons import Comparisons
from fedbus_fl_server.aggregation.round_stats import RoundStats
from fedbus_fl_server.aggregation.scores import ScoreSums
from fedbus_fl_server.kinds.breakdown import keep_breakdown
from fedbus_fl_server.kinds.gate import Evidence, Gate, HeldBack
from fedbus_fl_server.kinds.kind import JobChanges, RoundInput, RoundResult, Unmasked
from fedbus_fl_server.kinds.scoring import Model, Scoring
from fedbus_fl_server.secure.pooled_comparisons import PooledComparisons
from fedbus_fl_server.secure.pooled_scores import PooledScores

MOST_IMPORTANCES = 20  # since every state message carries them


class EvaluationSums:
    """The devices' scores of a model, and their comparisons of it with their releases."""

    size = 0

    def __init__(
        self, job: Job, scores: ScoreSums, comparisons: Comparisons, site: str = ""
    ) -> None:
        self.scores, self.comparisons, self._job = scores, comparisons, job
        self.breakdown, self._site = BreakdownSums(job), site

    def add_scores(self, device: str, announcement: Announcement) -> None:
        self.scores.add_scores(device, announcement)

    def add(self, contribution: Contribution, update: Update = b"") -> None:
        self.breakdown.add(contribution.device, contribution.tags, contribution.announcement)
        if (compared := contribution.announcement.comparisons) and not self._job.privacy:
            self.comparisons.add(contribution.device, compared)

    def merge(self, other: Encoded) -> None:
        scores, comparisons, site, breakdown = other.head
        self.breakdown.merge(breakdown)
        self.breakdown.add_site(site, Encoded(scores))
        self.scores.merge(Encoded(scores))
        self.comparisons.merge(comparisons)

    def encode(self) -> Encoded:
        scores, comparisons = self.scores.encode().head, self.comparisons.encode()
        return Encoded((scores, comparisons, self._site, self.breakdown.encode()))

    def clear(self) -> None:
        pass


class Evaluation:
    """The server's half of a round of scoring."""

    update_size = 0
    screened = False
    download: Precision | None = None

    def __init__(self, input: RoundInput) -> None:
        self._input = input

    def aggregate(self) -> EvaluationSums:
        job = self._input.brief.job
        return EvaluationSums(job, ScoreSums(job), Comparisons(), self._input.host.site)

    def masked_parts(self) -> tuple[Layout, int]:
        return (), 0 if self._input.brief.job.privacy else FINAL_BYTES

    def unmasked(self, total: Unmasked, stats: RoundStats) -> EvaluationSums:
        job = self._input.brief.job
        scores = PooledScores(job, total)
        return EvaluationSums(job, scores, PooledComparisons(total, scores, job))

    def refusal(self, announcement: Announcement) -> str | None:
        return None

    def model_norm(self) -> float:
        return 0.0

    def finish(self, sums: EvaluationSums, result: RoundResult) -> JobChanges:
        job, input, settings, total = result.job, self._input, self._input.brief.job, sums.scores
        changes, scoring = JobChanges(job), Scoring(input, total, result, limits.MATRIX_CLASSES)
        tested = scoring.test(Model(job.round, job.weights), input.weights)
        chosen = job.best is not None and job.best.weights == job.weights
        if settings.stop and not (chosen or job.is_query):
            scoring.keep_best(settings.stop, changes)
        scoring.report(changes)
        if chosen:  # what was amiss when it was chosen still holds
            warnings = (*job.score_warnings, *changes.job.score_warnings)
            changes.set(score_warnings=tuple(dict.fromkeys(warnings)))
        best = changes.job.best
        if best and best.weights != job.weights:  # the job ends on that one, so it is scored next
            changes.set(weights=best.weights)
            return changes
        changes.set(
            phase="finished",
            scores=(best.scores if best else {}) | scoring.metrics,
            confusion=None if settings.privacy else total.confusion(),
            test_confusion=tested.tally.confusion(settings) if tested and tested.tally else None,
        )
        if settings.trees:
            importances = input.brief.importances(input.weights).items()
            trees = Forest.decode(input.weights).tree_count  # fewer, if it ends on its best
            changes.set(trees=trees, importances=dict(list(importances)[:MOST_IMPORTANCES]))
        if not settings.privacy:
            keep_breakdown(settings, total, sums.breakdown, result, changes)
        if settings.release.when != "never" and not job.is_query:
            metrics = total.metrics() | (tested.metrics(settings) if tested else {})
            classes = {n.removeprefix(RECALL) for n in metrics if n.startswith(RECALL)}
            evidence = Evidence(sums.comparisons, total.scorers, tested, classes, total.dominated)
            self._release(changes, result, evidence, total.examples)
        if settings.personal and total.scorers and not (settings.privacy or job.is_query):
            fine_tuning = FineTuning(epochs=settings.personal.epochs, scorers=total.scorers)
            changes.set(phase="scoring", fine_tuning=fine_tuning)
        return changes

    def _release(
        self, changes: JobChanges, result: RoundResult, evidence: Evidence, examples: int
    ) -> None:
        job = changes.job
        candidate = Candidate.of(job, job.final_round, job.weights, job.scores, examples)
        decision = Gate(candidate, self._input, result, evidence).decide()
        if isinstance(decision, HeldBack):
            changes.set(held_back=decision.reason)
            return
        try:
            stamp = result.opening.stamp
            changes.releases = result.base.releasing(candidate, decision, result.record_id, stamp)
        except FedbusError as error:
            changes.set(held_back=str(error).rstrip("."))
