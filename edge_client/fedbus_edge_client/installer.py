"""Brings a released model to the device's application."""

from collections.abc import Callable
from functools import partial

from fedbus_core.machine.role import Role
from fedbus_core.protocol.device import Delivery
from fedbus_core.protocol.topics import Peer
from fedbus_core.release import Release
from fedbus_edge_client.model_download import ModelCache, ModelDownload
from fedbus_edge_client.rollback import RollbackDetector

INSIST_SECONDS = 30.0


class Installer:
    def __init__(self, role: Role, stock: ModelCache, installed: Callable[[], None]) -> None:
        self.release: Release | None = None  # the one that the application has
        self.supplies: ModelDownload | None = None
        self._role, self._stock, self._installed = role, stock, installed
        self._memory, self._allowance = stock.memory, stock.allowance
        self._older = RollbackDetector(role, INSIST_SECONDS)
        self._coming: Release | None = None

    def on_delivery(self, server: Peer, delivery: Delivery) -> None:
        release = delivery.release
        own = self.release.edition if self.release else None
        if not (release.edition.follows(own) or self._older.insists(release.edition, own)):
            if release.edition == own:
                self._installed()  # the server has missed the news
            return
        self._older.reset()
        if release.edition.follows(self._coming.edition if self._coming else None):
            blobs = release.brief, release.weights
            supplies = ModelDownload(self._role, self._stock, blobs, self._install, self._give_up)
            self._coming, self.supplies = release, None
            begin = partial(self._begin, server, release, supplies)
            if self._allowance:
                self._role.work(
                    partial(self._allowance.refusal, supplies.lacking, training=False), begin
                )
            else:
                begin(None)
        elif self.supplies:
            self._begin(server, release, self.supplies, None)

    def _begin(
        self, server: Peer, release: Release, supplies: ModelDownload, refusal: str | None
    ) -> None:
        if release != self._coming:
            return
        if refusal:
            self._give_up()
            return
        self.supplies = supplies
        for pull in supplies.begin(server):
            self._role.tell(server, pull)
        self._install()

    def _give_up(self) -> None:
        """Until the next offer, which follows the next hello."""
        self._coming = self.supplies = None

    def _install(self) -> None:
        supplies, release = self.supplies, self._coming
        if not release or not supplies or supplies.brief is None or supplies.model is None:
            return
        brief, model, self.supplies = supplies.brief, supplies.model, None
        supplies.close()
        if self._memory is None:
            self._done(release)
            return
        install = partial(self._memory.install, release, brief, model)
        self._role.work(install, lambda _: self._done(release), self._failed)

    def _done(self, release: Release) -> None:
        self.release = release
        if self._coming == release:
            self._coming = None
        self._role.log.info("model released", job=release.job, round=release.round)
        self._installed()

    def _failed(self, error: Exception) -> None:
        self._role.log.error("cannot store the released model", cause=str(error))
        self._give_up()
