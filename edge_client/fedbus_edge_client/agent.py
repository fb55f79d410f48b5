"""The agent: it answers the server that speaks to it, and knows nothing of membership."""

import math
from collections.abc import Sequence
from pathlib import Path
from random import Random

from fedbus_core import limits
from fedbus_core.errors import FedbusError
from fedbus_core.job_state import RoundOf
from fedbus_core.machine.folder import Folder
from fedbus_core.machine.role import Role
from fedbus_core.protocol.device import Delivery, Invite, Receipt, Rollcall
from fedbus_core.protocol.topics import Peer, Topics, check_id
from fedbus_core.protocol.transfer import Chunk, Missing, Pull
from fedbus_core.task import Trainer
from fedbus_edge_client.installer import Installer
from fedbus_edge_client.limits import DeviceLimits
from fedbus_edge_client.model_download import ModelCache
from fedbus_edge_client.round.invitations import Invitations
from fedbus_edge_client.round.local_update import LocalUpdate
from fedbus_edge_client.state import AgentState, SavedState

HELLO_SECONDS = 60.0


class Agent(Role):
    def __init__(
        self,
        id: str,
        topics: Topics,
        trainer: Trainer,
        *,
        data: Path | None = None,
        folder: Folder | None = None,
        tags: Sequence[str] = (),
        allowance: DeviceLimits | None = None,
        random: Random | None = None,
    ) -> None:
        super().__init__(Peer("device", id), topics, random)
        if len(tags) > limits.TAGS:
            raise FedbusError(f"A device can have {limits.TAGS} tags, not {len(tags)}.")
        self._tags = tuple(check_id(tag, "a tag") for tag in tags) or None
        self._stock = ModelCache(AgentState(folder) if folder else None, allowance)
        self.rounds = Invitations(self, LocalUpdate(id, trainer, data), self._stock, self._hello)
        self.installer = Installer(self, self._stock, self._hello)
        self._recalling = folder is not None
        self._boot = self.nonce()
        self._hello_at = math.inf
        self.handle(Rollcall, self._on_rollcall)
        self.handle(Invite, self.rounds.on_invite)
        self.handle(Chunk, self._on_chunk)
        self.handle(Missing, self._on_missing)
        self.handle(Pull, self.rounds.on_pull)
        self.handle(Receipt, self.rounds.on_receipt)
        self.handle(Delivery, self.installer.on_delivery)

    def on_start(self) -> None:
        if self._stock.memory:
            self.work(self._stock.memory.recall, self._on_recalled, _cannot_recall)

    def _on_recalled(self, recalled: SavedState) -> None:
        self.installer.release, self._stock.brief = recalled.release, recalled.brief
        if recalled.update:
            self.rounds.recall(*recalled.update)
        self._recalling = False
        if self.connected:
            self.on_connect()

    def on_connect(self) -> None:
        super().on_connect()
        if not self._recalling:
            self.rounds.listening = None
            self.subscribe(self.topics.inbox(self.me, "server", "+"), self.topics.rollcall("+"))
            self._hello()
            self.wake(self.now + 1)  # time for a server to take up what the cut has left open

    def on_stop(self) -> None:
        self.say(online=False, clean=True, **self._details())
        if self.rounds.keeper.save():
            self.work(lambda: None, lambda _: setattr(self, "stopped", True))
        else:
            self.stopped = True

    def tick(self) -> None:
        self.rounds.keeper.tick()
        if not self.connected:
            return
        if self.due(self._hello_at):
            self._hello()
        if self.rounds.assignment:
            self.rounds.assignment.tick()
        if self.installer.supplies:
            self.installer.supplies.fetcher.tick()

    def _details(self) -> dict[str, object]:
        release = self.installer.release
        return {
            "boot": self._boot,
            "released": release.edition if release else None,
            "model": RoundOf(release.job, release.round) if release else None,
            "counted": self.rounds.counted,
            "tags": self._tags,
            "error": self.rounds.error,
        }

    def _hello(self) -> None:
        self.say(online=True, **self._details())
        self._hello_at = self.now + HELLO_SECONDS * self.random.uniform(0.9, 1.0)
        self.wake(self._hello_at)

    def _on_rollcall(self, _: Peer, rollcall: Rollcall) -> None:
        self._hello_at = min(self._hello_at, self.now + self.random.uniform(0, rollcall.spread))
        self.wake(self._hello_at)

    def _on_chunk(self, server: Peer, chunk: Chunk) -> None:
        if self.installer.supplies:
            self.installer.supplies.fetcher.on_chunk(server, chunk)
        self.rounds.on_chunk(server, chunk)

    def _on_missing(self, server: Peer, missing: Missing) -> None:
        for part in (self.rounds.assignment, self.installer):
            if part and part.supplies:
                part.supplies.fetcher.on_missing(server, missing)


def _cannot_recall(error: Exception) -> None:
    raise FedbusError(f"Cannot use the state folder: {error}") from error
