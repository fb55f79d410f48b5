"""The primary pulls the other servers' aggregates, a few at a time, and adds them up."""

from collections.abc import Callable
from functools import partial

from fedbus_core import limits
from fedbus_core.blob import Blob, Buffer
from fedbus_core.machine.role import Role
from fedbus_core.protocol.control import Offer, Step
from fedbus_core.protocol.topics import Peer
from fedbus_core.transfer.download import Window
from fedbus_core.transfer.fetcher import Fetcher
from fedbus_fl_server.aggregation.arithmetic import Sum
from fedbus_fl_server.aggregation.optimisers import Numbers
from fedbus_fl_server.aggregation.round_stats import RoundStats

MERGE_BUDGET = 32 * limits.MIB  # of aggregates on their way at once


class Merging:
    """The primary's own sum stays apart, since a new attempt may go on from it."""

    def __init__(
        self,
        role: Role,
        step: Step,
        sum: Sum,
        window: Window,
        changed: Callable[[], None],
    ) -> None:
        self.sum = sum
        self.tallies: dict[str, RoundStats] = {}
        self._role, self._window, self._changed = role, window, changed
        self._size = sum.size
        self._expected = set(step.servers) - {role.me.id}
        self._offered: set[str] = set()
        self._queue: list[tuple[str, Offer]] = []
        # One for each server, since two may offer the same bytes.
        self.fetchers: dict[str, Fetcher] = {}

    @property
    def complete(self) -> bool:
        return len(self.tallies) == len(self._expected)

    def on_offer(self, server: str, offer: Offer) -> None:
        fits = offer.sum is None or offer.sum.size == self._size
        if fits and server in self._expected and server not in self._offered:
            self._offered.add(server)
            self._queue.append((server, offer))
            self._fetch_next()

    def with_own(self, own: Sum) -> Numbers | None:
        """The sum of all servers. Run as work."""
        if self.sum.total is None:
            return own.total
        if own.total is not None:
            self.sum.total += own.total
        return self.sum.total

    def close(self) -> None:
        self._queue.clear()
        for fetcher in self.fetchers.values():
            fetcher.keep_only(())
        self._role.work(self.sum.clear, size=0)

    def _fetch_next(self) -> None:
        while self._queue and len(self.fetchers) < max(1, MERGE_BUDGET // max(self._size, 1)):
            server, offer = self._queue.pop(0)
            fetcher = self.fetchers[server] = Fetcher(self._role, window=self._window)
            parts: dict[Blob, Buffer] = {}
            for blob in filter(None, (offer.tally, offer.sum)):
                done = partial(self._on_part, server, offer, parts, blob)
                fetcher.want(blob, [Peer("server", server)], done)

    def _on_part(
        self, server: str, offer: Offer, parts: dict[Blob, Buffer], blob: Blob, data: Buffer
    ) -> None:
        parts[blob] = data
        if offer.tally not in parts or (offer.sum and offer.sum not in parts):
            return

        def merge() -> RoundStats:
            tally = RoundStats.decode(parts.pop(offer.tally))
            if offer.sum:
                self.sum.merge(parts.pop(offer.sum))
            return tally

        self._role.work(merge, partial(self._merged, server), size=self._size)

    def _merged(self, server: str, tally: RoundStats) -> None:
        self.tallies[server] = tally
        self.fetchers.pop(server, None)
        self._fetch_next()
        self._changed()
