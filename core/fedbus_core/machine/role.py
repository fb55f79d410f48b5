"""What all roles share: an address, a session, typed messages, work and waking."""

import math
from collections import Counter
from collections.abc import Callable
from random import Random
from typing import Any, TypeVar

import structlog

from fedbus_core.machine.machine import Machine, Publish
from fedbus_core.protocol import wire
from fedbus_core.protocol.device import Status
from fedbus_core.protocol.topics import Peer, Topics, check_id
from fedbus_core.protocol.wire import Dropped, Message
from fedbus_core.version import RELEASE

M = TypeVar("M", bound=Message)


class Role(Machine):
    """A machine that speaks the protocol: an agent, a server, a coordinator or an operator."""

    def __init__(self, me: Peer, topics: Topics, random: Random | None = None) -> None:
        super().__init__()
        check_id(me.id, f"the id of a {me.role}")
        self.me = me
        self.topics = topics
        self.random = random or Random()
        self.log = structlog.get_logger().bind(**{me.role: me.id})
        self.session = self.nonce()
        self.connected = False
        self.dropped: Counter[str] = Counter()
        self._types: dict[str, type[Message]] = {}
        self._handlers: dict[str, Callable[[Peer, Any], None]] = {}

    def nonce(self) -> str:
        return f"{self.random.getrandbits(48):012x}"

    def handle(self, kind: type[M], handler: Callable[[Peer, M], None]) -> None:
        self._types[kind.type] = kind
        self._handlers[kind.type] = handler

    def on_message(self, topic: str, payload: bytes, retained: bool) -> None:
        if retained or not payload:  # a stored message may be from any time
            return
        if (heard := self.read(topic, payload)) is not None:
            self.dispatch(*heard)

    def dispatch(self, sender: Peer, message: Message) -> None:
        self._handlers[message.type](sender, message)

    def read(self, topic: str, payload: bytes) -> tuple[Peer, Message] | None:
        try:
            message = wire.decode(payload, self._types)
            sender = self.topics.sender(topic)
            if sender is None or sender.role not in message.senders:
                raise Dropped("wrong_sender")
        except Dropped as reason:
            self.on_dropped(topic, str(reason))
            return None
        return sender, message

    def on_dropped(self, topic: str, reason: str) -> None:
        self.dropped[reason] += 1
        count = self.dropped[reason]
        if count.bit_count() == 1:  # ever more rarely, so that a flood cannot fill the log
            self.log.warning("dropped", reason=reason, topic=topic[:200], count=count)

    def publish(
        self, topic: str, message: Message | bytes, *, retain: bool = False, patient: bool = False
    ) -> None:
        payload = message if isinstance(message, bytes) else message.encode()
        self.effects.append(Publish(topic, payload, retain, patient))

    def inbox(self, peer: Peer) -> str:
        return self.topics.inbox(peer, *self.me)

    def tell(self, peer: Peer, message: Message) -> None:
        self.publish(self.inbox(peer), message)

    def tell_daemon(self, peer: Peer, message: Message) -> None:
        """It may be this very one, as when the primary is a key holder. That needs no broker."""
        if peer == self.me:
            self.soon(lambda: self.dispatch(peer, message))
        else:
            self.tell(peer, message)

    def on_timer(self) -> None:
        self.deadline = math.inf
        self.tick()

    def tick(self) -> None:
        raise NotImplementedError

    def will(self) -> Publish | None:
        self.session = self.nonce()
        status = Status(online=False, session=self.session)
        return Publish(self.topics.status(*self.me), status.encode(), retain=True)

    def say(self, online: bool, **details: Any) -> None:
        status = Status(online=online, session=self.session, version=RELEASE, **details)
        self.publish(self.topics.status(*self.me), status, retain=True)

    def on_connect(self) -> None:
        self.connected = True

    def on_disconnect(self) -> None:
        self.connected = False

    def on_stop(self) -> None:
        self.say(online=False, clean=True)
        self.stopped = True
