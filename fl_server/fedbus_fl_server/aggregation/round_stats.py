"""All of an aggregate but its sum. Tallies add, so one server or many is the same code."""

from dataclasses import dataclass, field
from functools import cache
from itertools import zip_longest

import msgpack
from pydantic import TypeAdapter

from fedbus_core import limits
from fedbus_core.blob import Buffer
from fedbus_core.task import SKIPPED_ROWS, Scores
from fedbus_fl_server.aggregation.participation_counts import entries

MOST_NAMED = 20
MOST_REASONS = 32
SUMMED = ("requests", "examples", "late", "scaled", "bytes_up", "bytes_down", "claims", "devices")


@dataclass
class RoundStats:
    servers: dict[str, int] = field(default_factory=dict)  # updates, by server
    requests: int = 0
    examples: int = 0
    weights: list[float] = field(default_factory=list)  # of each group's updates
    late: int = 0
    scaled: int = 0
    bytes_up: int = 0
    bytes_down: int = 0
    slowest: float = 0.0
    timed_out: bool = False
    refused: dict[str, int] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    scores: Scores = field(default_factory=dict)  # here: the weighted sum, and the weights' sum
    claims: bytes = b""
    devices: bytes = b""  # a ledger entry for each device that counted

    @property
    def updates(self) -> int:
        return sum(self.servers.values())

    def refuse(self, reason: str, count: int = 1) -> None:
        if reason not in self.refused and len(self.refused) >= MOST_REASONS:
            reason = "other"
        self.refused[reason] = self.refused.get(reason, 0) + count

    def name(self, device: str, fault: str) -> None:
        if len(self.faults) < MOST_NAMED:
            self.faults[device] = fault

    def score(self, name: str, total: float, weight: float) -> None:
        if name in self.scores or len(self.scores) < limits.METRICS:
            old_total, old_weight = self.scores.get(name, (0.0, 0.0))
            self.scores[name] = old_total + total, old_weight + weight

    def metrics(self) -> dict[str, float]:
        scores = sorted(self.scores.items())
        return {n: total / (1 if n == SKIPPED_ROWS else w) for n, (total, w) in scores if w > 0}

    def counts_twice(self) -> bool:
        """Whether two servers hold one device, as when its id is in use at two sites."""
        keys = entries(self.devices)["key"].tolist()
        return len(set(keys)) < len(keys)

    def add(self, other: "RoundStats") -> None:
        self.servers |= other.servers
        self.weights = list(map(sum, zip_longest(self.weights, other.weights, fillvalue=0.0)))
        for name in SUMMED:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.slowest = max(self.slowest, other.slowest)
        self.timed_out |= other.timed_out
        for reason, count in other.refused.items():
            self.refuse(reason, count)
        for device, fault in other.faults.items():
            self.name(device, fault)
        for name, (total, weight) in other.scores.items():
            self.score(name, total, weight)

    def encode(self) -> bytes:
        return bytes(msgpack.packb(vars(self)))

    @staticmethod
    def decode(data: Buffer) -> "RoundStats":
        return _adapter().validate_python(msgpack.unpackb(data))


@cache
def _adapter() -> TypeAdapter[RoundStats]:
    return TypeAdapter(RoundStats)
