"""MQTT's bytes inside WebSocket frames. (paho's own wrapper blocks, and masks byte by byte.)"""

from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.protocol import State
from websockets.typing import Subprotocol
from websockets.uri import parse_uri

from fedbus_core.blob import Buffer

NUDGE_BYTES = 1000


class WebSocket:
    """The client side of a WebSocket, without I/O: wraps and unwraps MQTT's bytes."""

    def __init__(self, url: str, largest: int) -> None:
        self._protocol = ClientProtocol(
            parse_uri(url), subprotocols=[Subprotocol("mqtt")], max_size=largest
        )
        self._protocol.send_request(self._protocol.connect())
        self._waiting: list[Buffer] = []  # for the handshake to end

    def send(self, data: Buffer) -> None:
        self._waiting.append(data)

    def receive(self, data: Buffer) -> list[Buffer]:
        """The MQTT bytes in `data`. Raises `ConnectionError` if the handshake or a frame is bad."""
        protocol = self._protocol
        protocol.receive_data(bytes(data))
        if error := protocol.handshake_exc or protocol.parser_exc:
            raise ConnectionError(f"WebSocket: {error}")
        if len(data) >= NUDGE_BYTES and protocol.state is State.OPEN:
            # Mosquitto 2.0 sends 4 KB each time that it wakes, which is ten times a second unless
            # a client speaks. A pong needs no answer.
            protocol.send_pong(b"")
        return [
            event.data
            for event in protocol.events_received()
            if isinstance(event, Frame) and event.opcode in (Opcode.BINARY, Opcode.CONT)
        ]

    def outgoing(self) -> bytes:
        if self._protocol.state is State.OPEN:
            for data in self._waiting:
                self._protocol.send_binary(bytes(data))
            self._waiting.clear()
        return b"".join(self._protocol.data_to_send())
