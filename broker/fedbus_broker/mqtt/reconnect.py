"""Keeps a connection to the broker, trying again for as long as it takes."""

import asyncio
import random
from collections.abc import Callable
from time import monotonic
from typing import NoReturn

import structlog

from fedbus_broker.mqtt.address import Address, Broker, Version
from fedbus_broker.mqtt.connection import Connection, Listener
from fedbus_broker.mqtt.errors import Failure, NoRetention
from fedbus_core.errors import FedbusError
from fedbus_core.machine.backoff import backoff
from fedbus_core.machine.machine import Publish

log = structlog.get_logger()

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 4.0  # seconds
STEADY_SECONDS = 1.0  # a connection that ends sooner does not reset the back-off

_random = random.SystemRandom()  # not `random`, which a trainer may seed alike on all devices


class Reconnector:
    """Connects to the first address that answers, and again with back-off after each loss."""

    def __init__(
        self,
        broker: Broker,
        client_id: str,
        listener: Listener,
        will: Callable[[], Publish | None],
        patience: float | None,
    ) -> None:
        self._broker = broker
        self._client_id = client_id
        self._listener = listener
        self._will = will
        self._patience = patience
        self._retries = 0  # since the last steady connection
        self._causes: dict[Address, str] = {}  # since the last connection

    async def run(self) -> NoReturn:
        """Runs until cancelled, or raises after `patience` seconds without a connection.

        Cancelling it does not close the open connection: the listener must do that.
        """
        while True:
            try:
                async with asyncio.timeout(self._patience or None):
                    address, connection = await self._connect()
            except TimeoutError:
                raise self._unreachable() from None
            self._causes.clear()
            log.info("connected", broker=str(address), client=self._client_id)
            began = monotonic()
            cause = await connection.ended()
            log.warning("lost the broker", broker=str(address), client=self._client_id, cause=cause)
            if monotonic() - began > STEADY_SECONDS:
                self._retries = 0
            await self._back_off()

    async def _connect(self) -> tuple[Address, Connection]:
        while True:
            for address in self._broker.addresses:
                try:
                    return address, await self._negotiate(address)
                except Failure as failure:
                    self._note(address, str(failure))
            if self._patience == 0:
                raise self._unreachable()
            await self._back_off()

    async def _negotiate(self, address: Address) -> Connection:
        try:
            return await self._attempt(address, self._broker.version or "5")
        except Failure as failure:
            if self._broker.version or not failure.maybe_version:
                raise
        return await self._attempt(address, "3.1.1")

    async def _attempt(self, address: Address, version: Version) -> Connection:
        will = self._will()
        try:
            return await self._open(address, version, will)
        except NoRetention:
            return await self._open(address, version, will and Publish(will.topic, will.payload))

    async def _open(self, address: Address, version: Version, will: Publish | None) -> Connection:
        connection = Connection(self._broker, address, version, self._client_id, self._listener)
        await connection.open(will)
        return connection

    async def _back_off(self) -> None:
        pause = backoff(self._retries, FIRST_PAUSE, LONGEST_PAUSE)
        self._retries += 1
        await asyncio.sleep(pause * _random.uniform(0.5, 1))

    def _note(self, address: Address, cause: str) -> None:
        # Only a new cause is logged. Text after a semicolon, such as the time, is not compared.
        news = self._causes.get(address, "").partition(";")[0] != cause.partition(";")[0]
        self._causes[address] = cause
        if news and self._patience is None:
            log.warning(
                "waiting for the broker", broker=str(address), client=self._client_id, cause=cause
            )

    def _unreachable(self) -> FedbusError:
        tried = " or ".join(
            f"{address} ({self._causes.get(address, 'no answer')})"
            for address in self._broker.addresses
        )
        return FedbusError(
            f"Cannot connect to the broker at {tried}. Check --broker, and that the broker runs."
        )
