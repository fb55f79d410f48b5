"""What no leader can tell a client: whether the broker answers, and which daemons have gone."""

import math
from typing import NamedTuple

from fedbus.client.unannounced import UnannouncedRole
from fedbus_core.protocol.control import HEARTBEAT, SILENCE, State
from fedbus_core.protocol.device import Status
from fedbus_core.protocol.topics import Peer, Topics
from fedbus_core.protocol.transfer import Echo

QUIET_SECONDS = 1.5 * HEARTBEAT  # without a state, before the broker is asked for an echo
ECHO_SECONDS = 2.0  # for the answer. It is overdue before the leader is taken for dead.


class Gone(NamedTuple):
    """A server or a coordinator that has left without a goodbye."""

    role: str
    id: str
    seen: bool  # by this client, while it was there

    @property
    def cure(self) -> str:
        return f"Start `fedbus {self.role}` again with its state folder, or mend its link"


class Lookout(UnannouncedRole):
    """Shares an operator's connection. It reads the daemons' wills, and sends itself echoes."""

    def __init__(self, me: Peer, topics: Topics) -> None:
        super().__init__(me, topics)
        self._state_at = -math.inf
        self._asked_at = math.inf  # for the first echo that has not come back
        self._listed: dict[Peer, float] = {}  # when each daemon was last in a state
        self._died: set[Peer] = set()
        self._left: set[Peer] = set()  # with a goodbye
        self.handle(Status, self._on_status)
        self.handle(Echo, self._on_echo)

    def is_broker_silent(self, now: float) -> bool:
        return now - self._asked_at > ECHO_SECONDS

    def gone(self, state: State | None) -> list[Gone]:
        """`state` is the live one. A daemon that hangs leaves no will, but drops out of it."""
        dropped = {
            peer for peer, at in [*self._listed.items()] if self._state_at - at > SILENCE / 2
        }
        gone = (self._died | dropped) - self._left - set(_daemons(state) if state else ())
        return [
            Gone(*peer, seen=peer in self._listed)
            for peer in sorted(gone)
            # A coordinator that runs inside a server goes with it, and has no will of its own.
            if peer.role == "server" or peer in self._died or Peer("server", peer.id) not in gone
        ]

    def note(self, state: State, now: float) -> None:
        self._state_at, self._asked_at = now, math.inf
        self._listed |= dict.fromkeys(_daemons(state), now)

    def on_connect(self) -> None:
        super().on_connect()
        statuses = (self.topics.status(role, "+") for role in ("server", "coordinator"))
        self.subscribe(*statuses, self.topics.echo(*self.me))
        self._asked_at = math.inf
        self.wake(self.now + QUIET_SECONDS)

    def on_message(self, topic: str, payload: bytes, retained: bool) -> None:
        """A retained will counts too: it stays until its daemon is back."""
        super().on_message(topic, payload, retained=False)

    def tick(self) -> None:
        if self.connected and self.now - self._state_at > QUIET_SECONDS:
            self._asked_at = min(self._asked_at, self.now)
            self.publish(self.topics.echo(*self.me), Echo())
        self.wake(self.now + HEARTBEAT)

    def _on_echo(self, *_: object) -> None:
        self._asked_at = math.inf

    def _on_status(self, daemon: Peer, status: Status) -> None:
        self._died.discard(daemon)
        self._left.discard(daemon)
        if not status.online:
            (self._left if status.clean else self._died).add(daemon)


def _daemons(state: State) -> list[Peer]:
    servers = [Peer("server", id) for id in state.servers]
    return servers + [Peer("coordinator", id) for id in state.coordinators]
