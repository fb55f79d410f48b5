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
# How each kind's norm may grow with a device's examples. Large steps of SGD add up like a random
# walk (0.5), small ones like a straight line (1), and a counter like the steps.
GROWTH = (0.75, 0.75, 1.0)
# Updates shrink as a model settles, but a device with new data still has far to go. So the typical
# norm never falls below this share of the largest that the job has had.
FLOOR = 0.5

Norm = Annotated[float, Field(ge=0, le=1e30)]
Norms = tuple[Amount, Amount, Amount]
Scales = tuple[float, ...]
_PACKED = struct.Struct("<4f")


class UpdateStats(NamedTuple):
    examples: float
    norms: Sequence[float]  # of the delta's trained tensors, statistics and counters


class Baseline(Value):
    examples: Annotated[float, Field(gt=0)]
    norms: Norms
    floor: Norms = (0, 0, 0)

    @classmethod
    def of(cls, claims: Sequence[UpdateStats]) -> "Baseline":
        examples = _median(claim.examples for claim in claims) or 1.0
        a, b, c = (_typical_norm(claims, examples, kind) for kind in range(len(GROWTH)))
        return cls(examples=examples, norms=(a, b, c), floor=(FLOOR * a, FLOOR * b, FLOOR * c))

    def after(self, before: "Baseline | None") -> "Baseline":
        """The limits for the next round."""
        if before is None:
            return self
        return Baseline(
            examples=self.examples,
            norms=_larger(self.norms, before.floor),
            floor=_larger(self.floor, before.floor),
        )

    def widened(self, other: "Baseline | None") -> "Baseline":
        if other is None:
            return self
        examples = max(self.examples, other.examples)
        return Baseline(examples=examples, norms=_larger(self.norms, other.norms))

    def judge(self, claim: UpdateStats) -> Scales | str:
        """What to multiply each kind's part by, or the reason to refuse the update."""
        if claim.examples > MOST_EXAMPLES * self.examples:
            return "too_many_examples"
        scales = []
        for kind, norm in enumerate(claim.norms):
            typical = self.norms[kind] * _growth(claim, self.examples, kind)
            if norm > REFUSE_PAST * typical and (typical or not kind):
                return "too_large"
            scales.append(SCALE_PAST * typical / norm if norm > SCALE_PAST * typical else 1.0)
        return tuple(scales)


def pack_claims(claims: Iterable[UpdateStats]) -> bytes:
    return b"".join(_PACKED.pack(claim.examples, *claim.norms) for claim in claims)


def unpack_claims(data: bytes) -> list[UpdateStats]:
    whole = data[: len(data) - len(data) % _PACKED.size]
    return [UpdateStats(row[0], row[1:]) for row in _PACKED.iter_unpack(whole)]


def _larger(these: Norms, those: Norms) -> Norms:
    a, b, c = map(max, these, those)
    return a, b, c


def _typical_norm(claims: Sequence[UpdateStats], examples: float, kind: int) -> float:
    norms = [claim.norms[kind] / _growth(claim, examples, kind) for claim in claims]
    if kind and 2 * norms.count(0) > len(norms):  # most devices leave these tensors alone
        return 0.0
    return _median(norms)


def _growth(claim: UpdateStats, typical_examples: float, kind: int) -> float:
    return math.pow(max(1.0, claim.examples / typical_examples), GROWTH[kind])


def _median(values: Iterable[float]) -> float:
    """Zeros say nothing of scale. By logarithms, so that one of two devices cannot set it."""
    logs = [math.log(value) for value in values if 0 < value < math.inf]
    return math.exp(statistics.median(logs)) if logs else 0.0
