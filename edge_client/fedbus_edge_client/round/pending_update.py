"""Puts an update on disk, unless it is quicker to make again or the round ends first."""

import math
from functools import partial

from fedbus_core import limits
from fedbus_core.machine.role import Role
from fedbus_core.protocol.device import Invite
from fedbus_edge_client.round.local_update import Outcome
from fedbus_edge_client.state import AgentState

# What a write costs on a memory card, which also wears.
WRITE_SECONDS = 0.25
WRITE_RATE = 25 * limits.MIB


class PendingUpdate:
    def __init__(self, role: Role, memory: AgentState | None) -> None:
        self.on_disk = False
        self._role, self._memory = role, memory
        self._unsaved: tuple[Invite, Outcome] | None = None
        self._save_at = math.inf

    def keep(self, invite: Invite, outcome: Outcome, training_seconds: float) -> None:
        if self._memory and outcome.announcement.update:
            cost = WRITE_SECONDS + len(outcome.update) / WRITE_RATE
            self._unsaved = invite, outcome
            self._save_at = self._role.now + (0 if training_seconds > cost else cost)
            self._role.wake(self._save_at)

    def save(self) -> bool:
        """Whether there was anything to write."""
        unsaved, self._unsaved = self._unsaved, None
        if self._memory and unsaved:
            self.on_disk = True
            self._role.work(partial(self._memory.keep_update, *unsaved))
        return unsaved is not None

    def forget(self) -> None:
        if self._memory and self.on_disk:
            self._role.work(self._memory.forget_update)
        self.on_disk, self._unsaved = False, None

    def tick(self) -> None:
        if self._unsaved and self._role.due(self._save_at):
            self.save()
