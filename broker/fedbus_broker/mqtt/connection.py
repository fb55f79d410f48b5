"""One MQTT connection: asyncio carries the bytes, and paho encodes and decodes the packets.

Everything is QoS 0 in a clean session, since Fedbus has its own credits and repeats. A message is
delivered as it is read, so there is no inbound queue: a busy process reads less, and TCP does the
rest.
"""

import asyncio
import math
import socket
import ssl
import struct
import sys
import threading
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol, cast

import structlog
from paho.mqtt import client as mqtt
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from fedbus_broker.mqtt.address import Address, Broker, Version
from fedbus_broker.mqtt.errors import NO_ANSWER, Failure, NoRetention, cause, refusal
from fedbus_broker.mqtt.paho_adapter import PACKET_BYTES, PahoAdapter
from fedbus_core import limits
from fedbus_core.blob import Buffer
from fedbus_core.errors import FedbusError
from fedbus_core.machine.backoff import backoff
from fedbus_core.machine.machine import Publish

if TYPE_CHECKING:
    from fedbus_broker.mqtt.websocket import WebSocket

log = structlog.get_logger()

BACKLOG_BYTES = 64 * limits.MIB  # with this much unsent, publishes are dropped
TURN_BYTES = 512 * limits.KIB  # read in one turn of the loop, beyond the packet in progress
JOIN_BYTES = 16 * limits.KIB  # smaller packets of one turn share a system call
CONNECT_SECONDS = 10.0
GOODBYE_SECONDS = 2.0


_CONNECT_PROPERTIES = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
_CONNECT_PROPERTIES.MaximumPacketSize = PACKET_BYTES


class Listener(Protocol):
    """Receives a connection's events."""

    def connected(self, connection: "Connection") -> None: ...

    def received(self, topic: str, payload: bytes, retained: bool) -> None: ...

    def disconnected(self) -> None: ...


class _Scratch(threading.local):
    """The read buffer that all connections of a thread share. Each empties it before returning."""

    def __init__(self) -> None:
        self.view = memoryview(bytearray(limits.MESSAGE_BYTES + TURN_BYTES))
        # Allocating and freeing one large block raises glibc's threshold for using mmap. Below it,
        # freed memory is reused. Otherwise page faults would be most of the cost of each chunk.
        bytes(8 * limits.MIB)


_scratch = _Scratch()


