"""The counter: the requests that all servers together have received, and what became of them."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedbus_core.protocol.control import RoundCounts


@dataclass(frozen=True, slots=True)
class Counter:
    """The sums of the servers' `RoundCounts`, under the same names."""

    requests: int = 0
    pending: int = 0
    uninvited: int = 0
    working: int = 0
    owing: int = 0
    announced: int = 0
    held: int = 0
    updates: int = 0

    @classmethod
    def of(cls, servers: Sequence[RoundCounts]) -> "Counter":
        return cls(*(sum(getattr(server, name) for server in servers) for name in cls.__slots__))
