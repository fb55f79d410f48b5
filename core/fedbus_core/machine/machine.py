"""The contract between a role and whatever drives it: the asyncio shell, or a simulator.

A role is a state machine without I/O. The driver sets `now`, hands it one event, and then carries
out `effects` in order and arranges to call `on_timer` at `deadline`. Any publish may be lost.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from fedbus_core import limits

LIGHT_BYTES = limits.MIB  # up to this, arithmetic is quicker on the loop, with its data in cache

T = TypeVar("T")


@dataclass(slots=True)
class Publish:
    """Send a message to the broker."""

    topic: str
    payload: bytes
    retain: bool = False
    patient: bool = False  # it begins new work, so under a limit other messages may go first


@dataclass(slots=True)
class Subscribe:
    """A subscription. It ends with the connection. On some brokers it begins a little late."""

    filter: str


@dataclass(slots=True)
class Unsubscribe:
    """End a subscription."""

    filter: str


@dataclass(slots=True)
class Work:
    """Computing or disk access.

    `run` is called off the event loop, after its lane's earlier work. Its result goes to `done`,
    or the `Exception` that it raised to `failed`. Either call is an event, and within a lane they
    come in the order of the work. Work runs whether connected or not.
    """

    run: Callable[[], Any]
    done: Callable[[Any], None]
    failed: Callable[[Exception], None]
    light: bool = False  # cheaper than a thread hop, so it may run on the loop when its turn comes
    lane: str = "main"  # work that may hang has a lane of its own, and holds up no other


Effect = Publish | Subscribe | Unsubscribe | Work


def _crash(error: Exception) -> NoReturn:
    raise error


class Machine(ABC):
    """A state machine that takes events and leaves effects."""

    def __init__(self) -> None:
        self.now = 0.0  # seconds on a monotonic clock
        self.effects: list[Effect] = []
        self.deadline = math.inf
        self.stopped = False  # set when the machine has nothing more to do or say
        # Where the driver keeps to a broker's limits: the messages that it sends in a second, and
        # whether patient ones are still waiting to go out.
        self.most_messages, self.is_held_up = math.inf, False

    def subscribe(self, *filters: str) -> None:
        self.effects += map(Subscribe, filters)

    def unsubscribe(self, filter: str) -> None:
        self.effects.append(Unsubscribe(filter))

    def work(
        self,
        run: Callable[[], T],
        done: Callable[[T], None] = lambda _: None,
        failed: Callable[[Exception], None] = _crash,
        *,
        size: float = math.inf,
        lane: str = "main",
    ) -> None:
        """For work that never blocks, give `size`, the bytes it touches: small work runs inline."""
        self.effects.append(Work(run, done, failed, size <= LIGHT_BYTES, lane))

    def soon(self, event: Callable[[], None]) -> None:
        """Have `event` called after those that the driver has at hand."""
        self.work(lambda: None, lambda _: event(), size=0, lane="self")

    def wake(self, when: float) -> None:
        """Have `on_timer` called at this time or earlier. Each such call must ask again."""
        self.deadline = min(self.deadline, when)

    def due(self, when: float) -> bool:
        """Whether the time has come. If not, `on_timer` will come by then."""
        if self.now < when:
            self.wake(when)
        return self.now >= when

    @abstractmethod
    def on_start(self) -> None:
        """The first event, before any connection."""

    @abstractmethod
    def will(self) -> Publish | None:
        """The last will for the next connection. Asked before each attempt to connect."""

    @abstractmethod
    def on_connect(self) -> None:
        """A new connection, with no subscriptions."""

    @abstractmethod
    def on_disconnect(self) -> None: ...

    @abstractmethod
    def on_message(self, topic: str, payload: bytes, retained: bool) -> None:
        """`retained` marks a stored message that a new subscription brought, not a live one."""

    @abstractmethod
    def on_timer(self) -> None: ...

    @abstractmethod
    def on_stop(self) -> None:
        """Asked to stop. Events go on until the machine sets `stopped`."""
