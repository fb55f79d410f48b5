"""The primary's last step in a round: from the merged aggregate to the next record. Run as work."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from fedbus_core.blob import Blob, Buffer
from fedbus_core.brief import Brief
from fedbus_core.consensus.record import Record
from fedbus_core.job_state import Best, Budget
from fedbus_core.release import Release
from fedbus_fl_server.aggregation import arithmetic, early_stopping, privacy
from fedbus_fl_server.aggregation.aggregators import Method
from fedbus_fl_server.aggregation.optimisers import Numbers, Optimiser
from fedbus_fl_server.aggregation.participation_counts import ParticipationCounts, entries
from fedbus_fl_server.aggregation.privacy import Entropy
from fedbus_fl_server.aggregation.staleness import StaleUpdateBuffer
from fedbus_fl_server.checkpoints.history import HistoryFile
from fedbus_fl_server.round.result import RoundResult

Evaluator = Callable[
    [Brief, Buffer], Mapping[str, float]
]  # metrics of a model, on a server's own data


@dataclass(slots=True)
class JobChanges:
    """The changes to the job's state, and the new blobs that they name."""

    changes: dict[str, object] = field(default_factory=dict)
    blobs: dict[str, Buffer] = field(default_factory=dict)

    def attach(self, section: str, data: Buffer) -> Blob:
        blob = self.changes[section] = Blob.of(data)
        self.blobs[blob.digest] = data
        return blob

    def end(self, reason: str) -> None:
        self.changes |= {"phase": "scoring", "notice": reason}


@dataclass(frozen=True, slots=True)
class Primary:
    judge: Evaluator | None
    clock: Callable[[], float]  # Unix time, for the history
    entropy: Entropy

    def propose(
        self, closing: RoundResult, sums: Numbers | None, history: HistoryFile
    ) -> tuple[Record, dict[str, Buffer]]:
        if closing.opening.duty == "score":
            return self._release(closing), {}
        job, settings, draft = closing.job, closing.brief.job, JobChanges()
        budget = job.budget
        if settings.privacy and budget is None:
            budget = privacy.plan_budget(settings.privacy, job.rounds, closing.opening)
        if budget and closing.opening.wanted > budget.divisor:  # known before anyone reports
            budget = budget.model_copy(update={"divisor": closing.opening.wanted})
        new = self._move_model(closing, sums, budget, draft)
        ledger = ParticipationCounts(closing.read(job.ledger) or b"")
        if new and (settings.privacy or settings.round.max_staleness):
            ledger = ParticipationCounts(data := ledger.after(entries(closing.tally.devices)))
            draft.attach("ledger", data)
        epsilon = None
        if settings.privacy and budget:
            most = int(ledger.counts.max(initial=0))
            epsilon = round(privacy.epsilon(most, budget.noise, settings.privacy.delta), 4)
            if new:
                _spend(closing, budget, ledger, draft)
        line = closing.summary(new, self._score(closing, new, draft), epsilon, self.clock())
        text = line.encode().decode() + "\n"
        committed = job.committed + (new is not None)
        if committed >= job.rounds:
            draft.changes |= {"phase": "scoring", "notice": None}
        draft.changes |= {
            "round": closing.opening.number,
            "committed": committed,
            "history": history.extended(text),
            "line": text,
            "measures": closing.measures(new is not None),
        }
        return closing.record(draft.changes), draft.blobs

    def _move_model(
        self, closing: RoundResult, sums: Numbers | None, budget: Budget | None, draft: JobChanges
    ) -> Blob | None:
        """None if the round is skipped."""
        tally, job, brief = closing.tally, closing.job, closing.brief
        if sums is None or tally.updates < closing.opening.min_updates:
            return None
        if tally.counts_twice():
            tally.refuse("device_at_two_sites", tally.updates)
            return None
        pool = None
        update = Method(brief.job).combine(
            brief.manifest, sums, tally.weights, budget, self.entropy
        )
        if brief.job.round.fair_share:
            pool = StaleUpdateBuffer(closing.read(job.pool), sums, tally.weights)
            update = pool.update
        optimiser = Optimiser(
            brief.job.aggregate, brief.manifest.count, closing.read(job.optimiser)
        )
        new = arithmetic.apply(brief.manifest, closing.blobs[job.weights.digest], update, optimiser)
        if new is None:
            tally.refuse("overflow", tally.updates)
            return None
        if (state := optimiser.state()) is not None:
            draft.attach("optimiser", state)
        if pool:
            draft.attach("pool", pool.state())
        return draft.attach("weights", new)

    def _score(self, closing: RoundResult, new: Blob | None, draft: JobChanges) -> dict[str, float]:
        """The round's metrics. Devices scored the model before it, and the judge the one after."""
        job, settings = closing.job, closing.brief.job
        # Under privacy, nothing that follows from an uncommitted draw of noise may be published.
        if new and not settings.privacy:
            judged = closing.opening.number, new, self._judge(closing, draft.blobs[new.digest])
        else:
            judged = job.round, job.weights, self._judge(closing, closing.blobs[job.weights.digest])
        scored = job.round, job.weights, closing.tally.metrics()
        metrics = scored[2] | judged[2]
        if new and (stop := settings.stop):
            round, weights, _ = judged if stop.metric in judged[2] else scored
            best = draft.changes["best"] = early_stopping.best_of(
                stop, job.best, round, weights, metrics
            )
            if reason := early_stopping.reason_to_stop(stop, best, job.past_target):
                draft.end(reason)
            elif "notice" not in draft.changes:
                known = ", ".join(list(metrics)[:8]) or "none"
                lacking = f"No round has the [stop] metric {stop.metric!r}. There are: {known}."
                draft.changes["notice"] = None if best else lacking
        return metrics

    def _judge(self, closing: RoundResult, weights: Buffer) -> dict[str, float]:
        metrics = self.judge(closing.brief, weights) if self.judge else {}
        return {name: value for name, value in metrics.items() if math.isfinite(value)}

    def _release(self, closing: RoundResult) -> Record:
        job, stop = closing.job, closing.brief.job.stop
        scores = closing.tally.metrics() | self._judge(closing, closing.blobs[job.weights.digest])
        final = Best(round=job.round, weights=job.weights, scores=scores)
        if stop:
            final = early_stopping.best_of(stop, job.best, job.round, job.weights, scores) or final
        release = Release(
            edition=closing.base.next_edition(closing.record_id),
            job=job.id,
            round=final.round,
            brief=job.brief,
            weights=final.weights,
            scores=final.scores,
            tags=job.settings.tags,
        )
        changes = {"phase": "finished", "weights": final.weights, "scores": final.scores}
        return closing.record(changes, released=release)


def _spend(
    closing: RoundResult, budget: Budget, ledger: ParticipationCounts, draft: JobChanges
) -> None:
    fleet = max(budget.fleet, len(ledger))
    draft.changes["budget"] = budget.model_copy(update={"fleet": fleet})
    left = fleet - int((ledger.counts >= budget.participations).sum())
    if left < closing.opening.min_updates:
        draft.end(f"The job ended early: only {left} devices have privacy budget left.")
