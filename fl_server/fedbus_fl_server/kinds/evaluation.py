"""Evaluation: devices score a model and train nothing. A job's final scoring is one."""

from fedbus_core.job_state import Best
from fedbus_core.protocol.device import Announcement
from fedbus_core.release import Release
from fedbus_core.tensors.sketch import Precision
from fedbus_fl_server.aggregation import early_stopping
from fedbus_fl_server.aggregation.scores import ScoreSums
from fedbus_fl_server.kinds.kind import JobChanges, RoundInput, RoundResult


class Evaluation:
    """The server's half of a round of scoring."""

    update_size = 0
    screened = False
    download: Precision | None = None

    def __init__(self, input: RoundInput) -> None:
        self._input = input

    def aggregate(self) -> ScoreSums:
        return ScoreSums()

    def refusal(self, announcement: Announcement) -> str | None:
        return None

    def finish(self, total: ScoreSums, result: RoundResult) -> JobChanges:
        job, brief, evaluate = result.job, self._input.brief, self._input.host.evaluate
        scores = {} if brief.job.privacy else total.metrics()
        scores |= evaluate(brief, self._input.weights) if evaluate else {}
        final = Best(round=job.round, weights=job.weights, scores=scores)
        if stop := brief.job.stop:
            final = early_stopping.best_of(stop, job.best, job.round, job.weights, scores) or final
        changes = JobChanges(job)
        changes.set(phase="finished", weights=final.weights, scores=final.scores)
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
