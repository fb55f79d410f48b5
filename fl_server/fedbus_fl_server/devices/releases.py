"""Offers each device the releases that it lacks, now or on its return."""

from collections import deque
from itertools import islice

import numpy as np

from fedbus_core import sampling
from fedbus_core.limits import MOST_NAMED
from fedbus_core.machine.role import Role
from fedbus_core.protocol.device import Delivery
from fedbus_core.protocol.topics import Peer
from fedbus_core.release import Releases, releases_for
from fedbus_fl_server.devices.roster import Roster

REPEAT_SECONDS = 10.0
DEVICES_PER_TICK = 500
LARGEST_STAMP = 2**53  # a device that claims more is not believed, so stamps cannot overflow


class ReleaseOffers:
    """Each device is served by its home server, at a bounded rate."""

    def __init__(self, role: Role, roster: Roster) -> None:
        self.newest_stamp = 0  # of the releases that devices hold
        self._role, self._roster = role, roster
        self._releases: Releases | None = None  # None while they are not known for sure
        self._servers: list[str] = []
        self._queue: deque[str] = deque()
        self._offered: dict[str, float] = {}  # when, for devices that lack a release
        self._ahead: dict[str, None] = {}

    @property
    def ahead(self) -> tuple[str, ...]:
        """Some of the devices that keep a release which this fleet does not have."""
        return tuple(islice(self._ahead, MOST_NAMED))

    def follow(self, releases: Releases | None, servers: list[str]) -> None:
        """`servers` are the working ones on this broker."""
        if self._role.me.id not in servers:
            releases = None
        if (releases, servers) == (self._releases, self._servers):
            return
        self._releases, self._servers = releases, servers
        for table in (self._queue, self._offered, self._ahead):
            table.clear()
        if releases is not None:
            ids, keys = self._roster.arrays()
            home = np.flatnonzero(sampling.at_home(keys, self._role.me.id, servers))
            self._queue.extend(ids[at] for at in home)
            self.tick()

    def on_hello(self, id: str, *, fresh: bool) -> None:
        if (device := self._roster.online.get(id)) is None:
            return
        stamps = (held.edition.stamp for held in device.holds.values())
        self.newest_stamp = max([self.newest_stamp, *(s for s in stamps if s < LARGEST_STAMP)])
        if self._releases is not None and (self._releases or device.holds or id in self._ahead):
            keys = np.array([device.key], np.uint64)
            if sampling.at_home(keys, self._role.me.id, self._servers)[0]:
                self._serve(id, at_once=fresh)

    def tick(self) -> None:
        for _ in range(min(len(self._queue), DEVICES_PER_TICK)):
            self._serve(self._queue.popleft(), at_once=True)
        if self._queue:
            self._role.wake(self._role.now + 0.1)

    def _serve(self, id: str, *, at_once: bool) -> None:
        device, releases, now = self._roster.online.get(id), self._releases, self._role.now
        if device is None or releases is None:
            return
        meant = releases_for(releases, id, device.tags, device.features)
        lacking = [
            release for release in meant if release.may_replace(device.holds.get(release.model))
        ]
        coming, known = {release.model for release in lacking}, {r.edition for r in releases}
        if any(name not in coming and h.edition not in known for name, h in device.holds.items()):
            self._ahead[id] = None
        else:
            self._ahead.pop(id, None)
        if not lacking:
            self._offered.pop(id, None)
        elif at_once or now - self._offered.get(id, -np.inf) > REPEAT_SECONDS:
            self._offered[id] = now
            for release in lacking:
                self._role.tell(Peer("device", id), Delivery(release=release))
