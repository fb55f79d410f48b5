"""Offers the released model to each device that lacks it, now or on its return."""

from collections import deque

import numpy as np

from fedbus_core import sampling
from fedbus_core.machine.role import Role
from fedbus_core.protocol.device import Delivery
from fedbus_core.protocol.topics import Peer
from fedbus_core.release import Release
from fedbus_fl_server.devices.roster import Device, Roster

REPEAT_SECONDS = 10.0
OFFERS_PER_TICK = 500


class Releases:
    """Each device is offered a release by its home server, at a bounded rate."""

    def __init__(self, role: Role, roster: Roster) -> None:
        self._role, self._roster = role, roster
        self._release: Release | None = None
        self._servers: list[str] = []
        self._queue: deque[str] = deque()
        self._offered: dict[str, float] = {}  # when, for devices that lack the release

    def follow(self, release: Release | None, servers: list[str]) -> None:
        """`servers` are the working ones on this broker."""
        if self._role.me.id not in servers:
            release = None
        if (release, servers) == (self._release, self._servers):
            return
        self._release, self._servers = release, servers
        self._queue.clear()
        self._offered.clear()
        if release:
            ids, keys = self._roster.arrays()
            home = np.flatnonzero(sampling.at_home(keys, self._role.me.id, servers))
            self._queue.extend(ids[at] for at in home)
            self.tick()

    def on_hello(self, id: str, fresh: bool) -> None:
        if device := self._lacking(id):
            keys = np.array([device.key], np.uint64)
            due = fresh or self._role.now - self._offered.get(id, -np.inf) > REPEAT_SECONDS
            if due and sampling.at_home(keys, self._role.me.id, self._servers)[0]:
                self._offer(id)

    def tick(self) -> None:
        for _ in range(min(len(self._queue), OFFERS_PER_TICK)):
            self._offer(self._queue.popleft())
        if self._queue:
            self._role.wake(self._role.now + 0.1)

    def _offer(self, id: str) -> None:
        if self._release and self._lacking(id):
            self._offered[id] = self._role.now
            self._role.tell(Peer("device", id), Delivery(release=self._release))

    def _lacking(self, id: str) -> Device | None:
        device, release = self._roster.online.get(id), self._release
        if device and release and release.edition != device.released:
            return device if set(release.tags) <= set(device.tags) else None
        return None
