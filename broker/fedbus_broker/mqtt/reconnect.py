"""Keeps a connection to the broker, trying again for as long as it takes."""

import asyncio
import random
from collections.abc import Callable
from time import monotonic
from typing import NoReturn

import structlog

from fedbus_broker.mqtt.address import Address, Broker, Version
from fedbus_broker.mqtt.connection import Connection, Listener
from fedbus_broker.mqtt.errors import NO_ANSWER, Failure, NoRetention
from fedbus_broker.mqtt.negotiation import connect
from fedbus_core.errors import FedbusError
from fedbus_core.machine.backoff import backoff
from fedbus_core.machine.machine import Publish

log = structlog.get_logger()

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 4.0  # seconds
# On a metered link, attempts that the broker turns away may use this share of the day's bytes.
REFUSED_SHARE, ATTEMPT_BYTES = 0.25, 20_000
MOST_DROPS = 5  # in a row, each soon after connecting, that a command puts up with
STEADY_SECONDS = 1.0  # a connection that ends sooner does not reset the back-off
DOCTOR = "`fedbus doctor`, with the same options, says what to do."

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
        self._drops = 0  # connections in a row that ended soon after they were made
        self._takes_dots = False  # the broker is known to pass a dot in a topic
        self._was_reached = False  # by the last attempt
        self._causes: dict[Address, str] = {}  # since the last connection
        self._was_turned_away = False  # by a broker that answered, since the last connection

    @property
    def cause(self) -> str:
        """Why the attempts since the last connection have failed. Empty before the first has."""
        return ", ".join(dict.fromkeys(self._causes.values()))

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
            self._was_turned_away = False
            log.info("connected", broker=str(address), client=self._client_id)
            began = monotonic()
            cause = await connection.ended()
            log.warning("lost the broker", broker=str(address), client=self._client_id, cause=cause)
            self._drops, self._was_reached = self._drops + 1, True
            if monotonic() - began > STEADY_SECONDS:
                self._retries = self._drops = 0
            elif self._drops >= MOST_DROPS and self._patience is not None:
                raise FedbusError(
                    f"The broker at {address} keeps ending the connection ({cause}). `fedbus "
                    "doctor`, with the same options, looks for the cause."
                )
            await self._back_off()

    async def _connect(self) -> tuple[Address, Connection]:
        while True:
            self._was_reached = False
            for address in self._broker.addresses:
                try:
                    await self._check_dots(address)
                    return address, await connect(self._broker, address, self._attempt)
                except Failure as failure:
                    self._was_reached |= failure.was_reached
                    self._was_turned_away |= failure.was_reached and str(failure) != NO_ANSWER
                    self._note(address, str(failure))
            if self._patience == 0:
                raise self._unreachable()
            await self._back_off()

    async def _check_dots(self, address: Address) -> None:
        if (dotted := self._broker.dotted) and not self._takes_dots:
            from fedbus_broker.mqtt.probe import dot_fault

            name, topic = dotted
            if fault := await dot_fault(self._broker, address, self._client_id, topic, name):
                raise FedbusError(fault)
            self._takes_dots = True

    async def _attempt(self, address: Address, version: Version, ip: str | None) -> Connection:
        will = self._will()
        try:
            return await self._open(address, version, ip, will)
        except Failure as failure:
            # MQTT 3.1.1 has no code for a refusal of retained messages, so any refusal may be one.
            is_refusal = failure.was_reached or failure.maybe_version  # or a wordless hang-up
            maybe_retention = version == "3.1.1" and is_refusal and str(failure) != NO_ANSWER
            if not (will and (maybe_retention or isinstance(failure, NoRetention))):
                raise
        will = self._will()
        return await self._open(address, version, ip, will and Publish(will.topic, will.payload))

    async def _open(
        self, address: Address, version: Version, ip: str | None, will: Publish | None
    ) -> Connection:
        connection = Connection(self._broker, address, version, self._client_id, self._listener)
        await connection.open(will, ip)
        return connection

    async def _back_off(self) -> None:
        longest, allowance = LONGEST_PAUSE, self._broker.daily_bytes
        if allowance and self._was_reached:
            attempts = max(REFUSED_SHARE * allowance / ATTEMPT_BYTES, 1)  # in a day
            longest = max(longest, 86_400 / attempts)
        pause = backoff(self._retries, FIRST_PAUSE, longest)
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
            f"{address} ({self._causes.get(address, NO_ANSWER)})"
            for address in self._broker.addresses
        )
        cure = (
            DOCTOR
            if self._was_turned_away
            else "Check --broker or --kit, and that the broker runs."
        )
        return FedbusError(f"Cannot connect to the broker at {tried}. {cure}")
