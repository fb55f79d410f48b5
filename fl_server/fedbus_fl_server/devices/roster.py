"""The devices on this server's broker: a small record for each."""

from dataclasses import dataclass, field

import numpy as np

from fedbus_core import sampling
from fedbus_core.job_state import RoundOf
from fedbus_core.machine.role import Role
from fedbus_core.protocol.device import Rollcall, Status
from fedbus_core.release import Edition
from fedbus_core.transfer.download import Window
from fedbus_fl_server.devices.eligibility import Eligibility

MOST_DEVICES = 250_000
SILENT_SECONDS = 200.0  # a device says hello every minute; after three missed it is gone
FORGET_SECONDS = 30 * 86400.0
HELLOS_PER_SECOND = 4000  # a rollcall's answers are spread to this rate

Arrays = tuple[list[str], sampling.Keys]  # ids, and their keys


@dataclass(slots=True)
class Device:
    key: int
    heard: float
    session: str = ""
    boots: tuple[str | None, ...] = ()  # its last few
    version: str | None = None
    tags: tuple[str, ...] = ()
    model: RoundOf | None = None
    counted: RoundOf | None = None
    error: str | None = None
    released: Edition | None = None
    sketch: str | None = None  # the last that it was given
    waiting: int | None = None  # the round of an update that it holds, and that has not counted
    offered: float = -np.inf  # when it was last offered a release
    window: Window = field(default_factory=Window)
    left: float | None = None
    admitted: tuple[int, float] | None = None  # round and time, until it reports

    def describe(self, status: Status) -> None:
        self.version, self.tags, self.error = status.version, status.tags or (), status.error
        self.released, self.model = status.released, status.model
        self.counted = status.counted or self.counted

    def report(self, round: int, now: float) -> float:
        """Seconds since its request in this round. Zero for any report but the first."""
        if self.admitted is None or self.admitted[0] != round:
            return 0.0
        since, self.admitted = self.admitted[1], None
        return now - since


class Roster:
    def __init__(self, role: Role) -> None:
        self.devices: dict[str, Device] = {}  # with those that have left
        self.online: dict[str, Device] = {}
        self._role = role
        self.copied: dict[str, float] = {}  # ids that two devices use, and when that last showed
        self.revoked: frozenset[str] = frozenset()
        self.eligibility = Eligibility()
        self._arrays: Arrays | None = None
        self._candidates: Arrays | None = None
        self._called = -1  # devices online at the last rollcall
        self._call_at = self._sweep_at = 0.0

    def on_connect(self) -> None:
        """Wills were missed while the connection was down, so nobody counts until heard again."""
        for id in list(self.online):
            self.leave(id)
        self._called, self._call_at = -1, self._role.now

    def on_retained(self, id: str, status: Status) -> None:
        """A stored hello proves nothing, but says who may be missing, and how many to expect."""
        if id not in self.devices and id not in self.revoked and len(self.devices) < MOST_DEVICES:
            self.devices[id] = Device(sampling.key(id), self._role.now, left=self._role.now)
            self.devices[id].describe(status)

    def revoke(self, ids: frozenset[str]) -> None:
        self.revoked = ids
        for id in ids & self.devices.keys():
            self.leave(id)
            del self.devices[id]

    def hear(self, id: str) -> Device | None:
        device = self.online.get(id)
        if device is None:
            if id not in self.devices and len(self.devices) >= MOST_DEVICES:
                return None
            device = self.devices.setdefault(id, Device(sampling.key(id), self._role.now))
            self.online[id], device.left = device, None
            self._arrays = self._candidates = None
        device.heard = self._role.now
        return device

    def on_hello(self, id: str, status: Status) -> bool:
        """Whether the device is new, or on a new connection."""
        known = id in self.online
        if (device := self.hear(id)) is None:
            return False
        same = known and device.session == status.session
        if device.tags != (status.tags or ()):
            self._candidates = None
        device.session = status.session
        device.describe(status)
        if status.boot not in device.boots[-1:]:
            if status.boot in device.boots:  # a life that had ended is back
                self.copied[id] = self._role.now
            device.boots = (*device.boots[-2:], status.boot)
        return not same

    def on_goodbye(self, id: str, status: Status) -> bool:
        device = self.devices.get(id)
        if device is None or device.session not in (status.session, ""):
            return False
        self.leave(id)
        return True

    def leave(self, id: str) -> None:
        if device := self.online.pop(id, None):
            device.left = self._role.now
            self._arrays = self._candidates = None

    def restrict(self, eligibility: Eligibility) -> None:
        self.eligibility, self._candidates = eligibility, None

    def is_candidate(self, id: str) -> bool:
        device = self.online.get(id)
        if device is None or self.eligibility.everyone:
            return device is not None
        return bool(self.eligibility.of(np.array([device.key], np.uint64), [device.tags])[0])

    def count_candidates(self) -> int:
        return len(self.online if self.eligibility.everyone else self.candidates()[0])

    def candidates(self) -> Arrays:
        """Those online that the job may invite."""
        ids, keys = self.arrays()
        if self.eligibility.everyone:
            return ids, keys
        if self._candidates is None:
            eligible = self.eligibility.of(keys, [device.tags for device in self.online.values()])
            self._candidates = [ids[at] for at in np.flatnonzero(eligible)], keys[eligible]
        return self._candidates

    def arrays(self) -> Arrays:
        """All that are online."""
        if self._arrays is None:
            keys = np.fromiter((device.key for device in self.online.values()), np.uint64)
            self._arrays = list(self.online), keys
        return self._arrays

    def tick(self) -> None:
        role = self._role
        # Call again for as long as calling finds more devices.
        if self._called < len(self.online) and role.due(self._call_at):
            self._called = len(self.online)
            spread = len(self.devices) / HELLOS_PER_SECOND
            role.publish(role.topics.rollcall(role.me.id), Rollcall(spread=round(spread, 3)))
            self._call_at = role.now + 1 + 2 * spread
        elif self._called >= 0 and role.now > self._call_at + 1:
            self._called = MOST_DEVICES
        if role.now >= self._sweep_at:
            self._sweep(role.now)

    def _sweep(self, now: float) -> None:
        self._sweep_at = now + SILENT_SECONDS / 10
        self.copied = {id: at for id, at in self.copied.items() if now - at < SILENT_SECONDS}
        # Near the limit, those that have left make room.
        kept = FORGET_SECONDS if len(self.devices) < 0.9 * MOST_DEVICES else SILENT_SECONDS
        for id in [id for id, d in self.devices.items() if now - d.heard > SILENT_SECONDS]:
            self.leave(id)
            if now - self.devices[id].heard > kept:
                del self.devices[id]
