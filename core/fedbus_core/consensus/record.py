"""The commit record: what the fleet agrees on. With the blobs that it names, it is a checkpoint."""

from typing import Annotated

from pydantic import Field

from fedbus_core.blob import Blob
from fedbus_core.job_state import JobState
from fedbus_core.release import Edition, Release
from fedbus_core.values import Count, Id, Value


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
