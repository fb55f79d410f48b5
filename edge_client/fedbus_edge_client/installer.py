"""Brings a released model to the device's application."""

from collections.abc import Callable
from functools import partial

from fedbus_core.machine.role import Role
from fedbus_core.protocol.device import Delivery
from fedbus_core.protocol.topics import Peer
from fedbus_core.protocol.transfer import Chunk, Missing
from fedbus_core.release import Release
from fedbus_edge_client.limits import DeviceLimits
from fedbus_edge_client.model_download import ModelCache, ModelDownload
from fedbus_edge_client.rollback import RollbackDetector
from fedbus_edge_client.state import AgentState

ROLLBACK_SECONDS = 30.0


class Installer:
    """Downloads a release that a server offers, and writes it to the state folder."""

    def __init__(
        self,
        role: Role,
        cache: ModelCache,
        state: AgentState | None,
        device_limits: DeviceLimits | None,
        installed: Callable[[], None],
    ) -> None:
        self.release: Release | None = None  # the one that the application has
        self._download: ModelDownload | None = None
        self._role, self._cache, self._installed = role, cache, installed
        self._state, self._limits = state, device_limits
        self._older = RollbackDetector(role, ROLLBACK_SECONDS)
        self._coming: Release | None = None

    def restore(self, release: Release | None) -> None:
        self.release = release

    def tick(self) -> None:
        if self._download:
            self._download.tick()

    def on_chunk(self, server: Peer, chunk: Chunk) -> None:
        if self._download:
            self._download.on_chunk(server, chunk)

    def on_missing(self, server: Peer, missing: Missing) -> None:
        if self._download:
            self._download.on_missing(server, missing)

    def on_delivery(self, server: Peer, delivery: Delivery) -> None:
        release = delivery.release
        own = self.release.edition if self.release else None
        if not (release.edition.follows(own) or self._older.persists(release.edition, own)):
            if release.edition == own:
                self._installed()  # the server has missed the hello that said so
            return
        self._older.reset()
        if release.edition.follows(self._coming.edition if self._coming else None):
            blobs = release.brief, release.weights
            download = ModelDownload(self._role, self._cache, blobs, self._install, self._give_up)
            self._coming, self._download = release, None
            begin = partial(self._begin, server, release, download)
            if self._limits:
                self._role.work(
                    partial(self._limits.refusal, download.lacking, training=False), begin
                )
            else:
                begin(None)
        elif self._download:
            self._begin(server, release, self._download, None)

    def _begin(
        self, server: Peer, release: Release, download: ModelDownload, refusal: str | None
    ) -> None:
        if release != self._coming:
            return
        if refusal:
            self._give_up()
            return
        self._download = download
        for pull in download.begin(server):
            self._role.tell(server, pull)
        self._install()

    def _give_up(self) -> None:
        """Until the next offer, which follows the next hello."""
        self._coming = self._download = None

    def _install(self) -> None:
        download, release = self._download, self._coming
        if download and download.unreadable:
            self._give_up()
        if not release or not download or download.brief is None or download.model is None:
            return
        brief, model, self._download = download.brief, download.model, None
        download.close()
        if self._state is None:
            self._done(release)
            return
        install = partial(self._state.install, release, brief, model)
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
