"""What the primary knows of a round when it is over, and the line of history that this makes."""

from collections.abc import Mapping
from dataclasses import dataclass

from fedbus_core.blob import Blob, Buffer
from fedbus_core.brief import Brief
from fedbus_core.consensus.record import Record
from fedbus_core.job_state import JobState, PreviousRound
from fedbus_core.protocol.control import OpenRound, Summary, Thresholds
from fedbus_core.screening import Baseline, unpack_claims
from fedbus_fl_server.aggregation.round_stats import RoundStats


@dataclass(frozen=True, slots=True)
class RoundResult:
    base: Record
    job: JobState
    brief: Brief
    blobs: Mapping[str, Buffer]  # those that the base names
    opening: OpenRound
    thresholds: Thresholds
    primary: str
    voters: tuple[str, ...]
    record_id: str
    first_trigger: float
    seconds: float
    tally: RoundStats  # of all servers

    def read(self, blob: Blob | None) -> Buffer | None:
        return self.blobs[blob.digest] if blob else None

    def record(self, changes: Mapping[str, object], **others: object) -> Record:
        job = self.job.model_copy(update=changes)
        return self.base.child(self.record_id, self.voters, job=job, **others)

    def summary(
        self, new: Blob | None, metrics: Mapping[str, float], epsilon: float | None, time: float
    ) -> Summary:
        tally = self.tally
        return Summary(
            job=self.job.id,
            round=self.opening.number,
            outcome="committed" if new else "skipped",
            closed_by="timer" if tally.timed_out else "count",
            requests=tally.requests,
            updates=tally.updates,
            late=tally.late,
            examples=min(tally.examples, 2**63 - 1),
            servers=dict(sorted(tally.servers.items())),
            primary=self.primary,
            thresholds=self.thresholds,
            first_trigger=round(self.first_trigger, 4),
            seconds=round(self.seconds, 4),
            time=round(time, 4),
            bytes_up=tally.bytes_up,
            bytes_down=tally.bytes_down,
            refused=tally.refused,
            scaled=tally.scaled,
            faults=tally.faults,
            digest=(new or self.job.weights).digest,
            metrics=dict(metrics),
            epsilon=epsilon,
        )

    def measures(self, committed: bool) -> PreviousRound:
        tally, before, claims = self.tally, self.job.measures, unpack_claims(self.tally.claims)
        # A round that few devices reached says too little of what is typical.
        typical = before.typical if before else None
        if claims and len(claims) >= self.opening.min_updates:
            typical = Baseline.of(claims).after(typical)
        return PreviousRound(
            connected=self.opening.connected,
            requests=tally.requests,
            bytes=tally.bytes_up + tally.bytes_down,
            slowest=round(tally.slowest, 3),
            timer=self.thresholds.seconds,
            timed_out=tally.timed_out,
            skips=0 if committed else 1 + (before.skips if before else 0),
            most_wanted=max(self.opening.wanted, before.most_wanted if before else 0),
            typical=typical,
        )
