"""A cap on the bytes that a server, and the peers that it pulls from, put through the broker.

A peer uploads large data only when the server pulls it, so delaying pulls caps incoming traffic
too. Heartbeats and triggers count toward the cap, but are never delayed.
"""

import asyncio
from time import monotonic

from fedbus_broker.mqtt.connection import Connection
from fedbus_core import limits
from fedbus_core.protocol import wire
from fedbus_core.protocol.topics import Topics
from fedbus_core.protocol.transfer import Pull

BURST_SECONDS = 0.1
PULL_BYTES = 256  # no pull is longer


class Throttle:
    """Stands between a shell and its connection, and delays transfers to keep to a byte rate."""

    def __init__(self, rate: float, topics: Topics) -> None:
        """`rate` is bytes a second."""
        self.chunk = int(min(limits.CHUNK_BYTES, max(limits.KIB, rate * BURST_SECONDS)))
        self._rate = rate
        self._root = topics.root
        self._connection: Connection | None = None
        self._queue: dict[tuple[str, bytes], None] = {}  # an ordered set, so repeats are dropped
        self._pulls: dict[tuple[str, str], Pull] = {}  # by topic and blob
        self._free_at = 0.0  # when the rate next allows a message
        self._prepaid = 0  # bytes counted when they were pulled, which have yet to arrive
        self._timer: asyncio.TimerHandle | None = None

    def use(self, connection: Connection | None) -> None:
        self._connection, self._prepaid = connection, 0
        self._queue.clear()
        self._pulls.clear()

    def publish(self, topic: str, payload: bytes, retain: bool = False) -> None:
        levels = topic.removeprefix(self._root).split("/")
        if levels[0] in ("to", "echo") or levels[::2] == ["round", "model"]:
            if pull := _as_pull(payload):
                self._want(topic, pull)
            else:
                self._queue[topic, payload] = None
            if self._timer is None:
                self._release()
        elif self._connection:
            self._pay(len(payload))
            self._connection.publish(topic, payload, retain)

    def received(self, topic: str, size: int) -> None:
        if not topic.startswith(f"{self._root}echo/"):  # an echo was counted when it was sent
            covered = min(size, self._prepaid)
            self._prepaid -= covered
            self._pay(size - covered)

    def _pay(self, size: int) -> None:
        self._free_at = max(self._free_at, monotonic() - BURST_SECONDS) + size / self._rate

    def _want(self, topic: str, pull: Pull) -> None:
        """Queues a pull. It extends a waiting pull that it follows on from, or else replaces it."""
        waiting = self._pulls.get((topic, pull.name))
        if waiting and waiting.end == pull.start:
            pull = pull.model_copy(update={"start": waiting.start})
        self._pulls[topic, pull.name] = pull

    def _release(self) -> None:
        self._timer = None
        while (self._queue or self._pulls) and self._connection:
            if (wait := self._free_at - monotonic()) > 0:
                self._timer = asyncio.get_running_loop().call_later(wait, self._release)
                return
            # Downloads go first: if a broadcast stalls, its devices each fetch their own copy.
            topic, payload = self._next_message() if self._queue else self._next_pull()
            self._pay(len(payload))
            self._connection.publish(topic, payload)

    def _next_message(self) -> tuple[str, bytes]:
        message = next(iter(self._queue))
        del self._queue[message]
        return message

    def _next_pull(self) -> tuple[str, bytes]:
        """At most one chunk of the oldest pull, so that a large one does not block the rest."""
        key, pull = next(iter(self._pulls.items()))
        end = min(pull.end, pull.start + self.chunk)
        if end < pull.end:
            self._pulls[key] = pull.model_copy(update={"start": end})
        else:
            del self._pulls[key]
        self._prepaid += end - pull.start
        self._pay(end - pull.start)
        return key[0], pull.model_copy(update={"end": end}).encode()


def _as_pull(payload: bytes) -> Pull | None:
    try:
        message = wire.decode(payload, {Pull.type: Pull}) if len(payload) <= PULL_BYTES else None
    except wire.Dropped:
        return None
    return message if isinstance(message, Pull) else None
