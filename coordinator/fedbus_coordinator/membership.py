"""Who is alive, by their reports."""

from collections import deque

from fedbus_core import limits
from fedbus_core.machine.role import Role
from fedbus_core.protocol.control import SILENCE, Report
from fedbus_core.protocol.topics import Peer

LONGEST_STEP = 0.5


class Membership:
    def __init__(self, role: Role) -> None:
        self.servers: dict[str, Report] = {}
        self.coordinators: dict[str, Report] = {}
        self.struck: set[str] = set()  # servers that were heard on this connection, and have gone
        # Seconds spent listening. Time for which this process was frozen or starved does not
        # count, or it would take everyone else for dead when it wakes.
        self.clock = 0.0
        self._role = role
        self._ticked = 0.0
        self._heard: dict[Peer, float] = {}
        self._ended: deque[str] = deque(maxlen=4 * limits.SERVERS)

    def reset(self) -> None:
        self.servers.clear()
        self.coordinators.clear()
        self._heard.clear()
        self.struck.clear()
        self.clock, self._ticked = 0.0, self._role.now

    def _table(self, peer: Peer) -> dict[str, Report]:
        return self.servers if peer.role == "server" else self.coordinators

    def note(self, peer: Peer, report: Report) -> bool:
        """Whether the report is news, and not a late or repeated one."""
        table = self._table(peer)
        last = table.get(peer.id)
        if report.session in self._ended or (last is None and len(table) >= limits.SERVERS):
            return False
        if last and last.session == report.session and last.sequence >= report.sequence:
            return False
        if last is None:
            self._role.log.info("joined", role=peer.role, id=peer.id)
        table[peer.id] = report
        self._heard[peer] = self.clock
        return True

    def end(self, peer: Peer, session: str) -> None:
        """A goodbye or a last will."""
        self._ended.append(session)
        last = self._table(peer).get(peer.id)
        if last and last.session == session:
            self._strike(peer, "disconnected")

    def tick(self) -> None:
        self.clock += min(self._role.now - self._ticked, LONGEST_STEP)
        self._ticked = self._role.now
        for peer in [p for p, heard in self._heard.items() if self.clock - heard > SILENCE]:
            self._strike(peer, "silent")

    def _strike(self, peer: Peer, reason: str) -> None:
        del self._table(peer)[peer.id], self._heard[peer]
        if peer.role == "server" and len(self.struck) < limits.SERVERS:
            self.struck.add(peer.id)
        self._role.log.warning("gone", role=peer.role, id=peer.id, reason=reason)
