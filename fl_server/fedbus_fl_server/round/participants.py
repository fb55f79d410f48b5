"""Which of this server's devices take part in a round, and how far each has come."""

import bisect
import math
import struct
from collections.abc import Iterator, Sequence

import numpy as np

from fedbus_core import sampling
from fedbus_core.job_state import JobState
from fedbus_core.protocol.control import MOST_RANKS
from fedbus_fl_server.devices.roster import Roster

REPEAT_SECONDS = 2.0
ASK_AGAIN_SECONDS = 30.0
GRACE_SECONDS = 5.0  # for an invited device to answer, and for one that dropped off to return


class Admission:
    def __init__(self, roster: Roster, server: str, job: JobState) -> None:
        self.pending: dict[str, tuple[float, float]] = {}  # invited: first and last time
        self.passed: set[str] = set()  # invited, and declined or silent
        self.admitted: set[str] = set()
        self.owing: set[str] = set()  # admitted, with no outcome yet
        self.away: set[str] = set()  # owing, and off the broker
        self.closed = False
        self._roster, self._server, self._seed, self._round = (
            roster,
            server,
            job.seed,
            job.round + 1,
        )
        self._staleness = job.settings.max_staleness
        self._servers: Sequence[str] = ()
        self._queue: list[tuple[int, str]] = []  # the uninvited, by minus their rank
        self._ask_at = math.inf
        self._queued: set[str] = set()

    @property
    def uninvited(self) -> int:
        return len(self._queue)

    def stays_home(self, servers: Sequence[str]) -> bool:
        """Whether all that this server has admitted may still count, and here alone."""
        if not self._roster.revoked.isdisjoint(self.admitted):
            return False
        keys = np.fromiter(map(sampling.key, self.admitted), np.uint64)
        return bool(sampling.at_home(keys, self._server, servers).all())

    def reopen(self, servers: Sequence[str], now: float) -> None:
        """Begin an attempt with these servers on this broker. Those admitted stay so."""
        self._servers, self.closed, self._ask_at = servers, False, now + ASK_AGAIN_SECONDS
        self.pending.clear()
        self.passed.clear()
        ids, keys = self._roster.candidates()
        home = np.flatnonzero(sampling.at_home(keys, self._server, servers))
        ranks = -sampling.ranks(keys[home], self._seed, self._round).astype(np.int64)
        if self._staleness:  # work that is already done goes first
            waiting = (self._roster.online[ids[at]].waiting for at in home.tolist())
            oldest = self._round - self._staleness
            ranks[[round is not None and round >= oldest for round in waiting]] = 0
        order = np.argsort(ranks)
        places = zip(ranks[order].tolist(), home[order].tolist(), strict=True)
        self._queue = [(rank, ids[at]) for rank, at in places if ids[at] not in self.admitted]
        self._queued = {id for _, id in self._queue}

    def arrive(self, id: str) -> None:
        """A device came online during the round."""
        known = id in self._queued or id in self.pending or id in self.admitted
        if known or not self._servers or not self._roster.is_candidate(id):
            return
        keys = np.array([sampling.key(id)], np.uint64)
        if sampling.at_home(keys, self._server, self._servers)[0]:
            bisect.insort(self._queue, (-int(sampling.ranks(keys, self._seed, self._round)[0]), id))
            self._queued.add(id)
            self.passed.discard(id)

    def invite(self, cutoff: int, now: float) -> Iterator[str]:
        while self._queue and -self._queue[-1][0] <= cutoff and not self.closed:
            _, id = self._queue.pop()
            self._queued.remove(id)
            if id in self._roster.online:
                self.pending[id] = now, now
                yield id

    def next_ranks(self, count: int) -> bytes:
        ranks = [-rank for rank, _ in self._queue[: -min(count, MOST_RANKS) - 1 : -1]]
        return struct.pack(f"<{len(ranks)}Q", *ranks)

    def admit(self, id: str) -> bool:
        """Whether the device is in the round. Asking twice counts once."""
        if id in self.admitted:
            return True
        if self.closed or (id not in self.pending and id not in self.passed):
            return False
        self.pending.pop(id, None)
        self.passed.discard(id)
        self.admitted.add(id)
        self.owing.add(id)
        return True

    def pass_over(self, id: str) -> None:
        if self.pending.pop(id, None):
            self.passed.add(id)

    def settle(self, id: str) -> None:
        """The round no longer waits for this device."""
        self.owing.discard(id)
        self.away.discard(id)

    def close(self) -> None:
        self.closed = True
        self.pending.clear()

    def overdue(self, now: float) -> list[str]:
        """Pass over those who stayed silent, and return those to invite again."""
        again = []
        for id, (first, last) in list(self.pending.items()):
            if now - first >= GRACE_SECONDS:
                self.pass_over(id)
                self._roster.leave(id)
            elif now - last >= REPEAT_SECONDS:
                self.pending[id] = first, now
                again.append(id)
        return again

    def ask_again(self, now: float) -> None:
        """A round that is still open after this long needs those who declined."""
        if self.passed and not self.closed and now >= self._ask_at:
            for id in sorted(self.passed):
                self.arrive(id)
            self._ask_at = now + ASK_AGAIN_SECONDS

    def gone(self, now: float) -> list[str]:
        """Those who dropped off and have not come back in time."""
        self.away -= {id for id in self.away if id in self._roster.online}
        devices = self._roster.devices
        lefts = {id: devices[id].left if id in devices else None for id in sorted(self.away)}
        return [id for id, left in lefts.items() if left is None or now - left >= GRACE_SECONDS]
