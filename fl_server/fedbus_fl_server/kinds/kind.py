"""The server's half of a kind of job.

Every round has one shape. Devices get a duty and the job's blobs, each returns a value that adds,
and the primary turns the total into the job's next state. A kind says what is added and what
becomes of the total. It gets sampling, transfers, failover and masks without knowing of them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

from fedbus_core.blob import Blob, Buffer
from fedbus_core.brief import Brief
from fedbus_core.consensus.record import Record
from fedbus_core.job_state import JobState
from fedbus_core.metrics.scored import Scored
from fedbus_core.protocol.control import FirstTrigger, OpenRound
from fedbus_core.protocol.device import Announcement
from fedbus_core.release import Releases
from fedbus_core.secure.sums import Sum
from fedbus_core.secure.terms import Layout
from fedbus_core.tensors.sketch import Precision
from fedbus_fl_server.aggregation.aggregate import Aggregate
from fedbus_fl_server.aggregation.privacy import Entropy
from fedbus_fl_server.aggregation.round_stats import RoundStats
from fedbus_fl_server.secure.masked_sum import Answer

Evaluate = Callable[[Brief, Buffer], Scored]  # a model's scores on the server's data
A = TypeVar("A", bound=Aggregate)


@dataclass(frozen=True, slots=True)
class Host:
    """What a server gets from its machine. The simulator has its own."""

    evaluate: Evaluate | None
    clock: Callable[[], float]  # Unix time
    entropy: Entropy
    site: str = "default"


@dataclass(frozen=True, slots=True)
class RoundInput:
    """What a round starts from: the committed job, with the blobs that it names."""

    job: JobState
    brief: Brief
    blobs: Mapping[str, Buffer]
    host: Host

    @property
    def weights(self) -> Buffer:
        return self.blobs[self.job.weights.digest]

    def section(self, name: str) -> Buffer | None:
        blob = self.job.sections.get(name)
        return self.blobs[blob.digest] if blob else None


class Timing(NamedTuple):
    """When a round was triggered and when it ended, in seconds from its opening."""

    trigger: FirstTrigger
    triggered: float
    ended: float
    unix_time: float  # of its end


@dataclass(frozen=True, slots=True)
class RoundResult:
    """What the primary knows of a round when it is over, besides the total."""

    base: Record  # the committed record
    record_id: str  # of the next
    opening: OpenRound
    stats: RoundStats  # of all servers
    timing: Timing

    @property
    def job(self) -> JobState:
        """Newer than the round's input, if an operator has given a command meanwhile."""
        assert self.base.job
        return self.base.job


@dataclass(slots=True)
class JobChanges:
    """What a kind makes of a round: the job's next state, and its part of the line of history."""

    job: JobState
    blobs: dict[str, Buffer] = field(default_factory=dict)  # new ones, which `job` names
    releases: Releases | None = None  # if they change
    interim: bool = False  # the round is not over, and has no line of history yet
    committed: bool = False  # or else the round is skipped
    examples: int = 0
    by_examples: bool = False  # devices weigh as much as they have examples
    metrics: dict[str, float] = field(default_factory=dict)
    of_training: tuple[str, ...] = ()  # metrics from training whose names do not say so
    epsilon: float | None = None

    def set(self, **fields: object) -> None:
        self.job = self.job.model_copy(update=fields)

    def attach(self, data: Buffer) -> Blob:
        blob = Blob.of(data)
        self.blobs[blob.digest] = data
        return blob

    def set_section(self, name: str, data: Buffer | None) -> None:
        if data is not None:
            self.set(sections=self.job.sections | {name: self.attach(data)})

    def end(self, notice: str) -> None:
        """The job has no more rounds."""
        self.set(phase="scoring", notice=notice)


class ServerKind(Protocol[A]):
    """One round of a kind of job. It is made from a `RoundInput`."""

    update_size: int  # the most bytes that a device uploads; 0 if its announcement is all
    screened: bool  # updates are held to limits that follow from the other devices' updates
    download: Precision | None  # devices get a sketch of the model in place of the weights

    def aggregate(self) -> A:
        """An empty one."""

    def refusal(self, announcement: Announcement) -> str | None:
        """The reason to refuse an update before it is uploaded, if there is one."""

    def model_norm(self) -> float:
        """The size that no update may pass, whatever news it brings. Asked seldom."""

    def finish(self, total: A, result: RoundResult) -> JobChanges:
        """On the primary, as work. It must leave `total` as it is, unless that `serves_once`."""


class Unmasked(NamedTuple):
    """A secure round's total."""

    sums: Mapping[str, Sum]  # by the name of the part
    answers: Sequence[Answer]
    withheld: bool  # some parts stay masked, as nearly the same devices have summed them before


class MaskableKind(ServerKind[A], Protocol):
    """A kind that secure jobs can use. Its devices' half turns an answer into parts that add."""

    def masked_parts(self) -> tuple[Layout, int]:
        """Those that need a range, which every device has, and the most bytes in an upload."""

    def unmasked(self, total: Unmasked, stats: RoundStats) -> A | None:
        """The aggregate that plain answers would have made. None if the total cannot be true."""
