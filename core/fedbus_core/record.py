"""The commit record: what the fleet agrees on. With the blobs that it names, it is a checkpoint."""

from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from fedbus_core import limits
from fedbus_core.blob import Blob
from fedbus_core.job import RoundSettings
from fedbus_core.screening import Typical
from fedbus_core.values import Amount, Count, Id, Value

Phase = Literal["running", "scoring", "paused", "finished", "stopped"]
MetricName = Annotated[str, Field(min_length=1, max_length=limits.METRIC_NAME_LENGTH)]
Metrics = dict[MetricName, float]

NO_HISTORY = Blob.of(b"")


class Measures(Value):
    """What the next round's thresholds and limits follow."""

    connected: Count
    requests: Count
    bytes: Count
    slowest: Amount  # seconds from a request to its report, late reports included
    timer: Amount  # the second threshold
    timed_out: bool
    skips: Count  # rounds skipped in a row
    most_wanted: Count
    typical: Typical | None = None


class Budget(Value):
    """What each device may spend of its privacy."""

    participations: Count
    noise: Amount  # the standard deviation, in units of the clip
    divisor: Count
    fleet: Count


class Best(Value):
    round: Count
    weights: Blob
    scores: Metrics
    unbeaten: Count = 0  # rounds since


class JobState(Value):
    id: Id
    name: str
    rounds: Count
    seed: Count
    settings: RoundSettings
    brief: Blob
    weights: Blob
    initial: Blob  # the weights of round 0
    previous: Blob | None = None  # the last `JobState` of the job before this one, as JSON
    fleet_size: Count | None = None  # where the submitter knows it, nothing needs to settle
    phase: Phase = "running"
    resumes: Phase = "running"  # the phase that was paused
    past_target: bool = False  # it was given more rounds after it had met its [stop] target
    round: Count = 0  # the last number used up
    committed: Count = 0  # rounds that count toward `rounds`
    history: Blob = NO_HISTORY
    line: str = ""  # the history's last line, as text, so that every server appends the same bytes
    measures: Measures | None = None
    optimiser: Blob | None = None
    ledger: Blob | None = None
    pool: Blob | None = None  # of late updates
    budget: Budget | None = None
    best: Best | None = None
    notice: str | None = None  # for the operator, such as why the job ended early
    scores: Metrics = Field(default_factory=dict)  # of the final model

    @property
    def history_name(self) -> str:
        return f"history-{self.id}.jsonl"

    @property
    def skips(self) -> int:
        """Rounds since the model last changed. An update from one of them is as good as new."""
        return self.measures.skips if self.measures else 0

    @property
    def active(self) -> bool:
        return self.phase in ("running", "scoring")

    @property
    def over(self) -> bool:
        return self.phase in ("finished", "stopped")


class RoundOf(NamedTuple):
    job: Id
    round: Count


class Edition(NamedTuple):
    """Orders releases, so that a stale server never takes a device's model back."""

    lineage: Id
    era: Count
    serial: Count
    record: Id

    def follows(self, other: "Edition | None") -> bool:
        return other is None or self.lineage != other.lineage or self > other


class Release(Value):
    edition: Edition
    job: Id
    round: Count
    brief: Blob
    weights: Blob
    scores: Metrics = Field(default_factory=dict)
    tags: tuple[Id, ...] = ()  # it is for devices with all of these


class Record(Value):
    id: Id
    parent: Id | None = None
    # Records of one fleet share a lineage, drawn at the first submit. Recovery may join several.
    lineages: Annotated[tuple[Id, ...], Field(min_length=1)]
    era: tuple[Count, Id] = (0, "0")  # recovery begins a new one, which outranks all before it
    serial: Count = 0
    voters: tuple[str, ...]
    command: Id | None = None  # the last operator's command that was carried out
    job: JobState | None = None
    released: Release | None = None
    revoked: Blob | None = None  # ids of devices that no longer count, one on each line

    @property
    def position(self) -> tuple[tuple[int, str], int]:
        return self.era, self.serial

    def next_edition(self, id: str) -> Edition:
        return Edition(self.lineages[0], self.era[0], self.serial + 1, id)

    def related(self, other: "Record | None") -> bool:
        return other is None or not set(self.lineages).isdisjoint(other.lineages)

    def supersedes(self, other: "Record | None") -> bool:
        return other is None or (self.position > other.position and self.related(other))

    def child(self, id: str, voters: tuple[str, ...], **changes: object) -> "Record":
        place = {"id": id, "parent": self.id, "serial": self.serial + 1, "voters": voters}
        return self.model_copy(update=place | changes)

    def routine_after(self, other: "Record | None") -> bool:
        """Whether another proposal will follow at once, and put this commit on disk with it."""
        same_voters = other is not None and self.voters == other.voters
        return same_voters and self.job is not None and self.job.active

    def blobs(self) -> list[Blob]:
        """All that a server must hold for this record, besides the history."""
        job = self.job
        best = job.best.weights if job and job.best else None
        sections = (job.optimiser, job.ledger, job.pool, best, job.previous) if job else ()
        return [*self.models(), *(blob for blob in (*sections, self.revoked) if blob)]

    def models(self) -> list[Blob]:
        """Of those, what a device may fetch."""
        parts = (self.job, self.released)
        return [blob for part in parts if part for blob in (part.brief, part.weights)]
