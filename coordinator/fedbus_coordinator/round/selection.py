"""The selection: the rank cut-off that takes in as many devices as the first threshold.

The leader says how many devices it is short of, the servers answer with their lowest ranks not yet
invited, and the cut-off rises. The same exchange opens a round and replaces a device that passed.
"""

import struct
from collections.abc import Sequence

from fedbus_coordinator.round.counter import Counter
from fedbus_core.protocol.control import EVERYONE, MOST_RANKS, RoundCounts


class Selection:
    """A round's cut-off, and how many devices it still lacks."""

    def __init__(self, threshold: int, connected: int) -> None:
        self.number = 0  # counts the changes, so that a server's answer names its question
        self.cutoff, self.shortfall = (EVERYONE, 0) if threshold >= connected else (0, threshold)

    def answered(self, servers: Sequence[RoundCounts]) -> bool:
        return all(server.selection == self.number for server in servers)

    def fill(self, threshold: int, counter: Counter, servers: Sequence[RoundCounts]) -> bool:
        """Whether the servers have something new to hear."""
        missing = threshold - counter.requests - counter.pending if counter.uninvited else 0
        if not self.answered(servers) or (missing <= 0 and not self.shortfall):
            return False
        lowest = self._lowest(servers)[: max(missing, 0)]
        self.cutoff = max([self.cutoff, *lowest])
        self.shortfall = max(missing - len(lowest), 0)
        self.number += 1
        return True

    def _lowest(self, servers: Sequence[RoundCounts]) -> list[int]:
        lists = [struct.unpack_from(f"<{len(s.ranks) // 8}Q", s.ranks) for s in servers]
        # A server that sent a full list may have more ranks just above its last one. So only ranks
        # up to the lowest such end are sure to be the lowest of the fleet.
        full = min(self.shortfall, MOST_RANKS)
        horizon = min((r[-1] for r in lists if r and len(r) >= full), default=EVERYONE)
        return sorted(rank for ranks in lists for rank in ranks if rank <= horizon)
