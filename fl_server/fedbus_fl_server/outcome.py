"""What a merged aggregate makes of the job: the new model, its line of history, the next record."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from fedbus_core.blob import Blob, Buffer
from fedbus_core.brief import Brief
from fedbus_core.messages.control import Opening, Summary, Thresholds
from fedbus_core.record import JobState, Measures, Record, Release
from fedbus_core.screening import Typical, unpack_claims
from fedbus_fl_server import arithmetic
from fedbus_fl_server.tally import Tally

Judge = Callable[[Brief, Buffer], Mapping[str, float]]  # metrics of a model, on a server's own data


@dataclass(frozen=True, slots=True)
class Closing:
    """How the round ran."""

    base: Record
    job: JobState
    opening: Opening
    thresholds: Thresholds
    primary: str
    voters: tuple[str, ...]
    record_id: str
    seconds: float


def release_final_model(closing: Closing, tally: Tally) -> Record:
    job, scores = closing.job, tally.metrics()
    release = Release(
        edition=closing.base.next_edition,
        job=job.id,
        round=job.round,
        brief=job.brief,
        weights=job.weights,
        scores=scores,
    )
    finished = job.model_copy(update={"phase": "finished", "scores": scores})
    return closing.base.child(closing.record_id, closing.voters, job=finished, released=release)


def new_weights(
    closing: Closing, tally: Tally, total: Buffer | None, brief: Brief, weights: Buffer
) -> Buffer | None:
    """None if the round is skipped."""
    if total is None or tally.updates < closing.opening.min_updates:
        return None
    if tally.counts_twice():
        tally.refuse("two_sites_on_one_broker", tally.updates)
        return None
    new = arithmetic.finish(brief.manifest, weights, total, tally.examples)
    if new is None:
        tally.refuse("overflow", tally.updates)
    return new


def summarise(
    closing: Closing, tally: Tally, new: Blob | None, metrics: Mapping[str, float], time: float
) -> Summary:
    return Summary(
        job=closing.job.id,
        round=closing.opening.number,
        outcome="committed" if new else "skipped",
        closed_by="timer" if tally.timed_out else "count",
        requests=tally.requests,
        updates=tally.updates,
        examples=min(tally.examples, 2**63 - 1),
        servers=dict(sorted(tally.servers.items())),
        primary=closing.primary,
        thresholds=closing.thresholds,
        seconds=round(closing.seconds, 4),
        time=round(time, 4),
        bytes_up=tally.bytes_up,
        bytes_down=tally.bytes_down,
        refused=tally.refused,
        scaled=tally.scaled,
        faults=tally.faults,
        digest=(new or closing.job.weights).digest,
        metrics=tally.metrics() | dict(metrics),
    )


def next_record(
    closing: Closing, tally: Tally, new: Blob | None, line: str, history: Blob
) -> Record:
    job, opening = closing.job, closing.opening
    before, claims = job.measures, unpack_claims(tally.claims)
    # A round that few devices reached says too little of what is typical.
    typical = before.typical if before else None
    if claims and len(claims) >= opening.min_updates:
        typical = Typical.of(claims)
    measures = Measures(
        connected=opening.connected,
        requests=tally.requests,
        bytes=tally.bytes_up + tally.bytes_down,
        slowest=round(tally.slowest, 3),
        timer=closing.thresholds.seconds,
        timed_out=tally.timed_out,
        skips=0 if new else 1 + (before.skips if before else 0),
        most_wanted=max(opening.wanted, before.most_wanted if before else 0),
        typical=typical,
    )
    committed = job.committed + (new is not None)
    changes = {
        "phase": "running" if committed < job.rounds else "scoring",
        "round": opening.number,
        "committed": committed,
        "weights": new or job.weights,
        "history": history,
        "line": line,
        "measures": measures,
    }
    return closing.base.child(closing.record_id, closing.voters, job=job.model_copy(update=changes))
