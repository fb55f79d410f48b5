"""Messages among coordinators and servers."""

from typing import Annotated, Literal

from pydantic import Field

from fedbus_core import limits
from fedbus_core.blob import Blob
from fedbus_core.consensus.record import Record
from fedbus_core.consensus.vote import Ballot, Vote
from fedbus_core.job_state import Phase
from fedbus_core.protocol.device import Duty, RoundMessage
from fedbus_core.protocol.wire import Message
from fedbus_core.screening import Baseline
from fedbus_core.values import Amount, Count, Id, MetricValues, Value

HEARTBEAT = 1.0  # seconds between a server's reports, and between a leader's states
SILENCE = 5.0  # seconds without one, after which its sender is taken for dead
PACING = "round.min_seconds to pass"  # the one wait that means nothing is wrong
EVERYONE = 2**52  # the cut-off above every rank
MOST_RANKS = 1024  # in one report
MOST_CLAIMS = 512

Outcome = Literal["committed", "skipped"]
ClosedBy = Literal["count", "timer"]


class Thresholds(Value):
    devices: Count  # the first: requests
    seconds: Amount  # the second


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
    outcome: Outcome
    digest: str
    record: Id


class Summary(RoundMessage):
    """A round's line of history."""

    type = "summary"
    senders = ("coordinator",)
    readable = True

    outcome: Outcome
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
    metrics: MetricValues
    epsilon: Amount | None = None  # the most privacy that any device has spent


class OpenRound(Value):
    """The open round, as the leader runs it."""

    number: Count
    duty: Duty
    thresholds: Thresholds
    wanted: Count
    min_updates: Count
    connected: Count
    # The sample. Servers invite up to `cutoff`, and offer their next `short` ranks.
    draw: Count = 0  # counts the changes to those two
    cutoff: Count = 0
    short: Count = 0
    # The limits. An update past them waits until they are `final`.
    typical: Baseline | None = None
    final: bool = False
    claims_wanted: bool = False
    trigger: FirstTrigger | None = None
    # For those who watch.
    requests: Count = 0
    updates: Count = 0
    elapsed: Amount = 0


class Member(Value):
    """A server as a step counts on it. If any of this changes, it may have lost its place."""

    session: Id
    site: Id
    reloads: Count


class Step(Value):
    """The way to the next record: a round, or a proposal that the leader already has."""

    servers: Annotated[dict[Id, Member], Field(max_length=limits.SERVERS)]
    primary: Id
    voters: tuple[str, ...]
    round: OpenRound | None = None
    proposal: Record | None = None
    operator: Id | None = None  # holds the proposal's blobs, until the primary has them
    witness: bool = False  # enough servers hold the proposal, so coordinators may vote for it


class ServerView(Value):
    round: Count | None = None
    digest: str | None = None
    site: Id = "default"
    devices: Count = 0  # on its broker
    eligible: Count = 0  # of those, the ones that the job may invite
    trouble: str | None = None
    copied: Annotated[tuple[Id, ...], Field(max_length=10)] = ()  # ids that two devices use
    dropped: Count = 0  # messages that were not of this protocol


class State(Message):
    """All that the leader has decided. It repeats, so that no other message must arrive."""

    type = "state"
    senders = ("coordinator",)
    readable = True

    job: Id | None = None
    phase: Phase | Literal["idle"]
    round: Count
    digest: str | None = None
    waiting: str | None = None
    warnings: tuple[str, ...] = ()
    leader: Id
    devices_online: Count
    servers: dict[Id, ServerView]
    coordinators: tuple[Id, ...]
    ballot: Ballot
    sequence: Count
    session: Id
    host: Id | None = None  # the server whose process and connection the leader shares
    settled: bool  # a quorum has confirmed that `committed` is the newest record
    step: Step | None = None
    committed: Record | None = None


class Progress(Value):
    """A server's counts in the open round."""

    ballot: Ballot
    round: Count
    draw: Count
    uninvited: Count
    pending: Count  # invited, and not yet heard
    requests: Count
    working: Count  # admitted, with no announcement yet
    owing: Count  # admitted, with no outcome yet
    claimed: Count
    held: Count  # announced past the limits
    updates: Count
    sealed: bool
    ranks: bytes = b""
    claims: bytes = b""


class Report(Message):
    """A server's or a coordinator's heartbeat."""

    type = "report"
    senders = ("server", "coordinator")

    session: Id
    sequence: Count
    vote: Vote | None = None  # `committed` is left out where it is the leader's
    holds: tuple[Id, ...] = ()  # the records whose blobs are here
    intact: Record | None = None  # after damage: the newest record that recovery could start from
    view: ServerView = ServerView()
    age: Amount = 0  # seconds on this connection
    reloads: Count = 0  # of its state folder
    leaving: bool = False
    progress: Progress | None = None

    @property
    def member(self) -> Member:
        return Member(session=self.session, site=self.view.site, reloads=self.reloads)


class Offer(RoundMessage):
    """A sealed aggregate, for the primary to pull."""

    type = "offer"
    senders = ("server",)

    ballot: Ballot
    tally: Blob
    sum: Blob | None = None


class Proposal(Message):
    """The primary's result, for every server to store."""

    type = "proposal"
    senders = ("server",)

    ballot: Ballot
    record: Record
