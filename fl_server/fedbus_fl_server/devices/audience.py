"""The devices on this broker that one job is meant for."""

from collections.abc import Iterable, Mapping
from itertools import compress, islice
from typing import NamedTuple, Protocol

import numpy as np

from fedbus_core import sampling
from fedbus_core.blob import Buffer
from fedbus_core.job_state import JobState
from fedbus_core.limits import MOST_NAMED
from fedbus_core.protocol.control import Reach
from fedbus_fl_server.aggregation.participation_counts import SECTION as PARTICIPATIONS
from fedbus_fl_server.devices.eligibility import Described, Eligibility


class Known(Described, Protocol):
    """A device as the roster has it."""

    key: int


class Candidates(NamedTuple):
    """Those online that the job may invite, and some that only lack a feature."""

    ids: list[str]
    keys: sampling.Keys
    lacking: tuple[str, ...]


class Audience:
    """`devices` and `online` are the roster's own tables, which says when they have changed."""

    def __init__(
        self, devices: Mapping[str, Known], online: Mapping[str, Known], away: Iterable[str] = ()
    ) -> None:
        self.eligibility = Eligibility(None, {})
        self._away = set(away)  # offline now, and online at some time in this job
        self._devices, self._online = devices, online
        self._follows: object = None
        self._candidates: Candidates | None = None

    def follow(self, job: JobState, blobs: Mapping[str, Buffer]) -> None:
        if (
            follows := (job.id, job.required_now, job.sections.get(PARTICIPATIONS))
        ) != self._follows:
            self._follows, self._candidates = follows, None
            self.eligibility = Eligibility(job, blobs)

    def note_change(self, id: str, *, away: bool) -> None:
        """The device has come, gone, been forgotten, or described itself anew."""
        self._candidates = None
        (self._away.add if away else self._away.discard)(id)

    def reach(self) -> Reach:
        if self.eligibility.everyone:
            return Reach(len(self._online), ())
        candidates = self.candidates()
        return Reach(len(candidates.ids), candidates.lacking)

    def candidates(self) -> Candidates:
        if self._candidates is None:
            self._candidates = self._find_candidates()
        return self._candidates

    def is_candidate(self, id: str) -> bool:
        device = self._online.get(id)
        if device is None or self.eligibility.everyone:
            return device is not None
        return bool(self.eligibility.of(np.array([device.key], np.uint64), [device])[0])

    def left_out(self) -> dict[str, str]:
        """Devices that the job is meant for and cannot invite, each with the cause."""
        gone, lacks = {id: self._devices[id] for id in self._away}, self.eligibility.lacks
        eligible = self.eligibility.of(_keys(gone), gone.values()).tolist() if gone else []
        lacking = {id: f"lacks:{lacks(self._online[id])}" for id in self.reach().lacking}
        return dict.fromkeys(compress(gone, eligible), "offline") | lacking

    def _find_candidates(self) -> Candidates:
        ids, keys = list(self._online), _keys(self._online)
        if self.eligibility.everyone:
            return Candidates(ids, keys, ())
        eligible = self.eligibility.of(keys, self._online.values())
        left_out = (ids[at] for at in np.flatnonzero(~eligible))
        lacking = (id for id in left_out if self.eligibility.lacks(self._online[id]))
        named = tuple(islice(lacking, MOST_NAMED if self.eligibility.required else 0))
        return Candidates([ids[at] for at in np.flatnonzero(eligible)], keys[eligible], named)


def _keys(devices: Mapping[str, Known]) -> sampling.Keys:
    return np.fromiter((device.key for device in devices.values()), np.uint64)
