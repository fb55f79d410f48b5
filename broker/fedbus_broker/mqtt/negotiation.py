"""Finds the version of MQTT, and the one of a host's IP addresses, at which a broker answers."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from fedbus_broker.mqtt.address import Address, Broker, Version
from fedbus_broker.mqtt.errors import NO_ANSWER, Failure

C = TypeVar("C")
Attempt = Callable[[Address, Version, str | None], Awaitable[C]]


async def connect(broker: Broker, address: Address, attempt: Attempt[C]) -> C:
    """Returns the first attempt that succeeds. If none does, raises the first IP's `Failure`."""
    try:
        return await _in_any_version(broker, address, None, attempt)
    except Failure as failure:
        # The first address may take the connection, and then say nothing.
        is_silent = str(failure) == NO_ANSWER and not broker.proxy
        for ip in await _other_ips(address) if is_silent else ():
            with suppress(Failure):
                return await _in_any_version(broker, address, ip, attempt)
        raise


async def _in_any_version(
    broker: Broker, address: Address, ip: str | None, attempt: Attempt[C]
) -> C:
    try:
        return await attempt(address, broker.version or "5", ip)
    except Failure as failure:
        if broker.version or not failure.maybe_version:
            raise
    return await attempt(address, "3.1.1", ip)


async def _other_ips(address: Address) -> list[str]:
    look_up = asyncio.get_running_loop().getaddrinfo
    try:
        found = await look_up(address.host, address.port, type=socket.SOCK_STREAM)
    except OSError:
        return []
    return list(dict.fromkeys(str(own[4][0]) for own in found))[1:]
