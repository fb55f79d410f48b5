"""The embedded broker's process: `python -m fedbus_broker.local.embedded HOST PORT`.

It is amqtt, patched where it breaks MQTT rules that Fedbus relies on. It lets anyone connect, so it
is for loopback only.
"""

import asyncio
import logging
import sys
from functools import partial
from typing import Any

from amqtt.broker import Broker
from amqtt.mqtt.connect import ConnectPayload
from paho.mqtt.matcher import MQTTMatcher

LEVEL = 4  # MQTT 3.1.1, the only version that amqtt speaks


class _Filters(dict[str, Any]):
    """amqtt's subscriptions, indexed by topic so that a message is not tried on every filter."""

    def __init__(self) -> None:
        self.tree: Any = MQTTMatcher()  # type: ignore[no-untyped-call]

    def __setitem__(self, filter: str, holders: Any) -> None:
        super().__setitem__(filter, holders)
        self.tree[filter] = holders

    def __delitem__(self, filter: str) -> None:
        super().__delitem__(filter)
        del self.tree[filter]


class _Broker(Broker):  # type: ignore[misc]
    """amqtt's broker, patched to handle packets in order and to forget closed sessions."""

    def __init__(self, bind: str) -> None:
        anonymous = "amqtt.plugins.authentication.AnonymousAuthPlugin"
        super().__init__(
            {
                "listeners": {"default": {"type": "tcp", "bind": bind}},
                "plugins": {anonymous: {"allow_anonymous": True}},
            }
        )
        self._sending: set[asyncio.Task[Any]] = set()

    async def start(self) -> None:
        await super().start()
        self._subscriptions = _Filters()

    async def _initialize_client_session(self, *arguments: Any) -> tuple[Any, Any]:
        # amqtt queues each kind of packet apart, so a publish overtakes earlier subscriptions,
        # and a disconnect discards earlier publishes. These act on a packet as it arrives.
        handler, session = await super()._initialize_client_session(*arguments)
        handler.handle_subscribe = partial(self._subscribe, handler, session)
        handler.handle_unsubscribe = partial(self._unsubscribe, handler, session)
        handler.handle_publish = partial(self._publish, handler.handle_publish, session)
        return handler, session

    async def _subscribe(self, handler: Any, session: Any, packet: Any) -> None:
        wanted = packet.payload.topics
        granted = [await self.add_subscription((filter, 0), session) for filter, _ in wanted]
        await handler.mqtt_acknowledge_subscription(packet.variable_header.packet_id, granted)
        for filter, _ in wanted:
            await super()._publish_retained_messages_for_subscription((filter, 0), session)

    async def _unsubscribe(self, handler: Any, session: Any, packet: Any) -> None:
        for filter in packet.payload.topics:
            if self._del_subscription(filter, session) and not self._subscriptions[filter]:
                del self._subscriptions[filter]
        await handler.mqtt_acknowledge_unsubscription(packet.variable_header.packet_id)

    async def _publish(self, acknowledge_and_queue: Any, session: Any, packet: Any) -> None:
        if packet.qos:
            await acknowledge_and_queue(packet)
            return
        await self._broadcast_message(session, packet.topic_name, packet.data)
        if packet.retain_flag:
            await self.retain_message(session, packet.topic_name, packet.data, 0)

    async def _broadcast_message(self, _sender: Any, topic: str, data: bytes, *_: Any) -> None:
        # amqtt's version formats the whole payload for a log line, and sends a copy per filter.
        sessions = {
            session.client_id: session
            for holders in self._subscriptions.tree.iter_match(topic)
            for session, _qos in holders
        }
        for session in sessions.values():
            if session.transitions.state == "connected" and (handler := self._get_handler(session)):
                task = asyncio.create_task(handler.mqtt_publish(topic, data, 0, retain=False))
                self._sending.add(task)
                task.add_done_callback(self._sending.discard)

    async def _publish_retained_messages_for_subscription(self, *_: Any) -> None:
        """Disabled: amqtt would send a new client the retained messages of others' filters."""

    async def _handle_disconnect(self, session: Any, *arguments: Any) -> None:
        # amqtt keeps a clean session for ever.
        await super()._handle_disconnect(session, *arguments)
        if session.clean_session and self._sessions.get(session.client_id, [None])[0] is session:
            await self._delete_session(session.client_id)


def _refuse_other_versions() -> None:
    """Makes amqtt refuse an MQTT 5 CONNECT. It would read it as 3.1.1, and wait for ever."""
    read = ConnectPayload.from_stream

    async def from_stream(reader: Any, fixed: Any, variable: Any) -> Any:
        if variable.proto_level == LEVEL:
            return await read(reader, fixed, variable)
        await reader.read(fixed.remaining_length - variable.bytes_length)
        return ConnectPayload("refused", "", b"")

    ConnectPayload.from_stream = from_stream


async def serve(host: str, port: str) -> None:
    _refuse_other_versions()
    broker = _Broker(f"{host}:{port}")
    await broker.start()
    print("amqtt running", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    logging.disable()
    asyncio.run(serve(*sys.argv[1:]))
