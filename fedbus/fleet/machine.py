"""What the state machines for certificates and revocations have in common."""

from typing import TypeVar, cast

from fedbus_core.machine.machine import Machine
from fedbus_core.protocol import wire
from fedbus_core.protocol.wire import Message

M = TypeVar("M", bound=Message)


class SimpleMachine(Machine):
    """A machine with nothing to prepare and no last will. It stops as soon as it is asked to."""

    def on_start(self) -> None:
        pass

    def will(self) -> None:
        return None

    def on_disconnect(self) -> None:
        pass

    def on_timer(self) -> None:
        pass

    def on_stop(self) -> None:
        self.stopped = True


def decode(payload: bytes, *kinds: type[M]) -> M | None:
    """The message, or None unless it is a valid one of these kinds."""
    try:
        return cast(M, wire.decode(payload, {kind.type: kind for kind in kinds}))
    except wire.Dropped:
        return None
