"""paho's client without its I/O. All use of paho's internals is here, each with its reason."""

from collections.abc import Callable
from typing import Any

import structlog
from paho.mqtt import client as mqtt
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode
from paho.mqtt.properties import VariableByteIntegers

from fedbus_broker.mqtt.address import Version
from fedbus_core import limits
from fedbus_core.blob import Buffer

log = structlog.get_logger()

PACKET_BYTES = 2 * limits.MESSAGE_BYTES  # a larger inbound packet is never held in memory
RETAIN = 1  # a flag of PUBLISH

OK = MQTTErrorCode.MQTT_ERR_SUCCESS
PUBLISH, SUBACK, UNSUBACK = int(mqtt.PUBLISH), int(mqtt.SUBACK), int(mqtt.UNSUBACK)


class _Inbox:
    """Stands in for paho's socket, which it reads a byte at a time."""

    __slots__ = ("data", "position")

    def __init__(self) -> None:
        self.data: Buffer = b""
        self.position = 0

    def recv(self, size: int) -> Buffer:
        start = self.position
        self.position = start + size
        if data := self.data[start : start + size]:
            return data
        raise BlockingIOError

    def setblocking(self, blocking: bool) -> None:
        pass

    def close(self) -> None:
        pass


class PahoAdapter(mqtt.Client):
    """Encodes and decodes MQTT packets with paho, and leaves the socket to the caller.

    `send` is called with each packet for the broker, and `deliver` with each message that `feed`
    decodes.
    """

    def __init__(
        self,
        client_id: str,
        version: Version,
        send: Callable[[Buffer], None],
        deliver: Callable[[str, bytes, bool], None],
    ) -> None:
        self._five = version == "5"
        super().__init__(
            CallbackAPIVersion.VERSION2,
            client_id,
            protocol=mqtt.MQTTv5 if self._five else mqtt.MQTTv311,
            reconnect_on_failure=False,
        )
        self.subscribing: dict[int, str] = {}  # filters that await their answer, by packet id
        self._inbox = _Inbox()
        self._send = send
        self._deliver = deliver

    def feed(self, data: Buffer) -> bool:
        """Handle these bytes from the broker. False if they are not MQTT."""
        inbox = self._inbox
        inbox.data, inbox.position = data, 0
        size = len(data)
        while inbox.position < size:
            if self._packet_read() > 0:
                return False
        inbox.data = b""
        # MQTT 3.1.1 cannot ask the broker to hold back a huge packet, so its bytes are discarded.
        if self._in_packet["remaining_length"] > PACKET_BYTES:
            self._in_packet["packet"].clear()
        return True

    def awaited(self) -> int:
        """How many bytes of the packet being read have yet to arrive."""
        return self._in_packet["to_process"]

    def post(self, topic: bytes, payload: bytes, retain: bool) -> None:
        # `publish` makes a threading.Condition for each message, which doubles its cost.
        self._raise_for_invalid_topic(topic)
        self._send_publish(0, topic, payload, 0, retain)

    def ping(self) -> None:
        # paho's own keepalive wants to be polled, and takes a slow upload for a dead link.
        self._send_pingreq()

    def _create_socket(self) -> Any:
        # paho would block to look up, connect and shake hands.
        return self._inbox

    def _packet_queue(self, command: int, packet: Buffer, *_: Any, **__: Any) -> MQTTErrorCode:
        # paho would make a system call for each packet, and copy the rest after each partial one.
        self._send(packet)
        return OK

    def _packet_handle(self) -> MQTTErrorCode:
        # paho copies a payload four times, and builds its table of MQTT 5 properties for each
        # packet. So it gets no PUBLISH, and no successful SUBACK or UNSUBACK. Properties are
        # skipped: paho would hang up over some that any device can send.
        incoming = self._in_packet
        command, packet = incoming["command"], incoming["packet"]
        if incoming["remaining_length"] > PACKET_BYTES:
            log.warning("dropped an oversized message", bytes=incoming["remaining_length"])
            return OK
        if command & 0xF0 == PUBLISH:
            start = topic_end = 2 + (packet[0] << 8 | packet[1])  # at QoS 0 there is no packet id
            if self._five:
                start += sum(VariableByteIntegers.decode(packet[start : start + 4]))  # type: ignore[no-untyped-call]
            payload = bytes(memoryview(packet)[start:])
            self._deliver(packet[2:topic_end].decode(), payload, bool(command & RETAIN))
            return OK
        if command == SUBACK and packet[-1] == 0:
            self.subscribing.pop(int.from_bytes(packet[:2]), None)
            return OK
        if command == UNSUBACK:
            return OK
        return super()._packet_handle()
