"""Keeps a connection to limits on the bytes and the messages of a second.

A broker's own limits hold for each direction. An operator's cap holds for both together.

A peer uploads large data only when the server pulls it, so delaying pulls limits incoming traffic.
Heartbeats and triggers count toward the limits on bytes, but never wait for them.
"""

import asyncio
import math
from time import monotonic

from fedbus_broker.mqtt.connection import Connection
from fedbus_broker.mqtt.quotas import Quotas
from fedbus_core import limits
from fedbus_core.machine.machine import Publish
from fedbus_core.protocol import wire
from fedbus_core.protocol.topics import Topics
from fedbus_core.protocol.transfer import Pull

BURST_SECONDS = 0.1
PULL_BYTES = 256  # no pull is longer
# The shares of a limit on messages that go out evenly, and at once. The rest is left for a network
# that brings two seconds' messages closer together.
EVEN_SHARE, BURST_SHARE = 0.92, 0.04
NEWS = "state", "report"  # topics on which each message outdates the last
NEWS_MESSAGES = 20  # one in so many may be of such a topic, while others are waiting
RETAIN_SECONDS = 1.05  # brokers that count messages also take a retained one only this often


class ByteLimit:
    """So many bytes a second, as a token bucket."""

    def __init__(self, rate: float) -> None:
        self.rate = rate
        self.free_at = 0.0  # when it next allows a message

    def pay(self, size: int) -> None:
        self.free_at = max(self.free_at, monotonic() - BURST_SECONDS) + size / self.rate


class Throttle:
    """Stands between a shell and its connection. It sends in this order what has to wait:

    1. what keeps the fleet together, such as heartbeats
    2. downloads and answers, since if a broadcast stalls, its devices each fetch their own copy
    3. invitations, so that no more work is begun than can be served
    4. pulls
    """

    def __init__(self, topics: Topics, quotas: Quotas, cap: float = math.inf) -> None:
        """`cap` is the operator's, in bytes a second."""
        burst = min(cap, quotas.throughput) * BURST_SECONDS
        self.chunk = int(min(limits.CHUNK_BYTES, max(limits.KIB, burst)))
        self.messages, self._root = quotas.messages, topics.root
        self._limits_bytes = burst < math.inf
        self._in, self._out = ByteLimit(quotas.throughput), ByteLimit(quotas.throughput)
        self._both = ByteLimit(cap)
        self._connection: Connection | None = None
        # Each is keyed by topic and payload, so repeats are dropped. On a topic of NEWS the key's
        # payload is empty, so a newer message replaces the one that waits.
        self._urgent: dict[tuple[str, bytes], Publish] = {}
        self._answers: dict[tuple[str, bytes], Publish] = {}
        self._patient: dict[tuple[str, bytes], Publish] = {}
        self._pulls: dict[tuple[str, str], Pull] = {}  # by topic and blob
        self._message_at = 0.0  # when the limit on messages next allows one
        self._news_at: dict[str, float] = {}
        self._retain_at: dict[str, float] = {}
        self._prepaid = 0  # bytes counted when they were pulled, which have yet to arrive
        self._timer: asyncio.TimerHandle | None = None

    @property
    def holds_up(self) -> bool:
        """Whether any patient message has yet to go out."""
        return bool(self._patient)

    def use(self, connection: Connection | None) -> None:
        self._connection, self._prepaid = connection, 0
        for queue in self._urgent, self._answers, self._patient, self._pulls:
            queue.clear()

    def publish(self, message: Publish) -> None:
        topic, payload = message.topic, message.payload
        levels = topic.removeprefix(self._root).split("/")
        # An inbox, an echo, or a broadcast on round/ROUND/model/SERVER.
        is_transfer = levels[0] in ("to", "echo") or levels[::2] == ["round", "model"]
        if not is_transfer:
            self._urgent[topic, b"" if levels[0] in NEWS else payload] = message
        elif pull := _as_pull(payload):
            self._want(topic, pull)
        else:
            (self._patient if message.patient else self._answers)[topic, payload] = message
        self._release()

    def received(self, topic: str, size: int) -> None:
        if not topic.startswith(f"{self._root}echo/"):  # an echo was counted when it was sent
            covered = min(size, self._prepaid)
            self._prepaid -= covered
            self._pay(self._in, size - covered)

    def flush(self) -> None:
        """Before the connection is closed, so that a goodbye is not lost."""
        while self._urgent:
            self._send(self._urgent.pop(next(iter(self._urgent))))

    def _pay(self, direction: ByteLimit, size: int) -> None:
        direction.pay(size)
        self._both.pay(size)

    def _want(self, topic: str, pull: Pull) -> None:
        """Queues a pull. It extends a waiting pull that it follows on from, or else replaces it."""
        waiting = self._pulls.get((topic, pull.name))
        if waiting and waiting.end == pull.start:
            pull = pull.model_copy(update={"start": waiting.start})
        self._pulls[topic, pull.name] = pull

    def _release(self) -> None:
        while self._connection and (self._urgent or self._has_transfers):
            now = monotonic()
            due = {key: self._due(*key) for key in self._urgent}
            answer_at = max(self._out.free_at, self._both.free_at) if self._answers else math.inf
            pull_at = max(self._in.free_at, self._both.free_at)
            # An invitation leads to traffic each way.
            invite_at = max(self._out.free_at, pull_at) if self._patient else math.inf
            first = min(*due.values(), answer_at, invite_at, pull_at if self._pulls else math.inf)
            if (at := max(first, self._message_at)) > now:
                self._wake(at)
                return
            if key := next((key for key in due if due[key] <= now), None):
                self._send(self._urgent.pop(key))
                if not key[1]:
                    self._news_at[key[0]] = now + NEWS_MESSAGES / self.messages
            elif min(answer_at, invite_at) <= now:
                queue = self._answers or self._patient
                self._send(queue.pop(next(iter(queue))))
            else:
                self._send(self._next_pull())

    @property
    def _has_transfers(self) -> bool:
        return bool(self._answers or self._patient or self._pulls)

    def _due(self, topic: str, payload: bytes) -> float:
        """When the urgent message with this key may go. Only news ever waits for transfers."""
        return self._news_at.get(topic, 0.0) if self._has_transfers and not payload else 0.0

    def _wake(self, at: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(at - monotonic(), self._release)

    def _send(self, message: Publish) -> None:
        assert self._connection
        now, retain = monotonic(), message.retain
        if self.messages < math.inf:
            earliest = now - BURST_SHARE / EVEN_SHARE
            self._message_at = max(self._message_at, earliest) + 1 / (EVEN_SHARE * self.messages)
            if retain := retain and self._retain_at.get(message.topic, 0.0) <= now:
                self._retain_at[message.topic] = now + RETAIN_SECONDS
        self._pay(self._out, len(message.payload))
        self._connection.publish(message.topic, message.payload, retain)

    def _next_pull(self) -> Publish:
        """At most one chunk of the oldest pull, so that a large one does not block the rest."""
        key, pull = next(iter(self._pulls.items()))
        end = min(pull.end, pull.start + self.chunk) if self._limits_bytes else pull.end
        if end < pull.end:
            self._pulls[key] = pull.model_copy(update={"start": end})
        else:
            del self._pulls[key]
        self._prepaid += end - pull.start
        self._pay(self._in, end - pull.start)
        return Publish(key[0], pull.model_copy(update={"end": end}).encode())


def _as_pull(payload: bytes) -> Pull | None:
    try:
        message = wire.decode(payload, {Pull.type: Pull}) if len(payload) <= PULL_BYTES else None
    except wire.Dropped:
        return None
    return message if isinstance(message, Pull) else None
