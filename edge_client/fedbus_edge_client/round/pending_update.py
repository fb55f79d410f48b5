"""Puts an update on disk, unless it is quicker to make again or the round ends first."""

import math
from functools import partial

from fedbus_core import limits
from fedbus_core.machine.role import Role
from fedbus_core.protocol.device import Invite
from fedbus_edge_client.round.update import Update
from fedbus_edge_client.state import AgentState

# What a write costs on a memory card, which also wears.
WRITE_SECONDS = 0.25
WRITE_RATE = 25 * limits.MIB
TAKEN_SECONDS = 2.0  # more, for a quick update that a server has: two machines would have to fail


class PendingUpdate:
    """The update that may not have counted yet, so that a reboot does not cost its training."""

    def __init__(self, role: Role, state: AgentState | None) -> None:
        self._on_disk = False
        self._role, self._state = role, state
        self._unsaved: tuple[Invite, Update] | None = None
        self._save_at = math.inf

    def note_on_disk(self) -> None:
        self._on_disk = True

    def keep(self, invite: Invite, update: Update, training_seconds: float) -> None:
        if self._state and update.announcement.update:
            cost = WRITE_SECONDS + len(update.data) / WRITE_RATE
            self._unsaved = invite, update
            self._save_at = self._role.now + (0 if training_seconds > cost else cost)
            self._role.wake(self._save_at)

    def note_taken(self) -> None:
        self._save_at += TAKEN_SECONDS

    def save(self) -> bool:
        """Whether there was anything to write."""
        unsaved, self._unsaved = self._unsaved, None
        if self._state and unsaved:
            self._on_disk = True
            self._role.work(partial(self._state.keep_update, *unsaved))
        return unsaved is not None

    def forget(self) -> None:
        if self._state and self._on_disk:
            self._role.work(self._state.forget_update)
        self._on_disk, self._unsaved = False, None

    def tick(self) -> None:
        if self._unsaved and self._role.due(self._save_at):
            self.save()
