"""The agent: it answers the server that speaks to it, and knows nothing of membership."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING

from fedbus_core import limits
from fedbus_core.errors import FedbusError
from fedbus_core.machine.folder import Folder
from fedbus_core.machine.role import Role
from fedbus_core.protocol import features
from fedbus_core.protocol.device import Delivery, Invite, Receipt, Rollcall
from fedbus_core.protocol.topics import Peer, Topics, check_id
from fedbus_core.protocol.transfer import Chunk, Missing, Pull
from fedbus_core.secure.holders import CheckHolders
from fedbus_core.values import DEFAULT_MODEL
from fedbus_edge_client.installer import Installer, OnRelease
from fedbus_edge_client.limits import DeviceLimits
from fedbus_edge_client.model_download import ModelCache
from fedbus_edge_client.personal.personaliser import Personaliser
from fedbus_edge_client.privacy_budget import PrivacyBudget
from fedbus_edge_client.released_files import ReleasedFiles
from fedbus_edge_client.round.invitations import Invitations
from fedbus_edge_client.round.local_update import LocalUpdate
from fedbus_edge_client.round.pending_update import PendingUpdate
from fedbus_edge_client.state import AgentState, SavedState

if TYPE_CHECKING:
    from fedbus_core.task import Trainer

HELLO_SECONDS = 60.0


class Agent(Role):
    """A device's role: it says hello, takes part in rounds, and installs releases."""

    def __init__(
        self,
        id: str,
        topics: Topics,
        trainer: Trainer,
        *,
        data: Path | None = None,
        folder: Folder | None = None,
        tags: Sequence[str] = (),
        device_limits: DeviceLimits | None = None,
        on_release: OnRelease | None = None,
        secure_only: bool = False,
        spare_flash: bool = False,
        check_holders: CheckHolders | None = None,
        on_error: Callable[[BaseException], None] | None = None,
        cache: ModelCache | None = None,
        random: Random | None = None,
    ) -> None:
        super().__init__(Peer("device", id), topics, random)
        if len(tags) > limits.TAGS:
            raise FedbusError(f"A device can have {limits.TAGS} tags, not {len(tags)}.")
        self._tags = tuple(check_id(tag, "a tag") for tag in tags) or None
        self._state = AgentState(folder) if folder else None
        state = None if spare_flash else self._state  # where a round keeps its brief and update
        self._files = files = ReleasedFiles(folder) if folder else None
        self._cache, self._pending = cache or ModelCache(state), PendingUpdate(self, state)
        local_update = LocalUpdate(id, trainer, data, files, check_holders, on_error)
        self._budget = PrivacyBudget(self, folder)
        self._rounds = Invitations(
            self,
            local_update,
            self._cache,
            self._pending,
            self._budget,
            device_limits,
            self._hello,
            secure_only,
            spare_flash,
        )
        self._personal = personal = files and Personaliser(
            self, local_update.tuner, files, device_limits, on_release, self._hello
        )
        installed = personal.on_installed if personal else lambda _: None
        self.installer = Installer(
            self, self._cache, files, device_limits, on_release, self._hello, installed
        )
        self._loading = folder is not None
        self._boot = self.nonce()
        self._hello_at = math.inf
        self.handle(Rollcall, self._on_rollcall)
        self.handle(Invite, self._rounds.on_invite)
        self.handle(Chunk, self._on_chunk)
        self.handle(Missing, self._on_missing)
        self.handle(Pull, self._rounds.on_pull)
        self.handle(Receipt, self._rounds.on_receipt)
        self.handle(Delivery, self.installer.on_delivery)

    def on_start(self) -> None:
        if self._state and self._files:
            self.work(self._files.load, self.installer.restore, _cannot_load)
            self.work(self._budget.load, failed=_cannot_load)
            self.work(self._state.load, self._on_loaded, _cannot_load)

    def _on_loaded(self, saved: SavedState) -> None:
        self._cache.saved_brief = saved.brief
        if saved.update:
            self._rounds.restore(*saved.update)
        self._loading = False
        if self.connected:
            self.on_connect()

    def on_connect(self) -> None:
        super().on_connect()
        if not self._loading:
            self._rounds.on_connect()
            self.subscribe(self.topics.inbox(self.me, "server", "+"), self.topics.rollcall("+"))
            self._hello()
            self.wake(self.now + 1)  # to go on with a transfer, unless a server resumes it first

    def on_stop(self) -> None:
        self.say(online=False, clean=True, **self._details())
        if self._pending.save():  # work runs in order, so this ends after that write
            self.work(lambda: None, lambda _: setattr(self, "stopped", True))
        else:
            self.stopped = True

    def tick(self) -> None:
        self._pending.tick()
        if self._personal:
            self._personal.tick()
        if not self.connected:
            return
        if self.due(self._hello_at):
            self._hello()
        self._rounds.tick()
        self.installer.tick()

    def _details(self) -> dict[str, object]:
        holds = {model: release.holding for model, release in self.installer.releases.items()}
        default = holds.pop(DEFAULT_MODEL, None)
        return {
            "boot": self._boot,
            "features": features.OF_DEVICES or None,
            "released": default and default.edition,
            "model": default and default.origin,
            "other_models": holds or None,
            "personal": (self._personal and self._personal.copies) or None,
            "counted": self._rounds.counted,
            "tags": self._tags,
            "error": self._rounds.error
            or self.installer.error
            or (self._personal and self._personal.error),
        }

    def _hello(self) -> None:
        self.say(online=True, **self._details())
        self._hello_at = self.now + HELLO_SECONDS * self.random.uniform(0.9, 1.0)
        self.wake(self._hello_at)

    def _on_rollcall(self, _: Peer, rollcall: Rollcall) -> None:
        self._hello_at = min(self._hello_at, self.now + self.random.uniform(0, rollcall.spread))
        self.wake(self._hello_at)

    def _on_chunk(self, server: Peer, chunk: Chunk) -> None:
        self.installer.on_chunk(server, chunk)
        self._rounds.on_chunk(server, chunk)

    def _on_missing(self, server: Peer, missing: Missing) -> None:
        self.installer.on_missing(server, missing)
        self._rounds.on_missing(server, missing)


def _cannot_load(error: Exception) -> None:
    raise FedbusError(f"Cannot use the state folder: {error}") from error
