"""Sets the same limits on updates for all servers.

A round opens with the previous round's limits. An update past them, and any update in round 1,
waits for the medians of this round's announcements. So the limits move when most devices do.
"""

from collections.abc import Sequence

from fedbus_coordinator.round.counter import Counter
from fedbus_coordinator.round.timer import Timer
from fedbus_core.protocol.control import RoundCounts
from fedbus_core.screening import Baseline, unpack_stats

PATIENCE = 0.5  # seconds to wait for the rest once most have announced, so that runs repeat


class UpdateLimits:
    """A round's baseline, and whether it is final."""

    def __init__(self, previous: Baseline | None, min_updates: int) -> None:
        self.baseline = previous
        self.final = False
        self.stats_wanted = False
        self._min_updates = min_updates
        self._most_since: float | None = None

    def decide(
        self, counter: Counter, servers: Sequence[RoundCounts], timer: Timer, now: float
    ) -> bool:
        """Whether the servers have something new to hear."""
        if self.final or not counter.held:
            return False
        if not self.stats_wanted:
            self.stats_wanted = True
            return True
        if any(server.announced and not server.update_stats for server in servers):
            return False
        outstanding = counter.working + counter.pending
        most = counter.announced > outstanding
        if most and self._most_since is None:
            self._most_since = now
        waited = self._most_since is not None and now >= self._most_since + PATIENCE
        half_time = timer.elapsed(now) >= timer.seconds / 2
        enough = counter.announced >= self._min_updates
        if outstanding and not (enough and (waited or half_time)):
            return False
        if most or self.baseline is None:
            stats = [one for server in servers for one in unpack_stats(server.update_stats)]
            self.baseline = Baseline.of(stats).widened(self.baseline)
        self.final, self.stats_wanted = True, False
        return True
