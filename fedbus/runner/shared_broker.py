"""A run on someone else's broker disturbs no fleet there, and leaves no retained message."""

import secrets
from collections.abc import Iterable
from contextlib import suppress

from fedbus.client.client import Client
from fedbus.client.connection import ConnectionOptions
from fedbus.client.unannounced import UnannouncedRole
from fedbus_core.errors import FedbusError
from fedbus_core.protocol.control import HEARTBEAT
from fedbus_core.protocol.topics import Peer, Topics

QUIET_SECONDS = 0.25


async def check_vacant(connection: ConnectionOptions) -> None:
    """Checks that the broker answers and, if the user named a fleet, that the name is free."""
    async with Client(connection) as client:
        await client.look(0 if connection.fleet is None else HEARTBEAT)
        if connection.fleet is not None and client.last_known:
            raise FedbusError(
                f"The broker already has a fleet {connection.fleet!r}. Use `fedbus submit` to "
                "train on it, or leave --fleet out to run beside it."
            )


async def sweep(connection: ConnectionOptions, members: Iterable[Peer]) -> None:
    with suppress(FedbusError):  # the broker has gone
        await connection.shell([Sweeper(connection.topics, members)], patience=0).run()


class Sweeper(UnannouncedRole):
    """Erases a finished run's retained messages, including wills that arrive meanwhile."""

    def __init__(self, topics: Topics, members: Iterable[Peer]) -> None:
        super().__init__(Peer("operator", secrets.token_hex(6)), topics)
        self._own = {topics.state, *(topics.status(*member) for member in members)}
        self._quiet_at = 0.0

    def on_connect(self) -> None:
        self.subscribe(self.topics.state, self.topics.status("+", "+"))
        for topic in self._own:
            self._erase(topic)

    def on_message(self, topic: str, payload: bytes, retained: bool) -> None:
        if payload and not retained and topic in self._own:
            self._erase(topic)

    def tick(self) -> None:
        self.stopped = self.due(self._quiet_at)

    def _erase(self, topic: str) -> None:
        self.publish(topic, b"", retain=True)
        self._quiet_at = self.now + QUIET_SECONDS
        self.wake(self._quiet_at)
