"""Evaluation: devices score a model and train nothing. A job's final scoring is one."""

from fedbus_core import limits
from fedbus_core.job_state import Best
from fedbus_core.protocol.device import Announcement
from fedbus_core.release import Release
from fedbus_core.tensors.sketch import Precision
from fedbus_fl_server.aggregation.scores import ScoreSums
from fedbus_fl_server.kinds.kind import JobChanges, RoundInput, RoundResult
from fedbus_fl_server.kinds.scoring import Model, Scoring


class Evaluation:
    """The server's half of a round of scoring."""

    update_size = 0
    screened = False
    download: Precision | None = None

    def __init__(self, input: RoundInput) -> None:
        self._input = input

    def aggregate(self) -> ScoreSums:
        return ScoreSums(self._input.brief.job)

    def refusal(self, announcement: Announcement) -> str | None:
        return None

    def finish(self, total: ScoreSums, result: RoundResult) -> JobChanges:
        job, input, settings = result.job, self._input, self._input.brief.job
        changes, scoring = JobChanges(job), Scoring(input, total, result, limits.MATRIX_CLASSES)
        tested = scoring.test(Model(job.round, job.weights), input.weights)
        final = Best(round=job.round, weights=job.weights, scores=scoring.metrics)
        confusion = None if settings.privacy else total.confusion()
        if settings.stop:
            scoring.keep_best(settings.stop, changes)
        if (best := changes.job.best) and best.weights != job.weights:
            tested = scoring.test(Model(best.round, best.weights), input.blobs[best.weights.digest])
            scores = best.scores | scoring.metrics_of(best.weights)
            final, confusion = best.model_copy(update={"scores": scores}), scoring.details.confusion
        scoring.report(changes)
        changes.set(
            phase="finished",
            weights=final.weights,
            scores=final.scores,
            confusion=confusion,
            test_confusion=tested.tally.confusion(settings) if tested and tested.tally else None,
        )
        changes.release = Release(
            edition=result.base.next_edition(result.record_id),
            job=job.id,
            round=final.round,
            brief=job.brief,
            weights=final.weights,
            scores=final.scores,
            tags=job.settings.tags,
        )
        return changes
