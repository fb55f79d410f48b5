"""Messages between an operator's client and the leader."""

from typing import Annotated, Literal

from pydantic import Field

from fedbus_core import limits
from fedbus_core.blob import Blob, Digest
from fedbus_core.job_state import NewJob, RoundOf
from fedbus_core.protocol.wire import RECORDS_VERSION, Message
from fedbus_core.release import Candidate
from fedbus_core.secure.holders import VouchedHolder
from fedbus_core.values import Amount, Count, Id, ModelName, Value

Verb = Literal["submit", "pause", "resume", "stop", "extend", "release", "revoke", "recover"]


class Query(Message):
    """Asks the leader to publish its state now."""

    type = "query"
    senders = ("operator",)
    readable = True


class HoldersQuery(Message):
    """Asks the leader for the key holders of a new secure job."""

    type = "holders_query"
    senders = ("operator",)
    readable = True


class Holders(Message):
    """The daemons that the leader would choose. They are too few if the fleet has no more."""

    type = "holders"
    senders = ("coordinator",)

    holders: tuple[VouchedHolder, ...]


class DeviceListQuery(Message):
    """Asks a server for its devices whose ids sort after this one."""

    type = "census_query"
    senders = ("operator", "viewer")
    readable = True

    after: str = ""


class DeviceView(Value):
    """What one server knows of a device."""

    id: Id
    online: bool
    heard: Amount | None = None  # seconds ago; none if it is known only from a retained message
    version: str | None = None
    tags: tuple[Id, ...] = ()
    counted: RoundOf | None = None
    holds: dict[ModelName, RoundOf] = Field(default_factory=dict)
    personal: tuple[ModelName, ...] = ()  # those of which it says that it runs a fine-tuned copy
    error: str | None = None


class DeviceList(Message):
    """A page of a server's devices."""

    type = "census"
    senders = ("server",)
    readable = True

    site: Id
    after: str
    devices: tuple[DeviceView, ...]
    more: bool


class SettingsQuery(Message):
    """Asks a server for the settings in a job's brief."""

    type = "settings_query"
    senders = ("operator", "viewer")
    readable = True

    brief: Digest


class JobSettings(Message):
    """The keys of a job file, each with its value as text. Absent if the server lacks the brief."""

    type = "settings"
    senders = ("server",)
    readable = True

    brief: Digest
    values: dict[str, str] | None = None


class Command(Message):
    """An operator's order. It repeats until the committed record names it, or it is refused."""

    type = "command"
    v = RECORDS_VERSION
    senders = ("operator",)
    readable = True

    id: Id
    verb: Id  # a `Verb`, or one of a later release, which the leader refuses
    after: Id | None = None  # the last command that the operator saw, so a late copy does nothing
    job: Id | None = None  # the one to steer. By default, the only one that is active.
    submission: NewJob | None = None
    candidate: Candidate | None = None
    rounds: Count = 0  # to add
    # Who has just been revoked, for the audit trail.
    names: Annotated[str, Field(max_length=limits.REVOKED_NAMES_LENGTH)] | None = None
    revoked: Blob | None = None  # the whole list


class Refusal(Message):
    """Why the leader will not carry out a command."""

    type = "refusal"
    senders = ("coordinator",)
    readable = True

    command: Id
    reason: str
    outdated: bool = False  # only because another command came first
