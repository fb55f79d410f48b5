"""Messages between an operator's client and the leader."""

from typing import Literal

from fedbus_core.blob import Blob
from fedbus_core.record import JobState, Metrics
from fedbus_core.values import Count, Id, Value
from fedbus_core.wire import Message

Verb = Literal["submit", "pause", "resume", "stop", "release", "recover"]


class Query(Message):
    """Asks the leader to publish its state now."""

    type = "query"
    senders = ("operator",)
    readable = True


class Choice(Value):
    """One of the job's models."""

    round: Count
    weights: Blob
    scores: Metrics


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


class Refusal(Message):
    type = "refusal"
    senders = ("coordinator",)
    readable = True

    command: Id
    reason: str
