"""A connection that publishes at QoS 1, to learn what a broker allows and how fast it answers."""

import asyncio
import secrets
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import Any, NamedTuple

from paho.mqtt.reasoncodes import ReasonCode

from fedbus_broker.mqtt.address import Address, Broker, Version
from fedbus_broker.mqtt.connection import Connection
from fedbus_broker.mqtt.errors import NO_ANSWER, Failure, cause
from fedbus_broker.mqtt.negotiation import connect

ALERT_SECONDS = 2.0
ECHO_SECONDS = 0.5
ACK_SECONDS = 10.0
SLOWEST_RATE = 20_000  # bytes a second; the wait for an ack allows for a link this slow

OnMessage = Callable[[str, bytes, bool], None]  # a topic, its payload, and whether it is retained


class Ack(NamedTuple):
    """The broker's PUBACK for one message: its reason code, and when it arrived."""

    reason: str  # MQTT 3.1.1 always says "Success"
    at: float


class Probe(Connection):
    """The connection of `fedbus doctor`. It waits for the broker to acknowledge each message."""

    def __init__(self, broker: Broker, address: Address, version: Version, client_id: str) -> None:
        super().__init__(broker, address, version, client_id, self)
        self.version = version
        self.on_message: OnMessage | None = None
        self.heard: asyncio.Queue[bytes] = asyncio.Queue(1)
        self._acks: dict[int, asyncio.Future[Ack]] = {}
        self._paho.on_publish = self._on_ack

    async def send(self, *messages: tuple[str, bytes]) -> list[Ack]:
        """Publishes the messages together. Raises `Failure` if the broker leaves any unanswered."""
        if self._failure:
            raise self._failure
        acks = []
        for topic, payload in messages:
            acks.append(self._loop.create_future())
            self._acks[self._paho.publish(topic, payload, qos=1).mid] = acks[-1]
        seconds = ACK_SECONDS + sum(len(payload) for _, payload in messages) / SLOWEST_RATE
        await asyncio.wait(acks, timeout=seconds)
        if not all(ack.done() and not ack.cancelled() for ack in acks):
            raise self._failure or Failure(NO_ANSWER)
        return [ack.result() for ack in acks]

    def was_refused(self, filter: str) -> bool:
        return bool(self._filters.get(filter))

    async def echo(self, topic: str) -> str | None:
        """The topic on which a message to `topic` comes back, if it does."""
        heard: asyncio.Future[str] = self._loop.create_future()
        self.on_message = lambda topic, *_: None if heard.done() else heard.set_result(topic)
        self.subscribe(topic)
        with suppress(Failure):
            await self.send((topic, b""))
            await asyncio.wait([heard], timeout=ECHO_SECONDS)
        return heard.result() if heard.done() else None

    def connected(self, connection: Connection) -> None:
        pass

    def received(self, topic: str, payload: bytes, retained: bool) -> None:
        if self.on_message:
            self.on_message(topic, payload, retained)
        if payload and not retained and self.heard.empty():
            self.heard.put_nowait(payload)

    def disconnected(self) -> None:
        for ack in self._acks.values():
            ack.cancel()

    def _on_ack(self, _client: Any, _data: Any, mid: int, reason: ReasonCode, _: Any) -> None:
        if ack := self._acks.pop(mid, None):
            ack.set_result(Ack(str(reason), monotonic()))


@asynccontextmanager
async def probe(
    broker: Broker, address: Address, client_id: str | None = None
) -> AsyncIterator[Probe]:
    """Opens a `Probe`, falling back to MQTT 3.1.1 if need be. Raises `Failure` if it cannot."""

    async def attempt(address: Address, version: Version, ip: str | None) -> Probe:
        connection = Probe(
            broker, address, version, client_id or f"fedbus:doctor:{secrets.token_hex(4)}"
        )
        try:
            await connection.open(None, ip)
        except Failure as failure:
            if failure.maybe_version and address.secure and not broker.proxy:
                await _hear_alert(broker, address)
            raise
        return connection

    connection = await connect(broker, address, attempt)
    try:
        yield connection
    finally:
        await connection.close()


async def dot_fault(
    broker: Broker, address: Address, client_id: str | None, topic: str, name: str
) -> str | None:
    """RabbitMQ takes a dot in a topic for a slash, and older NATS servers refuse it.

    It tries below `topic`, on its own connections, since a broker may hang up on what it forbids.
    """
    dotted, cause = f"{topic}/a.b", None
    async with probe(broker, address, client_id) as connection:
        heard = await connection.echo(dotted)
    if heard not in (None, dotted):
        cause = "turns a dot in a topic into a slash"
    elif heard is None and connection.was_refused(dotted):  # for the dot, or by an access rule
        async with probe(broker, address, client_id) as connection:
            if await connection.echo(dotted.replace(".", "-")):
                cause = "refuses a dot in a topic"
    return cause and f"This broker {cause}, so {name!r} cannot work. Use a name without a dot."


async def _hear_alert(broker: Broker, address: Address) -> None:
    """Connects without writing, and raises `Failure` if the broker sends a TLS alert.

    TLS 1.3 refuses a client's certificate after the handshake. A client that has already written
    may see only a reset, and never the reason.
    """
    try:
        async with asyncio.timeout(ALERT_SECONDS):
            reader, writer = await asyncio.open_connection(
                address.host, address.port, ssl=broker.tls()
            )
            try:
                await reader.read(1)
            finally:
                writer.transport.abort()
    except ssl.SSLError as error:
        raise Failure(cause(error)) from None
    except OSError:
        pass
