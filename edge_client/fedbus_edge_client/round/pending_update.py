"""Puts an update on disk, unless its round is over within moments."""

import math
from functools import partial

from fedbus_core import limits
from fedbus_core.machine.role import Role
from fedbus_core.protocol.device import Invite
from fedbus_edge_client.round.update import Update
from fedbus_edge_client.state import AgentState

# A memory card is slow, and wears. So a device risks this much work before it writes an update,
# and as much more as the write would take.
RISKED_SECONDS = 2.0
WRITE_RATE = 25 * limits.MIB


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
            risked = RISKED_SECONDS + len(update.data) / WRITE_RATE
            self._unsaved = invite, update
            self._save_at = self._role.now + max(0, risked - training_seconds)
            self._role.wake(self._save_at)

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
