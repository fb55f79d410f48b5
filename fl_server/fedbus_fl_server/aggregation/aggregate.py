"""What a round collects: a value that adds, so that one server or many is the same code."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from fedbus_core import limits
from fedbus_core.blob import Buffer
from fedbus_core.protocol.device import Announcement
from fedbus_core.screening import Baseline, Scales

# The primary keeps an aggregate up to this size after it has proposed, in case the attempt fails.
# A larger one gives its memory to the new model, and a new attempt asks for the updates again.
LARGEST_KEPT = 256 * limits.MIB


class Update(Protocol):
    """The bytes that a device has uploaded. They may be on disk, and then a slice reads them."""

    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> Buffer: ...


@dataclass(frozen=True, slots=True)
class Contribution:
    """One device's answer to a round, with what screening has decided about it."""

    device: str
    announcement: Announcement
    staleness: int  # how often the model has changed since the device got it
    scales: Scales
    baseline: Baseline | None
    tags: tuple[str, ...] = ()  # the device's


class Encoded(NamedTuple):
    """An aggregate on its way to the primary."""

    head: Any  # small, and of types that msgpack takes
    body: Buffer | None = None  # of the aggregate's `size`


class Aggregate(Protocol):
    """The sum of some devices' contributions. Call it from `Work` only."""

    size: int  # bytes in the body

    def add_scores(self, device: str, announcement: Announcement) -> None:
        """Once for each device that scored the round's model, whatever becomes of its update."""

    def add(self, contribution: Contribution, update: Update) -> str | None:
        """Returns the reason to refuse the update, if there is one."""

    def merge(self, other: Encoded) -> None:
        """Add another server's aggregate. Its body may be taken over."""

    def encode(self) -> Encoded: ...

    def clear(self) -> None:
        """Let go of the body now. The garbage collector comes too seldom for its size."""


def serves_once(aggregate: Aggregate) -> bool:
    """Whether the primary uses it up to make its proposal."""
    return aggregate.size > LARGEST_KEPT
