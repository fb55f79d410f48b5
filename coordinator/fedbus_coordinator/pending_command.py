"""The operator's command that is next to be carried out. Others wait, by being repeated."""

from dataclasses import dataclass

from fedbus_coordinator import commands
from fedbus_coordinator.membership import Membership
from fedbus_core.consensus.record import Record
from fedbus_core.errors import FedbusError
from fedbus_core.machine.role import Role
from fedbus_core.protocol.operator import Command, Refusal
from fedbus_core.protocol.topics import Peer

OPERATOR_SILENCE = 10.0


@dataclass(slots=True)
class Order:
    command: Command
    operator: Peer
    heard: float  # on the membership's clock


class PendingCommand:
    def __init__(self, role: Role, members: Membership) -> None:
        self.next: Order | None = None
        self._role, self._members = role, members

    def take(self, operator: Peer, command: Command) -> bool:
        """Whether the command is new, and now next."""
        if self.next and self.next.command.id == command.id:
            self.next.heard = self._members.clock
        elif self.next is None:
            self.next = Order(command, operator, self._members.clock)
            return True
        return False

    def abandoned(self) -> bool:
        """Drops the order of an operator that has stopped repeating it."""
        if gone := bool(self.next and self._members.clock - self.next.heard > OPERATOR_SILENCE):
            self.next = None
        return gone

    def proposal(self, committed: Record | None, voters: tuple[str, ...]) -> Record | None:
        """The record that carries out the next order. If there is none, the order is dropped."""
        order, last = self.next, committed.command if committed else None
        if order and order.command.id != last:
            try:
                record = commands.carry_out(order.command, committed, self._role.nonce(), voters)
                if order.command.after == last:
                    return record
                reason = "Another command came first. See `fedbus status`, and try again."
            except FedbusError as error:
                reason = str(error)
            self.refuse(order.operator, order.command, reason)
        self.next = None
        return None

    def refuse(self, operator: Peer, command: Command, reason: str) -> None:
        self._role.tell(operator, Refusal(command=command.id, reason=reason))
