"""The list of devices, counted again for as long as someone looks at it."""

import asyncio
from time import monotonic
from typing import Any, NamedTuple, NoReturn

from fedbus.client.client import Client
from fedbus.client.devices import DeviceFilter, DeviceRow, read_devices
from fedbus_core.errors import FedbusError

DEVICES_SHOWN = 100
LEAST_PAUSE = 1.0  # seconds from one count to the next
DEVICES_A_SECOND = 500  # a larger fleet is counted more rarely, so that its servers hardly notice
OLD_SECONDS = 4.0  # a list of this age is marked with it


class Count(NamedTuple):
    """The devices, and when the servers were asked for them."""

    devices: list[DeviceRow]
    began: float

    @property
    def age(self) -> float:
        return monotonic() - self.began


class Census:
    """`keep_counting` runs on the client's loop. Any thread may read."""

    def __init__(self, client: Client) -> None:
        self.is_final = False  # the fleet has ended, so the last count stays true
        self._client = client
        self._last: Count | None = None
        self._error: str | None = None
        self._wanted = False  # someone has looked since the last count

    def look(self) -> tuple[list[DeviceRow] | None, float | None]:
        """The devices if they are known, and the list's age in seconds if it is old."""
        self._wanted, last = True, self._last
        if last is None:
            return None, None
        return last.devices, last.age if last.age > OLD_SECONDS and not self.is_final else None

    def matching(self, text: str) -> dict[str, Any]:
        """The first that match: those with an error, then the missing, then the others."""
        devices, age = self.look()
        if devices is None:
            return {"known": None, "error": self._error}
        matching = DeviceFilter(text).apply(devices)
        matching.sort(key=lambda device: (not device["error"], device["online"]))
        return {
            "known": len(devices),
            "offline": sum(not device["online"] for device in devices),
            "failing": sum(bool(device["error"]) for device in devices),
            "matching": len(matching),
            "devices": matching[:DEVICES_SHOWN],
            "age": age,
            "error": self._error,
        }

    async def keep_counting(self) -> NoReturn:
        client = self._client
        while True:
            await client.until(lambda: self._wanted and client.state and client.state.servers)
            self._wanted = False
            await self.count()
            known = len(self._last.devices) if self._last else 0
            await asyncio.sleep(max(LEAST_PAUSE, known / DEVICES_A_SECOND))

    async def count(self) -> None:
        began = monotonic()
        try:
            self._last, self._error = Count(await read_devices(self._client), began), None
        except FedbusError as error:
            self._error = str(error)
