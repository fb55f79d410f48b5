"""Messages among coordinators and servers."""

from typing import Annotated, Literal, NamedTuple

from pydantic import Field, computed_field

from fedbus_core import limits
from fedbus_core.blob import Blob
from fedbus_core.consensus.record import Record, Voters
from fedbus_core.consensus.vote import Ballot, Vote
from fedbus_core.job_state import Duty, Phase
from fedbus_core.protocol.device import RoundMessage
from fedbus_core.protocol.features import Features
from fedbus_core.protocol.reasons import Alert, Waiting
from fedbus_core.protocol.wire import RECORDS_VERSION, Message
from fedbus_core.screening import Baseline
from fedbus_core.secure.holders import HOLDERS, Holder, VouchedHolder
from fedbus_core.values import Amount, Count, Id, MetricValues, Value

HEARTBEAT = 1.0  # seconds between a server's reports, and between a leader's states
SILENCE = 5.0  # seconds without one, after which its sender is taken for dead
EVERYONE = 2**52  # the cut-off above every rank
MOST_RANKS = 1024  # in one report
MOST_UPDATE_STATS = 512

RoundOutcome = Literal["committed", "skipped"]
ClosedBy = Literal["count", "timer"]
SomeDevices = Annotated[tuple[Id, ...], Field(max_length=limits.MOST_NAMED)]
HolderNumbers = Annotated[
    tuple[Annotated[int, Field(ge=0, lt=HOLDERS)], ...], Field(max_length=HOLDERS)
]


class Thresholds(Value):
    """A round's first threshold, in requests, and its second, in seconds."""

    devices: Count
    seconds: Amount


class FirstTrigger(RoundMessage):
    """Admission closes, and each server sends the primary its aggregate."""

    type = "first_trigger"
    senders = ("coordinator",)
    readable = True

    ballot: Ballot
    primary: Id
    requests: Count
    thresholds: Thresholds
    now: bool  # seal at once, without waiting for admitted devices
    closed_by: ClosedBy


class SecondTrigger(RoundMessage):
    """The round has its outcome, and the servers go on to the next."""

    type = "second_trigger"
    senders = ("coordinator",)
    readable = True

    ballot: Ballot
    outcome: RoundOutcome
    digest: str
    record: Id


class Summary(RoundMessage):
    """A round's line of history."""

    type = "summary"
    senders = ("coordinator",)
    readable = True

    outcome: RoundOutcome
    closed_by: ClosedBy
    requests: Count
    updates: Count
    late: Count = 0  # of those, trained in an earlier round
    examples: Count
    servers: dict[Id, Count]
    primary: Id
    thresholds: Thresholds
    first_trigger: Amount | None = None  # seconds from the round's opening
    seconds: Amount
    time: Amount
    bytes_up: Count
    bytes_down: Count
    refused: dict[str, Count]
    scaled: Count
    faults: dict[Id, str]  # some of the devices behind those counts, by name
    digest: str
    size: Count | None = None  # of the model, in a job whose model grows
    trees: Count | None = None
    metrics: MetricValues
    of_training: tuple[str, ...] | None = None  # those from training whose names do not say so
    epsilon: Amount | None = None  # the most privacy that any device has spent


class OpenRound(Value):
    """The open round, as the leader runs it."""

    number: Count
    duty: Duty
    thresholds: Thresholds
    wanted: Count
    sampled: Count  # with over-selection
    min_updates: Count
    connected: Count
    cap: Amount  # the most seconds for which the round waits for any device
    # Servers invite devices up to the rank `cutoff`, and report their next `shortfall` ranks.
    selection: Count = 0  # counts the changes to those two
    cutoff: Count = 0
    shortfall: Count = 0
    # An update past the limits that follow from `baseline` waits until those are `final`.
    baseline: Baseline | None = None
    final: bool = False
    stats_wanted: bool = False  # the leader needs this round's `UpdateStats` to make them final
    stamp: Count = 0  # for the edition of a release that comes of this round
    trigger: FirstTrigger | None = None
    # For those who watch.
    requests: Count = 0
    updates: Count = 0
    elapsed: Amount = 0


class Member(Value):
    """A server that takes part in a step. If these fields change, it has lost its work in it."""

    session: Id
    site: Id
    reloads: Count


class Step(Value):
    """The way to the next record: a round, its unmasking, or a proposal that the leader has."""

    servers: Annotated[dict[Id, Member], Field(max_length=limits.SERVERS)]
    primary: Id
    voters: Voters
    round: OpenRound | None = None
    holders: HolderNumbers | None = None  # to unmask a round: the key holders that are there
    proposal: Record | None = None
    operator: Id | None = None  # holds the proposal's blobs, until the primary has them
    archived: str | None = None  # the blob that the proposal's `archive` names, if that is new
    witness: bool = False  # enough servers hold the proposal, so coordinators may vote for it


