"""Topic names. The sender's id comes last, so that a broker rule can bind it."""

import re
from typing import Literal, NamedTuple, cast, get_args

from fedbus_core import limits
from fedbus_core.errors import FedbusError

RoleName = Literal["device", "server", "coordinator", "operator", "viewer"]

_is_id = re.compile(limits.ID_PATTERN).fullmatch
_ROLES = frozenset(get_args(RoleName))
_SENDERS: dict[str, RoleName] = {
    "request": "device",
    "update": "device",
    "rollcall": "server",
    "census": "server",
    "model": "server",
    "aggregate": "server",
    "merged": "server",
    "command": "operator",
}


class Peer(NamedTuple):
    """Whoever sends or receives a message."""

    role: RoleName
    id: str

    @property
    def name(self) -> str:
        """As a person would say it: "server a"."""
        return self.id if self.id.startswith(self.role) else f"{self.role} {self.id}"


LEADER = Peer("coordinator", "")  # the sender on topics that only coordinators may write


def check_id(text: str, what: str) -> str:
    if not _is_id(text):
        raise FedbusError(f"{text!r} cannot be {what}. Use {limits.ID_RULE}.")
    return text


class Topics:
    """One fleet's topics. Pass "+" for any part to get a filter."""

    def __init__(self, fleet: str = "default", prefix: str = "fedbus") -> None:
        for level in prefix.split("/"):
            check_id(level, "a level of the topic prefix")
        self.root = f"{prefix}/{check_id(fleet, 'the name of a fleet')}/"
        self.state = f"{self.root}state"

    def status(self, role: str, id: str) -> str:
        return f"{self.root}status/{role}/{id}"

    def report(self, role: str, id: str) -> str:
        return f"{self.root}report/{role}/{id}"

    def echo(self, role: str, id: str) -> str:
        return f"{self.root}echo/{role}/{id}"

    def rollcall(self, server: str) -> str:
        return f"{self.root}rollcall/{server}"

    def census(self, server: str) -> str:
        return f"{self.root}census/{server}"

    def command(self, operator: str) -> str:
        return f"{self.root}command/{operator}"

    def inbox(self, owner: Peer, role: str, id: str) -> str:
        return f"{self.root}to/{owner.role}/{owner.id}/{role}/{id}"

    def round(self, number: int | str, *levels: str) -> str:
        return f"{self.root}round/{number}/{'/'.join(levels)}"

    def sender(self, topic: str) -> Peer | None:
        """Who may write to this topic. Receivers believe this, never the payload."""
        if not topic.startswith(self.root):
            return None
        levels = topic[len(self.root) :].split("/")
        channel = levels[2] if levels[0] == "round" and len(levels) > 2 else levels[0]
        if channel in ("state", "trigger", "summary"):
            return LEADER
        if (
            channel in ("status", "report", "echo", "to")
            and len(levels) > 2
            and levels[-2] in _ROLES
        ):
            role = cast(RoleName, levels[-2])
        elif channel in _SENDERS:
            role = _SENDERS[channel]
        else:
            return None
        return Peer(role, levels[-1]) if _is_id(levels[-1]) else None
