"""Messages between a device and a server."""

from typing import Annotated

from pydantic import Field

from fedbus_core import limits
from fedbus_core.blob import Blob, Digest
from fedbus_core.consensus.vote import Ballot
from fedbus_core.job_state import Duty, RoundOf
from fedbus_core.limits import LARGEST_METRIC
from fedbus_core.protocol.comparison import MOST_COMPARISONS, Comparison
from fedbus_core.protocol.features import Features
from fedbus_core.protocol.transfer import ChunkSize, Pull
from fedbus_core.protocol.wire import Message
from fedbus_core.release import Edition, Holding, Release
from fedbus_core.screening import Norm, UpdateStats, loss_of
from fedbus_core.secure.terms import Masked, Masking
from fedbus_core.values import DEFAULT_MODEL, Count, Id, MetricName, ModelName, Value

Reason = Annotated[str, Field(pattern="^[A-Za-z0-9_:.]{1,64}$")]
Score = tuple[Annotated[float, Field(ge=-LARGEST_METRIC, le=LARGEST_METRIC)], Norm]


# A device's errors that are about a release, so that an update which counts does not mend them.
RELEASE_ERRORS = (
    "cannot_store_release",
    "unreadable_release",
    "on_release_",
    "release_",
    "personal:",
)


class Status(Message):
    """Everyone's hello, goodbye and last will."""

    type = "status"
    senders = ("device", "server", "coordinator")
    readable = True

    online: bool
    session: Id  # drawn for each connection
    clean: bool | None = None  # a goodbye, not a will
    version: Annotated[str, Field(max_length=32)] | None = None
    # From devices only.
    boot: Id | None = None  # drawn at each start, so that two devices with one id show
    features: Features | None = None
    released: Edition | None = None  # the release that it holds of the model named "model"
    model: RoundOf | None = None  # and where that release's model is from
    other_models: Annotated[dict[ModelName, Holding], Field(max_length=limits.RELEASES)] | None = (
        None
    )
    # The models of which it runs its own fine-tuned copy.
    personal: Annotated[tuple[ModelName, ...], Field(max_length=limits.RELEASES)] | None = None
    counted: RoundOf | None = None  # its last update that a server took
    tags: Annotated[tuple[Id, ...], Field(max_length=limits.TAGS)] | None = None
    error: Reason | None = None  # the kind of a device's last error

    @property
    def holds(self) -> dict[str, Holding]:
        """By model."""
        default = {DEFAULT_MODEL: Holding(self.released, self.model)} if self.released else {}
        return (self.other_models or {}) | default


class Rollcall(Message):
    """Asks every device for its status, at a random moment within `spread` seconds."""

    type = "rollcall"
    senders = ("server",)
    readable = True

    spread: Annotated[float, Field(ge=0, le=600)]


class RoundMessage(Message):
    """A message that belongs to one round of one job."""

    job: Id
    round: Count


class Difference(Value):
    """A sketch, as its difference from an earlier one."""

    base: Digest
    packed: Blob


class Sketch(Value):
    """The rounded model that a device trains from, where the job compresses downloads."""

    digest: Digest
    packed: Blob
    difference: Difference | None = None


class Invite(RoundMessage):
    """Asks a device to take part in a round."""

    type = "invite"
    senders = ("server",)

    ballot: Ballot
    duty: Duty
    brief: Blob
    weights: Blob
    sketch: Sketch | None = None
    oldest: Count | None = None  # an uncounted update from this round or later is still wanted
    large: Norm | None = None  # an update past this norm may be refused unless it has `losses`
    participations: Count | None = None  # the most updates that a private job takes of a device
    upload: Count = 0  # the most bytes that an update can have
    chunk: ChunkSize  # the largest that this broker lets pass
    credit: Count = 0  # an update up to this size may travel inside its announcement
    everyone: bool = False  # all devices are invited, so staying subscribed to the model is free
    others: Annotated[tuple[Id, ...], Field(max_length=2 * limits.JOBS)] | None = (
        None  # active jobs
    )
    masking: Masking | None = None  # in a secure job
    query: bool | None = None  # the job only asks, so its model is no candidate for a release


class Request(RoundMessage):
    """A device takes part, and asks for what it lacks."""

    type = "request"
    senders = ("device",)

    pulls: Annotated[tuple[Pull, ...], Field(max_length=4)] = ()
    shared: bool = False  # the device listens to the server's model topic
    # It asks now for the next round's model, to come on that topic before the invitation. The
    # number is the bytes of this round's that came so.
    early: Count | None = None


class Decline(RoundMessage):
    """A device does not take part. It may still send a request later in the round."""

    type = "decline"
    senders = ("device",)

    reason: Reason


class Announcement(RoundMessage):
    """What a device made of its duty: an update, only scores, or a failure."""

    type = "announcement"
    senders = ("device",)

    failure: Reason | None = None
    update: Blob | None = None
    staleness: Count = 0  # rounds since the one that it was trained in
    examples: Count = 0
    norms: tuple[Norm, Norm, Norm] = (0, 0, 0)
    scores: Annotated[dict[MetricName, Score], Field(max_length=limits.METRICS)] = Field(
        default_factory=dict
    )
    # Those of `scores` that come from its training, though their names do not say so.
    of_training: Annotated[tuple[MetricName, ...], Field(max_length=limits.METRICS)] | None = None
    held_out: Count | None = None  # the examples that it scored, if it knows
    unweighed: bool | None = None  # it knows of no examples to weigh its scores by
    tally: bytes | None = None  # read apart, so that a malformed one does not cost the update
    weights: Digest | None = None  # the model that it scored. A job may score two under one number.
    duty: Duty | None = None  # if it is `personal`, which has the final scoring's number and model
    # Of that model with the device's release.
    comparisons: Annotated[tuple[Comparison, ...], Field(max_length=MOST_COMPARISONS)] | None = None
    losses: tuple[Norm, Norm] | None = None  # on its own data, before and after a large update
    spent: Annotated[int, Field(ge=0, lt=2**31)] | None = None  # its updates that this job took
    remark: Reason | None = None  # history names the device with it, though its update counts
    masked: Masked | None = None  # in a secure job, in place of all scores
    data: bytes | None = None

    @property
    def trained(self) -> int:
        """The round that it was trained in."""
        return max(0, self.round - self.staleness)

    def without_data(self) -> "Announcement":
        return self if self.data is None else self.model_copy(update={"data": None})

    @property
    def stats(self) -> UpdateStats:
        return UpdateStats(self.examples, self.norms, loss_of(self.scores), self.losses)


class Receipt(RoundMessage):
    """What a server made of an announcement.

    It is not a commit, so the device keeps its update until the round is over.
    """

    type = "receipt"
    senders = ("server",)

    ballot: Ballot
    refused: Reason | None = None


class Delivery(Message):
    """A released model, for the device's application."""

    type = "delivery"
    senders = ("server",)

    release: Release
