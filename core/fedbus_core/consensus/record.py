"""The commit record: what the fleet agrees on. With the blobs that it names, it is a checkpoint."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field
from pydantic_core import CoreSchema, core_schema

from fedbus_core import limits
from fedbus_core.audit import Act
from fedbus_core.blob import Blob
from fedbus_core.errors import FedbusError
from fedbus_core.job_state import JobState
from fedbus_core.protocol.topics import Peer
from fedbus_core.release import Candidate, Edition, Grounds, Release, Releases, with_release
from fedbus_core.values import Count, Id, ModelName, Value


class VoterId(str):
    """A daemon with one state folder, as "role:id:disk". An emptied folder makes a new voter."""

    @classmethod
    def of(cls, daemon: Peer, disk: str) -> Self:
        return cls(f"{daemon.role}:{daemon.id}:{disk}")

    @property
    def is_server(self) -> bool:
        return self.startswith("server:")

    @property
    def id(self) -> str:
        return self.split(":")[1]

    @property
    def name(self) -> str:
        return Peer("server" if self.is_server else "coordinator", self.id).name

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> CoreSchema:
        pattern = f"^(server|coordinator):{limits.ID_PATTERN}:{limits.ID_PATTERN}$"
        text = core_schema.str_schema(pattern=pattern)
        return core_schema.no_info_after_validator_function(cls, text)


Voters = tuple[VoterId, ...]


class PastRun(NamedTuple):
    """A run that has ended, and stays in the archive for as long as the record lists it."""

    model: ModelName
    serial: Count
    state: Blob  # its `JobState`, as JSON


class Record(Value):
    """One step of the fleet's history. Each names its parent, and who votes on its child."""

    id: Id
    parent: Id | None = None
    # Records of one fleet share a lineage, drawn at the first submit. Recovery may join several.
    lineages: Annotated[tuple[Id, ...], Field(min_length=1)]
    era: tuple[Count, Id] = (0, "0")  # recovery begins a new one, which outranks all before it
    serial: Count = 0
    voters: Voters
    command: Id | None = None  # the last operator's command that was carried out
    job: JobState | None = None  # whose turn it is, or was last
    others: tuple[JobState, ...] = ()  # those that wait for theirs, and a few that have ended
    archive: Blob | None = None  # the last `JobState` that was put there, as JSON
    runs: tuple[PastRun, ...] = ()  # of jobs that repeat, the newest first. They are in no chain.
    acts: tuple[Act, ...] = ()  # the newest of the audit trail
    audit: Blob | None = None  # the last `AuditPage` in the archive, as JSON
    releases: Releases = ()
    revoked: Blob | None = None  # see `fedbus_core.revoked`

    @property
    def position(self) -> tuple[tuple[int, str], int]:
        return self.era, self.serial

    @property
    def jobs(self) -> tuple[JobState, ...]:
        return (self.job, *self.others) if self.job else ()

    def find(self, id: str | None) -> JobState | None:
        return next((job for job in self.jobs if job.id == id), None)

    def new_job(self, parent: "Record | None") -> JobState | None:
        """The job that was submitted with this record, if one was."""
        return next((job for job in self.jobs if not (parent and parent.find(job.id))), None)

    def latest(self) -> JobState | None:
        """The job to show: one that goes on before one that is over, and one that trains first."""
        return max(self.jobs, key=lambda j: (not j.is_query, not j.over, j.serial), default=None)

    def default_job(self) -> JobState | None:
        """The one that an operator means who names none."""
        going = [job for job in self.jobs if job.goes_on]
        going = [job for job in going if not job.is_query] or going
        if len(going) > 1:
            names = ", ".join(f"{job.name!r} ({job.id})" for job in going)
            raise FedbusError(f"Several jobs are active: {names}. Name one with --job.")
        latest = self.latest()
        trains = next((job for job in (*going, latest) if job and not job.is_query), None)
        return trains or next(iter(going), latest)

    def releasing(self, candidate: Candidate, grounds: Grounds, id: str, stamp: int) -> Releases:
        """The releases of the next record, which has this id, with one more."""
        stamp = max([stamp, *(release.edition.stamp + 1 for release in self.releases)])
        edition = Edition(self.lineages[0], stamp, self.serial + 1, id)
        return with_release(
            self.releases, Release(**dict(candidate), **dict(grounds), edition=edition)
        )

    def related(self, other: "Record | None") -> bool:
        """Whether both are of one fleet."""
        return other is None or not set(self.lineages).isdisjoint(other.lineages)

    def supersedes(self, other: "Record | None") -> bool:
        return other is None or (self.position > other.position and self.related(other))

    def follows(self, other: "Record | None") -> bool:
        """Whether this is the very next record."""
        return self.parent == (other.id if other else None)

    def child(self, id: str, voters: Voters, **changes: object) -> "Record":
        place = {"id": id, "parent": self.id, "serial": self.serial + 1, "voters": voters}
        return self.model_copy(update=place | changes)

    def with_jobs(self, jobs: Sequence[JobState]) -> "Record":
        """It is the first one's turn."""
        return self.model_copy(update={"job": next(iter(jobs), None), "others": tuple(jobs[1:])})

    def with_job(self, new: JobState) -> "Record":
        """In the place of its earlier state, or else last."""
        return self.with_jobs([*({job.id: job for job in self.jobs} | {new.id: new}).values()])

    def with_active(self, job: JobState) -> "Record":
        """It has the turn at once, unless the job that has the turn still needs it."""
        if self.job and not self.job.over:
            return self.with_job(job)
        return self.with_jobs([job, *(other for other in self.jobs if other.id != job.id)])

    def routine_after(self, other: "Record | None") -> bool:
        """Whether another proposal will follow at once, and put this commit on disk with it."""
        same_voters = other is not None and self.voters == other.voters
        return same_voters and self.job is not None and self.job.active

    def blobs(self) -> list[Blob]:
        """All that a server must hold for this record, besides the history."""
        released = (blob for release in self.releases for blob in (release.brief, release.weights))
        of_jobs = (blob for job in self.jobs for blob in job.blobs())
        newest_run = self.runs[0].state if self.runs else None
        return [
            *of_jobs,
            *released,
            *filter(None, [self.revoked, self.archive, newest_run, self.audit]),
        ]

    def models(self) -> list[Blob]:
        """Of those, what a device may fetch."""
        parts: tuple[JobState | Release, ...] = (*self.jobs, *self.releases)
        return [blob for part in parts for blob in (part.brief, part.weights)]
