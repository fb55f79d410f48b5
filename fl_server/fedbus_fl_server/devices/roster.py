"""The devices on this server's broker: a small record for each."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache

import numpy as np

from fedbus_core import sampling
from fedbus_core.blob import Blob, Buffer
from fedbus_core.consensus.record import Record
from fedbus_core.job_state import RoundOf
from fedbus_core.machine.role import Role
from fedbus_core.protocol.device import RELEASE_ERRORS, Rollcall, Status
from fedbus_core.release import Holding
from fedbus_core.revoked import Revoked
from fedbus_core.transfer.download import Window
from fedbus_fl_server.devices.audience import Audience

MOST_DEVICES = 250_000
SILENT_SECONDS = 200.0  # a device says hello every minute; after three missed it is gone
FORGET_SECONDS = 30 * 86400.0
HELLOS_PER_SECOND = 4000  # a rollcall's answers are spread to this rate

Arrays = tuple[list[str], sampling.Keys]  # ids, and their keys


class Hello(Enum):
    """What a hello says about its device."""

    REPEATED = auto()
    CONNECTED = auto()  # it is new, or on a new connection
    RESTARTED = auto()


@lru_cache(maxsize=64)
def _shared(features: tuple[str, ...]) -> tuple[str, ...]:
    """One tuple for all the devices that state the same features."""
    return features


@dataclass(slots=True)
class Device:
    """What a device last said of itself, and how its link does. Only the roster changes it."""

    key: int
    heard: float
    session: str = ""
    boots: tuple[str | None, ...] = ()  # its last few
    version: str | None = None
    tags: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    counted: RoundOf | None = None
    error: str | None = None  # by its own word
    fault: str | None = None  # as this server has found it
    holds: Mapping[str, Holding] = field(default_factory=dict)  # by model
    personal: tuple[str, ...] = ()  # the models of which it runs a fine-tuned copy
    window: Window = field(default_factory=Window)

    def describe(self, status: Status) -> None:
        self.version, self.tags, self.error = status.version, status.tags or (), status.error
        self.features = _shared(status.features or ())
        self.holds, self.personal = status.holds, status.personal or ()
        if status.counted and status.counted != self.counted:  # at another server, since the fault
            self.counted, self.fault = status.counted, None


class Roster:
    """Who is online, by hellos, last wills and roll calls."""

    def __init__(self, role: Role) -> None:
        self.devices: dict[str, Device] = {}  # with those that have left
        self.online: dict[str, Device] = {}
        self._role = role
        self.copied: dict[str, float] = {}  # ids that two devices use, and when that last showed
        self.revoked: frozenset[str] = frozenset()
        self.audiences: dict[str, Audience] = {}  # by job
        self._revoked_by: Blob | None = None
        self._arrays: Arrays | None = None
        self._called = -1  # devices online at the last rollcall
        self._is_first_call = True  # on this connection
        self._call_at = self._sweep_at = 0.0
        self._arrivals = 0, 0  # a second, and the devices that came online in it

    def on_connect(self) -> None:
        """Wills were missed while the connection was down, so nobody counts until heard again."""
        for id in list(self.online):
            self.leave(id)
        self._called, self._call_at, self._is_first_call = -1, self._role.now, True

    def on_retained(self, id: str, status: Status) -> None:
        """A retained hello may be old, so the device counts as known, and not yet as online."""
        if id not in self.devices and id not in self.revoked and len(self.devices) < MOST_DEVICES:
            self.devices[id] = Device(sampling.key(id), self._role.now)
            self.devices[id].describe(status)
            self._note_away(id, True)

    def follow(self, record: Record, blobs: Mapping[str, Buffer]) -> None:
        """Take from the committed record who is revoked, and whom its jobs may invite."""
        # A server that has just started cannot tell since when a device has been away.
        unheard = () if self.audiences else [id for id, d in self.devices.items() if not d.session]
        known, self.audiences = self.audiences, {}
        for job in record.jobs:
            away = (id for id in unheard if id not in self.online)
            own = self.audiences[job.id] = known.get(job.id) or Audience(
                self.devices, self.online, away
            )
            own.follow(job, blobs)
        if record.revoked and record.revoked != self._revoked_by:
            self._revoked_by = record.revoked
            self.revoked = Revoked.decode(blobs[record.revoked.digest]).devices
            for id in self.revoked & self.devices.keys():
                self.leave(id)
                del self.devices[id]
                self._note_away(id, False)

    def hear(self, id: str) -> Device | None:
        device = self.online.get(id)
        if device is None:
            if id not in self.devices and len(self.devices) >= MOST_DEVICES:
                return None
            device = self.devices.setdefault(id, Device(sampling.key(id), self._role.now))
            self.online[id] = device
            self._note_away(id, False)
            self._count_arrival()
        device.heard = self._role.now
        return device

    def on_hello(self, id: str, status: Status) -> Hello:
        known = id in self.online
        if (device := self.hear(id)) is None:
            return Hello.REPEATED
        same = known and device.session == status.session
        if (device.tags, device.features) != (status.tags or (), status.features or ()):
            self._note_away(id, False)
        device.session = status.session
        device.describe(status)
        restarted = bool(device.boots) and status.boot != device.boots[-1]
        if status.boot not in device.boots[-1:]:
            if status.boot in device.boots:  # a boot id cannot come back, so two devices take turns
                self.copied[id] = self._role.now
            device.boots = (*device.boots[-2:], status.boot)
        return Hello.REPEATED if same else Hello.RESTARTED if restarted else Hello.CONNECTED

    def on_goodbye(self, id: str, status: Status) -> bool:
        device = self.devices.get(id)
        if device is None or device.session not in (status.session, ""):
            return False
        self.leave(id)
        return True

    def leave(self, id: str) -> None:
        if self.online.pop(id, None):
            self._note_away(id, True)

    def note_fault(self, id: str, fault: str) -> None:
        if device := self.devices.get(id):
            device.fault = fault

    def note_counted(self, id: str, round: RoundOf) -> None:
        if device := self.devices.get(id):
            device.counted, device.fault = round, None
            if device.error and not device.error.startswith(RELEASE_ERRORS):
                device.error = None

    def error(self, device: Device) -> str | None:
        """What `fedbus devices` shows as the device's error."""
        lacks = self.lacks(device)
        return f"lacks:{lacks}" if lacks else device.error or device.fault

    def lacks(self, device: Device) -> str | None:
        """A feature for which a job leaves it out."""
        audiences = list(self.audiences.values())  # a copy, since metrics ask from another thread
        lacks = (audience.eligibility.lacks(device) for audience in audiences)
        return next(filter(None, lacks), None)

    def arrays(self) -> Arrays:
        """All that are online."""
        if self._arrays is None:
            keys = np.fromiter((device.key for device in self.online.values()), np.uint64)
            self._arrays = list(self.online), keys
        return self._arrays

    def tick(self) -> None:
        role = self._role
        # Call again for as long as calling finds more devices. The first call is always repeated,
        # since a broker may begin a subscription late, and so lose the call or its answers.
        if self._called < len(self.online) and role.due(self._call_at):
            self._called = -1 if self._is_first_call else len(self.online)
            self._is_first_call = False
            spread = len(self.devices) / min(HELLOS_PER_SECOND, role.most_messages / 2)
            role.publish(role.topics.rollcall(role.me.id), Rollcall(spread=round(spread, 3)))
            self._call_at = role.now + 1 + 2 * spread
        elif self._called >= 0 and role.now > self._call_at + 1:
            self._called = MOST_DEVICES
        if role.now >= self._sweep_at:
            self._sweep(role.now)

    def _count_arrival(self) -> None:
        """A broker that counts messages drops hellos when many come at once, so call the roll."""
        second, (last, count) = int(self._role.now), self._arrivals
        self._arrivals = second, count + 1 if second == last else 1
        if self._arrivals[1] > self._role.most_messages / 4:
            self._called, self._call_at = -1, max(self._call_at, self._role.now + 1)

    def _note_away(self, id: str, away: bool) -> None:
        self._arrays = None
        for audience in self.audiences.values():
            audience.note_change(id, away=away)

    def _sweep(self, now: float) -> None:
        self._sweep_at = now + SILENT_SECONDS / 10
        self.copied = {id: at for id, at in self.copied.items() if now - at < SILENT_SECONDS}
        # Near the limit, those that have left make room.
        kept = FORGET_SECONDS if len(self.devices) < 0.9 * MOST_DEVICES else SILENT_SECONDS
        for id in [id for id, d in self.devices.items() if now - d.heard > SILENT_SECONDS]:
            self.leave(id)
            if now - self.devices[id].heard > kept:
                del self.devices[id]
                self._note_away(id, False)
