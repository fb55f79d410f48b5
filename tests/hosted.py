"""A proxy that makes a Mosquitto behave as hosted brokers do. It reads MQTT, so it takes no TLS."""

import asyncio
import random
import re
import threading
import time
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

CONNECT, PUBLISH, SUBSCRIBE, SUBACK = 1, 3, 8, 9


@dataclass(frozen=True)
class Quirks:
    """Limits are for each connection and direction."""

    jitter: float = 0  # seconds by which a message to a client may be passed by later ones
    messages: float | None = None  # in any second. Further ones are dropped.
    rate: float | None = None  # bytes a second. Further ones are delayed.
    payload: int | None = None  # a larger one ends the connection
    levels: int | None = None  # and so does a topic of more
    retained_seconds: float = 0  # a topic's retained message that comes sooner is dropped
    subscription_lag: float = 0  # after its SUBACK
    refusals: int = 0  # of each filter on a connection, before it is granted
    dots_are_slashes: bool = False  # in the topics that clients get
    refuses_dots: bool = False  # in a subscription, and hangs up on one in a message's topic
    refuses_dotted_clients: bool = False
    reason: str | None = None  # with which every MQTT 5 client is refused


AWS = Quirks(
    jitter=0.001,
    messages=100,
    rate=512_000,
    payload=128 * 1024,
    levels=8,
    retained_seconds=1,
    subscription_lag=0.2,
)


def packet(first, body):
    size, length = len(body), bytearray()
    while size > 127:
        length.append(size & 127 | 128)
        size >>= 7
    return bytes([first, *length, size]) + body


async def read_packet(reader):
    first, size = (await reader.readexactly(1))[0], 0
    for shift in range(0, 28, 7):
        digit = (await reader.readexactly(1))[0]
        size |= (digit & 127) << shift
        if digit < 128:
            break
    return first, await reader.readexactly(size)


def topic_in(body):
    return body[2 : 2 + int.from_bytes(body[:2])]


class Hosted:
    """A context manager that runs in a thread of its own. `dropped` counts by the limit."""

    def __init__(self, target, quirks):
        self.quirks, self.port = quirks, urlsplit(target).port
        self.dropped, self.passed, self.retained_at = Counter(), Counter(), {}
        self.random = random.Random(0)
        self._loop = asyncio.new_event_loop()

    def __enter__(self):
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        serve = asyncio.start_server(self._link, "127.0.0.1", backlog=1024)
        self._server = asyncio.run_coroutine_threadsafe(serve, self._loop).result()
        self.url = f"mqtt://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    def __exit__(self, *_):
        async def close():
            self._server.close()
            links = asyncio.all_tasks() - {asyncio.current_task()}
            for link in links:
                link.cancel()
            await asyncio.gather(*links, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _link(self, from_client, client):
        from_broker, broker = await asyncio.open_connection("127.0.0.1", self.port)
        link = Link(self, client, broker)
        tasks = [
            asyncio.create_task(link.carry(from_client, link.up, "up")),
            asyncio.create_task(link.carry(from_broker, link.down, "down")),
        ]
        with suppress(asyncio.CancelledError):
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        client.close(), broker.close()


class Link:
    def __init__(self, proxy, client, broker):
        self._proxy, self._quirks, self._client, self._broker = proxy, proxy.quirks, client, broker
        self._is_five, self._answered, self._refused = False, set(), Counter()

    async def carry(self, reader, forward, way):
        quirks, recent, free_at = self._quirks, deque(), 0.0
        with suppress(EOFError, OSError):
            while True:
                first, body = await read_packet(reader)
                if quirks.rate:
                    free_at = max(free_at, time.monotonic() - 0.05) + len(body) / quirks.rate
                    await asyncio.sleep(free_at - time.monotonic())
                if first >> 4 == PUBLISH:
                    now = time.monotonic()
                    while recent and recent[0] <= now - 1:
                        recent.popleft()
                    if quirks.messages and len(recent) >= quirks.messages:
                        self._proxy.dropped[way] += 1
                        continue
                    recent.append(now)
                    self._proxy.passed[way] += len(body)
                forward(first, body)

    def up(self, first, body):
        quirks, kind, proxy = self._quirks, first >> 4, self._proxy
        if kind == CONNECT:
            self._is_five = body[6] == 5
            if quirks.refuses_dotted_clients and re.search(rb"fedbus:[\w:-]*\.", body):
                raise EOFError
            if quirks.reason:
                words = b"\x1f" + len(quirks.reason).to_bytes(2) + quirks.reason.encode()
                self._client.write(packet(0x20, bytes([0, 0x87, len(words)]) + words))
                raise EOFError
        elif kind == PUBLISH:
            topic, now = topic_in(body), time.monotonic()
            is_large = quirks.payload and len(body) - len(topic) - 3 > quirks.payload
            if quirks.refuses_dots and b"." in topic:
                raise EOFError
            if is_large or (quirks.levels and topic.count(b"/") >= quirks.levels):
                raise EOFError
            if first & 1 and quirks.retained_seconds:
                if now - proxy.retained_at.get(topic, 0) < quirks.retained_seconds:
                    proxy.dropped["retained"] += 1
                    return
                proxy.retained_at[topic] = now
        elif kind == SUBSCRIBE and quirks.refuses_dots and b"." in body[4:]:
            self._client.write(packet(0x90, body[:2] + bytes(self._is_five) + b"\x80"))
            return
        elif kind == SUBSCRIBE and (quirks.subscription_lag or quirks.refusals):
            self._refused[body[2:]] += 1
            is_refused = self._refused[body[2:]] <= quirks.refusals
            self._client.write(
                packet(0x90, body[:2] + bytes(self._is_five) + bytes([0x80 * is_refused]))
            )
            if not is_refused:
                self._answered.add(body[:2])
                self._later(quirks.subscription_lag, self._broker, packet(first, body))
            return
        self._broker.write(packet(first, body))

    def down(self, first, body):
        quirks, kind = self._quirks, first >> 4
        if kind == SUBACK and body[:2] in self._answered:
            return
        if kind == PUBLISH and quirks.dots_are_slashes:
            topic = topic_in(body)
            body = body[:2] + topic.replace(b".", b"/") + body[2 + len(topic) :]
        delay = quirks.jitter * self._proxy.random.random() if kind == PUBLISH else 0
        self._later(delay, self._client, packet(first, body))

    @staticmethod
    def _later(seconds, writer, data):
        def write():
            if not writer.is_closing():
                writer.write(data)

        asyncio.get_running_loop().call_later(seconds, write) if seconds else write()
