"""The sample: the rank cut-off that takes in as many devices as the first threshold.

The leader says how many devices it is short of, the servers answer with their lowest ranks not yet
invited, and the cut-off rises. The same exchange opens a round and replaces a device that passed.
"""

import struct
from collections.abc import Sequence

from fedbus_coordinator.round.counter import Counter
from fedbus_core.protocol.control import EVERYONE, MOST_RANKS, Progress


class Sample:
    def __init__(self, threshold: int, connected: int) -> None:
        self.draw = 0
        self.cutoff, self.short = (EVERYONE, 0) if threshold >= connected else (0, threshold)

    def answered(self, servers: Sequence[Progress]) -> bool:
        return all(server.draw == self.draw for server in servers)

    def fill(self, threshold: int, counter: Counter, servers: Sequence[Progress]) -> bool:
        """Whether the servers have something new to hear."""
        missing = threshold - counter.requests - counter.pending if counter.uninvited else 0
        if not self.answered(servers) or (missing <= 0 and not self.short):
            return False
        lowest = self._lowest(servers)[: max(missing, 0)]
        self.cutoff = max([self.cutoff, *lowest])
        self.short = max(missing - len(lowest), 0)
        self.draw += 1
        return True

    def _lowest(self, servers: Sequence[Progress]) -> list[int]:
        lists = [struct.unpack_from(f"<{len(s.ranks) // 8}Q", s.ranks) for s in servers]
        # Past the end of a list that was cut short, its server may have lower ranks than others'.
        full = min(self.short, MOST_RANKS)
        horizon = min((r[-1] for r in lists if r and len(r) >= full), default=EVERYONE)
        return sorted(rank for ranks in lists for rank in ranks if rank <= horizon)
