"""Brings released models to the device's application."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

from fedbus_core import limits
from fedbus_core.blob import Buffer
from fedbus_core.machine.role import Role
from fedbus_core.protocol.device import Delivery
from fedbus_core.protocol.topics import Peer
from fedbus_core.protocol.transfer import Chunk, Missing
from fedbus_core.release import Release
from fedbus_edge_client.limits import DeviceLimits
from fedbus_edge_client.model_download import ModelCache, ModelDownload
from fedbus_edge_client.released_files import ReleasedFiles

if TYPE_CHECKING:
    from fedbus_core.brief import Brief

LANE = "release"
# The owner's command. It gets the release and the name of its file, and says if it succeeded.
OnRelease = Callable[[Release, str], bool]


class Installer:
    """Downloads and installs one release at a time. After a failure it waits for the next offer."""

    def __init__(
        self,
        role: Role,
        cache: ModelCache,
        files: ReleasedFiles | None,
        device_limits: DeviceLimits | None,
        on_release: OnRelease | None,
        changed: Callable[[], None],
        installed: Callable[[Mapping[str, Release]], None],
    ) -> None:
        self.releases: dict[str, Release] = {}  # those that the application has, by model
        self.error: str | None = None
        self._role, self._cache, self._files, self._limits = role, cache, files, device_limits
        self._on_release, self._changed, self._on_installed = on_release, changed, installed
        self._offers: dict[str, tuple[Peer, Release]] = {}  # not yet begun, by model
        self._coming: Release | None = None
        self._download: ModelDownload | None = None

    def restore(self, releases: dict[str, Release]) -> None:
        self.releases = releases
        self._on_installed(releases)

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
        release, coming = delivery.release, self._coming
        held, offered = self.releases.get(release.model), self._offers.get(release.model)
        if held and held.edition == release.edition:
            self._changed()  # the server has missed the hello that said so
        elif release == coming:
            self._pull(server)
        elif self._wants(release) and not (offered and offered[1].edition.follows(release.edition)):
            self._offers[release.model] = server, release
            outdated = (
                coming and coming.model == release.model and release.edition.follows(coming.edition)
            )
            if coming is None or (outdated and self._download):
                self._next()

    def _wants(self, release: Release) -> bool:
        if (held := self.releases.get(release.model)) is None:
            return len(self.releases) < limits.RELEASES
        return release.may_replace(held.holding)

    def _objection(self, release: Release) -> str | None:
        """Why this device keeps what it holds. Call it from `Work`."""
        if (held := self.releases.get(release.model)) is None or release.basis == "asked":
            return None
        if not release.same_target(held) and held.edition.stamp > release.asked_at:
            return "release_has_other_target"
        return "release_failed_here" if self._files and self._files.is_unfit(release) else None

    def _next(self) -> None:
        if self._download:
            self._download.close()
        self._coming = self._download = None
        while self._offers and self._coming is None:
            server, release = self._offers.pop(next(iter(self._offers)))
            if self._wants(release):
                self._begin(server, release)

    def _begin(self, server: Peer, release: Release) -> None:
        blobs, self._coming = (release.brief, release.weights), release
        download = ModelDownload(self._role, self._cache, blobs, self._install, self._next)

        def on_limits(refusal: str | None) -> None:
            if refusal:
                self._next()
            else:
                self._download = download
                self._pull(server)

        def on_objection(objection: str | None) -> None:
            if objection:
                download.close()
                self._end(objection)
            elif self._limits:
                ask = partial(self._limits.refusal, download.lacking, training=False)
                self._role.work(ask, on_limits, lane=LANE)
            else:
                on_limits(None)

        objection = partial(self._objection, release)
        self._role.work(objection, on_objection, self._failed, lane=LANE)

    def _pull(self, server: Peer) -> None:
        for pull in self._download.begin(server) if self._download else ():
            self._role.tell(server, pull)
        self._install()

    def _install(self) -> None:
        download, release = self._download, self._coming
        if download and download.unreadable:
            self._end("unreadable_release")
        elif release and download and download.brief and download.model is not None:
            write = partial(self._write, release, download.brief, download.model)
            download.close()
            self._download = None
            self._role.work(write, partial(self._installed, release), self._failed, lane=LANE)

    def _write(self, release: Release, brief: Brief, model: Buffer) -> bool:
        """Returns whether the owner's command succeeded. A crash makes it run again."""
        if self._files is None:
            return True
        name = self._files.write_model(release, brief, model)
        succeeded = self._on_release is None or self._on_release(release, name)
        self._files.write_release(release, brief, model)
        return succeeded

    def _installed(self, release: Release, succeeded: bool) -> None:
        self.releases[release.model] = release
        self._role.log.info(
            "model released", model=release.model, job=release.job, round=release.round
        )
        self.error = None if succeeded else "on_release_failed"
        self._on_installed({release.model: release})
        self._changed()
        self._next()

    def _failed(self, error: Exception) -> None:
        self._role.log.error("cannot store the released model", cause=str(error))
        self._end("cannot_store_release")

    def _end(self, error: str) -> None:
        if error != self.error:
            self.error = error
            self._changed()
        self._next()
