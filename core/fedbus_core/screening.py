"""The limits that keep a faulty device from ruining the model.

Each update is announced with a claim. The medians of a round's claims say what is typical, and an
update is judged by how far past that it lies.
"""

import math
import statistics
import struct
from collections.abc import Iterable, Sequence
from typing import Annotated, NamedTuple

from pydantic import Field

from fedbus_core.values import Amount, Value

SCALE_PAST = 4.0  # times the typical norm
REFUSE_PAST = 8.0
MOST_EXAMPLES = 1000.0  # times the typical count
# How each kind's norm may grow with a device's examples. Steps of SGD add up like a random walk,
# and a counter adds up like the steps.
GROWTH = (0.5, 0.5, 1.0)

Norm = Annotated[float, Field(ge=0, le=1e30)]
Scales = tuple[float, ...]
_PACKED = struct.Struct("<4f")


class Claim(NamedTuple):
    examples: float
    norms: Sequence[float]  # of the delta's trained tensors, statistics and counters


class Typical(Value):
    examples: Annotated[float, Field(gt=0)]
    norms: tuple[Amount, Amount, Amount]

    @classmethod
    def of(cls, claims: Sequence[Claim]) -> "Typical":
        examples = _median(claim.examples for claim in claims) or 1.0
        a, b, c = (
            _median(claim.norms[kind] / _growth(claim, examples, kind) for claim in claims)
            for kind in range(len(GROWTH))
        )
        return cls(examples=examples, norms=(a, b, c))

    def widened(self, other: "Typical | None") -> "Typical":
        if other is None:
            return self
        a, b, c = map(max, self.norms, other.norms)
        return Typical(examples=max(self.examples, other.examples), norms=(a, b, c))

    def judge(self, claim: Claim) -> Scales | str:
        """What to multiply each kind's part by, or the reason to refuse the update."""
        if claim.examples > MOST_EXAMPLES * self.examples:
            return "too_many_examples"
        scales = []
        for kind, norm in enumerate(claim.norms):
            typical = self.norms[kind] * _growth(claim, self.examples, kind)
            if norm > REFUSE_PAST * typical:
                return "too_large"
            scales.append(SCALE_PAST * typical / norm if norm > SCALE_PAST * typical else 1.0)
        return tuple(scales)


def pack_claims(claims: Iterable[Claim]) -> bytes:
    return b"".join(_PACKED.pack(claim.examples, *claim.norms) for claim in claims)


def unpack_claims(data: bytes) -> list[Claim]:
    whole = data[: len(data) - len(data) % _PACKED.size]
    return [Claim(row[0], row[1:]) for row in _PACKED.iter_unpack(whole)]


def _growth(claim: Claim, typical_examples: float, kind: int) -> float:
    return math.pow(max(1.0, claim.examples / typical_examples), GROWTH[kind])


def _median(values: Iterable[float]) -> float:
    """Zeros say nothing of scale. By logarithms, so that one of two devices cannot set it."""
    logs = [math.log(value) for value in values if 0 < value < math.inf]
    return math.exp(statistics.median(logs)) if logs else 0.0