class Connection(asyncio.BufferedProtocol):
    """One attempt to connect to a broker and, if it succeeds, the connection until it ends."""

    def __init__(
        self, broker: Broker, address: Address, version: Version, client_id: str, listener: Listener
    ) -> None:
        self._broker = broker
        self._address = address
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self._log = log.bind(broker=str(address), client=client_id)
        self._paho = PahoAdapter(client_id, version, self._send, listener.received)
        self._transport: asyncio.Transport | None = None
        self._socket: socket.socket | None = None  # only where it acknowledges at once
        self._websocket: WebSocket | None = None
        self._small: list[Buffer] = []  # packets that wait for the end of this turn
        self._answered = asyncio.Event()
        self._ended = asyncio.Event()
        self._failure: Failure | None = None
        self._reached = self._accepted = False
        self._leaving = False
        self._congested = False
        self._largest = math.inf  # the broker's limit on a packet
        self._retains = True
        self._warned: set[str] = set()
        self._filters: dict[str, int] = {}  # each wanted filter, and how often it was refused

        self._keepalive: float = broker.keepalive
        self._timer: asyncio.TimerHandle | None = None
        self._sent_at = self._heard_at = self._asked_at = 0.0
        self._acknowledged = math.inf  # bytes that TCP had delivered when a ping was queued

    async def open(self, will: Publish | None, ip: str | None = None) -> None:
        """Connects, or raises `Failure`. The listener hears of it before the first message.

        With `ip`, it tries only that one of the host's addresses. After a will that is not
        retained, no message is: the broker would hang up.
        """
        address, paho = self._address, self._paho
        self._retains = will is None or will.retain
        paho.on_connect = self._on_connect
        paho.on_disconnect = self._on_disconnect
        paho.on_subscribe = self._on_subscribe
        paho.username_pw_set(*self._broker.login(address))
        if will:
            paho.will_set(will.topic, will.payload, retain=will.retain)
        if address.websocket:
            from fedbus_broker.mqtt.websocket import WebSocket

            self._websocket = WebSocket(address.origin + address.path, 2 * PACKET_BYTES)
        try:
            async with asyncio.timeout(min(CONNECT_SECONDS, 2 * self._keepalive)):
                await self._reach(ip or address.host)
                properties = _CONNECT_PROPERTIES if paho.protocol == mqtt.MQTTv5 else None
                paho.connect(
                    address.host, address.port, self._broker.keepalive, properties=properties
                )
                await self._answered.wait()
        except TimeoutError:
            # Some brokers read an MQTT 5 CONNECT as 3.1.1, and wait for the rest of it.
            self._end(Failure(NO_ANSWER, maybe_version=self._transport is not None))
        except Failure as failure:
            self._end(failure)
        except (OSError, FedbusError) as error:
            self._reached |= isinstance(error, ssl.SSLError)
            self._end(Failure(cause(error)))
        except asyncio.CancelledError:
            if not self._accepted:
                self.abort()
            raise
        if self._failure and not self._accepted:
            raise self._failure

    async def _reach(self, host: str) -> None:
        """asyncio sets TCP_NODELAY, and turns to a host's next address if one does not answer."""
        address, proxy = self._address, self._broker.proxy
        way: dict[str, Any] = {"host": host, "port": address.port, "happy_eyeballs_delay": 0.25}
        if proxy:
            from fedbus_broker.mqtt.tunnel import open_tunnel

            way = {"sock": await asyncio.to_thread(open_tunnel, proxy, address, CONNECT_SECONDS)}
        if address.secure:
            way |= {"ssl": self._broker.tls(), "server_hostname": address.host}
        await self._loop.create_connection(lambda: self, **way)

    async def ended(self) -> str:
        """Wait for the connection to end, and give the cause."""
        await self._ended.wait()
        return str(self._failure)

    async def close(self) -> None:
        """Sends what is queued and disconnects cleanly, so that the will is not published."""
        self._paho.disconnect()
        self._flush()
        self._leaving = True
        # The broker hangs up first. Closing on unread data resets the connection, and the broker
        # may then lose what it has not yet read.
        try:
            async with asyncio.timeout(GOODBYE_SECONDS):
                await self._ended.wait()
        except TimeoutError:
            self.abort()

    def abort(self) -> None:
        """Drop the connection, so that the will is published."""
        self._end(Failure("dropped"))

    def publish(self, topic: str, payload: bytes, retain: bool = False) -> None:
        name = topic.encode()
        if self._congested:
            self._warn("the broker is not keeping up, so messages are dropped")
        elif len(name) + len(payload) + 8 > self._largest:  # the broker would hang up
            self._warn("a message is too large for the broker", limit=self._largest, topic=topic)
        else:
            self._paho.post(name, payload, retain and self._retains)

    def subscribe(self, filter: str) -> None:
        self._filters.setdefault(filter, 0)
        self._paho.subscribing[self._paho.subscribe(filter)[1] or 0] = filter

    def unsubscribe(self, filter: str) -> None:
        self._filters.pop(filter, None)
        self._paho.unsubscribe(filter)

    # Writing

    def _send(self, packet: Buffer) -> None:
        if len(packet) >= JOIN_BYTES:
            self._flush()
            self._write(packet)
            return
        if not self._small:
            self._loop.call_soon(self._flush)
        self._small.append(packet)

    def _flush(self) -> None:
        if self._small:
            data = b"".join(self._small)
            self._small.clear()
            self._write(data)

    def _write(self, data: Buffer) -> None:
        transport = self._transport
        if transport is None or self._leaving or transport.is_closing():
            return
        self._sent_at = monotonic()
        if self._websocket:
            self._websocket.send(data)
            data = self._websocket.outgoing()
        transport.write(memoryview(data))  # a view, so that the unsent part is copied only once

    def pause_writing(self) -> None:
        self._congested = True

    def resume_writing(self) -> None:
        self._congested = False

    # Reading

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, self._reached = cast(asyncio.Transport, transport), self._address.secure
        self._transport.set_write_buffer_limits(BACKLOG_BYTES, BACKLOG_BYTES // 2)
        if self._broker.acknowledges_at_once and sys.platform == "linux":
            self._socket = transport.get_extra_info("socket")

    def get_buffer(self, sizehint: int) -> memoryview:
        return _scratch.view[: self._paho.awaited() + TURN_BYTES]

    def buffer_updated(self, nbytes: int) -> None:
        self._heard_at = monotonic()
        if self._socket:  # the option wears off, so it is set after each read
            with suppress(OSError):  # TLS may hand over its last bytes after the socket has closed
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        data = _scratch.view[:nbytes]
        try:
            if self._websocket and self._transport:
                understood = all(map(self._paho.feed, self._websocket.receive(data)))
                if self._transport:
                    self._transport.write(self._websocket.outgoing())
            else:
                understood = self._paho.feed(data)
        except ConnectionError as error:
            self._end(Failure(cause(error)))
        except (LookupError, ValueError):
            self._end(Failure("its answer is not MQTT"))
        else:
            if not understood:
                self._end(Failure("its answer is not MQTT", maybe_version=True))

    def connection_lost(self, exc: Exception | None) -> None:
        self._end(Failure(cause(exc), maybe_version=True))

    def _on_connect(
        self, _client: Any, _data: Any, _flags: Any, reason: ReasonCode, told: Properties | None
    ) -> None:
        if reason == "Retain not supported":
            self._end(NoRetention(refusal(reason)))
        elif reason.is_failure:
            unsupported = reason == "Unsupported protocol version"
            self._end(Failure(refusal(reason, told), maybe_version=unsupported))
        elif not self._accepted and not self._failure:
            self._accepted = True
            self._largest = getattr(told, "MaximumPacketSize", math.inf)
            self._retains &= bool(getattr(told, "RetainAvailable", True))
            self._keepalive = min(self._keepalive, getattr(told, "ServerKeepAlive", 0) or math.inf)
            self._keep_alive()
            self._answered.set()
            self._listener.connected(self)

    def _on_disconnect(
        self, _client: Any, _data: Any, _flags: Any, reason: ReasonCode, told: Any
    ) -> None:
        self._end(Failure(refusal(reason, told)))

    def _on_subscribe(
        self, _client: Any, _data: Any, mid: int, reasons: list[ReasonCode], _told: Any
    ) -> None:
        """A refusal may be a passing one, as under a limit on subscriptions in a second."""
        filter = self._paho.subscribing.pop(mid, "")
        if reasons[0].is_failure and (refusals := self._filters.get(filter)) is not None:
            self._filters[filter] += 1
            if not refusals:
                event = "the broker refused a subscription; check its access rules"
                self._log.warning(event, filter=filter, reason=str(reasons[0]))
            self._loop.call_later(backoff(refusals, 0.1, 60), self._subscribe_again, filter)

    def _subscribe_again(self, filter: str) -> None:
        if filter in self._filters and not self._failure:
            self.subscribe(filter)

    # Lifetime

    def _keep_alive(self) -> None:
        """Pings after one keepalive period of silence, and hangs up after another unanswered."""
        now, period = monotonic(), self._keepalive
        due = now - 0.95 * period  # a timer may fire a little early
        if self._heard_at < self._asked_at <= due:
            if self._upload()[0] <= self._acknowledged:
                self._end(Failure("the broker fell silent"))
                return
            self._heard_at = self._asked_at  # the ping is queued behind an upload in progress
        unanswered = self._heard_at < self._asked_at
        if not unanswered and min(self._heard_at, self._sent_at) <= due:
            acknowledged, unsent = self._upload()
            self._acknowledged = acknowledged if unsent else math.inf
            self._asked_at = now
            self._paho.ping()
            unanswered = True
        since = self._asked_at if unanswered else min(self._heard_at, self._sent_at)
        self._timer = self._loop.call_later(since + period - now, self._keep_alive)

    def _upload(self) -> tuple[int, int]:
        """The bytes that the broker's TCP has acknowledged, and those that ours has yet to send."""
        if sys.platform != "linux" or not self._transport or self._transport.is_closing():
            return 0, 0
        info = self._transport.get_extra_info("socket").getsockopt(
            socket.IPPROTO_TCP, socket.TCP_INFO, 148
        )
        # tcpi_bytes_acked and tcpi_notsent_bytes, of Linux's struct tcp_info
        return struct.unpack("120xQ16xI", info.ljust(148, b"\0"))

    def _warn(self, event: str, **facts: Any) -> None:
        if event not in self._warned:
            self._warned.add(event)
            self._log.warning(event, **facts)

    def _end(self, failure: Failure) -> None:
        transport, self._transport, self._socket = self._transport, None, None
        if transport:
            transport.abort()
        if self._failure:
            return
        self._failure, failure.was_reached = failure, self._reached or self._heard_at > 0
        if self._timer:
            self._timer.cancel()
        self._answered.set()
        self._ended.set()
        if self._accepted:
            self._listener.disconnected()
