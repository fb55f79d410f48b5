"""Sets the same limits on updates for all servers.

A round opens with the previous round's limits. An update past them, and any update in round 1,
waits for the medians of this round's claims. So the limits move when most devices do.
"""

from collections.abc import Sequence

from fedbus_coordinator.round.counter import Counter
from fedbus_coordinator.round.timer import Timer
from fedbus_core.protocol.control import Progress
from fedbus_core.screening import Baseline, unpack_claims

PATIENCE = 0.5  # seconds to wait for the rest once most have announced, so that runs repeat


class UpdateLimits:
    def __init__(self, previous: Baseline | None, min_updates: int) -> None:
        self.typical = previous
        self.final = False
        self.claims_wanted = False
        self._min_updates = min_updates
        self._most_since: float | None = None

    def decide(
        self, counter: Counter, servers: Sequence[Progress], timer: Timer, now: float
    ) -> bool:
        """Whether the servers have something new to hear."""
        if self.final or not counter.held:
            return False
        if not self.claims_wanted:
            self.claims_wanted = True
            return True
        if any(server.claimed and not server.claims for server in servers):
            return False
        outstanding = counter.working + counter.pending
        most = counter.claimed > outstanding
        if most and self._most_since is None:
            self._most_since = now
        waited = self._most_since is not None and now >= self._most_since + PATIENCE
        half_time = timer.elapsed(now) >= timer.seconds / 2
        enough = counter.claimed >= self._min_updates
        if outstanding and not (enough and (waited or half_time)):
            return False
        if most or self.typical is None:
            claims = [claim for server in servers for claim in unpack_claims(server.claims)]
            self.typical = Baseline.of(claims).widened(self.typical)
        self.final, self.claims_wanted = True, False
        return True