class ServerView(Value):
    """What status shows of a server."""

    round: Count | None = None
    digest: str | None = None
    site: Id = "default"
    devices: Count = 0  # on its broker
    eligible: Count = 0  # of those, the ones that the job may invite
    trouble: str | None = None
    copied: SomeDevices = ()  # ids that two devices use
    lacking: SomeDevices = ()  # devices without a feature that the job requires
    ahead: SomeDevices = ()  # devices that keep a release which the fleet does not have
    dropped: Count = 0  # messages that were not of this protocol


class State(Message):
    """All that the leader has decided. It repeats, so that no other message must arrive.

    People's programs watch it, so it keeps version 1. Daemons of two record formats must still
    refuse each other's state, or they would store a record in part. This release requires the field
    `records`, which 0.1.0 lacks. 0.1.0 requires a field `session`, so never add one of that name.
    """

    type = "state"
    senders = ("coordinator",)
    readable = True

    job: Id | None = None
    phase: Phase | Literal["idle"]
    round: Count
    digest: str | None = None
    reason: Waiting | None = None
    reasons: dict[Id, Waiting] | None = None  # of other jobs that wait for more than their turn
    alerts: tuple[Alert, ...] = ()
    leader: Id
    devices_online: Count
    servers: dict[Id, ServerView]
    coordinators: tuple[Id, ...]
    records: Annotated[int, Field(ge=RECORDS_VERSION, le=RECORDS_VERSION)]
    ballot: Ballot
    sequence: Count
    leader_session: Id
    host: Id | None = None  # the server whose process and connection the leader shares
    settled: bool  # a quorum has confirmed that `committed` is the newest record
    proofs_wanted: Literal[True] | None = None  # of key holders, for a job that is being submitted
    step: Step | None = None
    committed: Record | None = None

    def reason_of(self, job: str | None) -> Waiting | None:
        """What that job waits for, besides its turn."""
        return (self.reasons or {}).get(job or "") or (
            self.reason if job == self.job or not self.settled else None
        )

    @computed_field  # type: ignore[prop-decorator]
    @property
    def waiting(self) -> str | None:
        return self.reason.text if self.reason else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(alert.text for alert in self.alerts)


class RoundCounts(Value):
    """A server's devices in the open round, by how far they have come."""

    ballot: Ballot
    job: Id
    round: Count
    selection: Count  # the last that this server has acted on
    uninvited: Count
    pending: Count  # invited, and not yet heard
    requests: Count
    working: Count  # admitted, with no announcement yet
    owing: Count  # admitted, with no outcome yet
    announced: Count
    held: Count  # announced past the limits
    updates: Count
    sealed: bool
    wait: Amount = 0  # seconds for which it still waits for some device
    ranks: bytes = b""
    update_stats: bytes = b""


class Reach(NamedTuple):
    """The devices on one broker that a job may invite, and some that only lack a feature."""

    eligible: Count
    lacking: SomeDevices


class Report(Message):
    """A server's or a coordinator's heartbeat."""

    type = "report"
    v = RECORDS_VERSION
    senders = ("server", "coordinator")

    session: Id
    sequence: Count
    features: Features = ()
    vote: Vote | None = None  # `committed` is left out where it is the leader's
    holds: tuple[Id, ...] = ()  # the records whose blobs are here
    intact: Record | None = None  # after damage: the newest record that recovery could start from
    unreadable: dict[Id, str] = Field(default_factory=dict)  # jobs, each with the cause
    view: ServerView = ServerView()
    reach: dict[Id, Reach] = Field(default_factory=dict)  # by job
    age: Amount = 0  # seconds on this connection
    reloads: Count = 0  # of its state folder
    leaving: bool = False
    newest_stamp: Count = 0  # of the releases that its devices hold
    counts: RoundCounts | None = None
    holder: Holder | None = None  # this daemon, if it can be a key holder
    vouched: VouchedHolder | None = None  # the same with its proof, while the leader wants that

    @property
    def member(self) -> Member:
        return Member(session=self.session, site=self.view.site, reloads=self.reloads)


class Offer(RoundMessage):
    """A sealed aggregate, for the primary to pull."""

    type = "offer"
    v = RECORDS_VERSION
    senders = ("server",)

    ballot: Ballot
    head: Blob  # the round's counts, and the small part of the aggregate
    body: Blob | None = None  # its large part


class Proposal(Message):
    """The primary's result, for every server to store."""

    type = "proposal"
    v = RECORDS_VERSION
    senders = ("server",)

    ballot: Ballot
    record: Record
