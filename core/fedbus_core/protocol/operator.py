"""Messages between an operator's client and the leader."""

from typing import Literal

from fedbus_core.blob import Blob
from fedbus_core.job_state import JobState, RoundOf
from fedbus_core.protocol.wire import Message
from fedbus_core.values import Amount, Count, Id, MetricValues, Value

Verb = Literal["submit", "pause", "resume", "stop", "extend", "release", "revoke", "recover"]


class Query(Message):
    """Asks the leader to publish its state now."""

    type = "query"
    senders = ("operator",)
    readable = True


class CensusQuery(Message):
    """Asks a server for its devices whose ids sort after this one."""

    type = "census_query"
    senders = ("operator",)
    readable = True

    after: str = ""


class DeviceView(Value):
    id: Id
    online: bool
    heard: Amount | None = None  # seconds ago; none if it is known only from a retained message
    version: str | None = None
    tags: tuple[Id, ...] = ()
    counted: RoundOf | None = None
    released: RoundOf | None = None
    error: str | None = None


class Census(Message):
    type = "census"
    senders = ("server",)
    readable = True

    site: Id
    after: str
    devices: tuple[DeviceView, ...]
    more: bool


class Choice(Value):
    """One of the job's models."""

    round: Count
    weights: Blob
    scores: MetricValues


class Command(Message):
    """Repeats until the committed record names it, or it is refused."""

    type = "command"
    senders = ("operator",)
    readable = True

    id: Id
    verb: Verb
    # What the operator saw, so that a late copy of a command does nothing.
    job: Id | None = None
    after: Id | None = None
    submission: JobState | None = None
    choice: Choice | None = None
    rounds: Count = 0  # to add
    revoked: Blob | None = None  # the whole list


class Refusal(Message):
    type = "refusal"
    senders = ("coordinator",)
    readable = True

    command: Id
    reason: str
