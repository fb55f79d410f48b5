"""What the page shows. One thread follows the fleet, and the web server's thread reads."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import Any, NoReturn

from fedbus.client.client import Client
from fedbus.client.connection import ConnectionOptions
from fedbus.client.devices import DeviceFilter, DeviceRow, read_devices
from fedbus.client.history_feed import HistoryFeed, JobHistory
from fedbus.client.status import FleetStatus, gauges, status_of
from fedbus.dashboard.document import rows
from fedbus_core.errors import FedbusError
from fedbus_core.protocol.reasons import AlertCode

DEVICES_SHOWN = 100
ROUNDS_AT_ONCE = 2000  # in one answer, so that a long history holds up no other thread
CENSUS_SECONDS = 2.0  # at least, from one to the next
CENSUS_SHARE = 0.05  # of the time, at most, so that a large fleet's servers hardly notice
LAST_LOOK_SECONDS = 5.0


class Board:
    """All that the page shows, kept current by a client and read by the web server's thread."""

    def __init__(self, *, of_run: bool = False) -> None:
        self._of_run = of_run
        self._client: Client | None = None
        self._chronicle: HistoryFeed | None = None
        self._last: FleetStatus | None = None  # once the fleet is no longer followed
        self._devices: list[DeviceRow] | None = None
        self._census_error: str | None = None
        self._wanted = False  # someone has looked at the devices since the last census

    @asynccontextmanager
    async def following(self, connection: ConnectionOptions) -> AsyncIterator[None]:
        """Afterwards the board keeps the last that it saw."""
        async with Client(connection, patience=None, timeout=math.inf) as client:
            self._client, self._chronicle = client, (feed := HistoryFeed(client))
            history = asyncio.create_task(feed.follow())
            census = asyncio.create_task(self._keep_counting(client))
            try:
                yield
                census.cancel()
                with suppress(TimeoutError):
                    async with asyncio.timeout(LAST_LOOK_SECONDS):
                        await self._count(client)
                        await client.until(feed.is_current)
                self._last = status_of(client)
            finally:
                history.cancel()
                census.cancel()

    def live(self, key: str | None, held: int) -> dict[str, Any]:
        """For a page that holds that many lines of the history with that key."""
        client = self._client
        history = self._chronicle.history if self._chronicle else JobHistory(None, [])
        start = held if key == history.key and 0 <= held <= len(history.lines) else 0
        lines = history.lines[start : start + ROUNDS_AT_ONCE]
        source = "live" if client is None or client.connected else "no broker"
        status = self._last or (status_of(client) if client else None)
        if status and self._of_run:  # nobody starts a standby for a run
            alerts = zip(status["warning_codes"], status["warnings"], strict=True)
            kept = [alert for alert in alerts if alert[0] != AlertCode.NO_SPARE]
            codes, texts = [code for code, _ in kept], [text for _, text in kept]
            status = status | {"warning_codes": codes, "warnings": texts}
        return {
            "source": "ended" if self._last else source,
            "status": status,
            "gauges": status and gauges(status, history.lines),
            "key": history.key,
            "start": start,
            "rounds": rows(lines),
            "more": start + len(lines) < len(history.lines),
        }

    def devices(self, text: str) -> dict[str, Any]:
        """The first that match: those with an error, then the missing, then the others."""
        self._wanted, devices = True, self._devices
        if devices is None:
            return {"known": None, "error": self._census_error}
        matching = DeviceFilter(text).apply(devices)
        matching.sort(key=lambda device: (not device["error"], device["online"]))
        return {
            "known": len(devices),
            "offline": sum(not device["online"] for device in devices),
            "failing": sum(bool(device["error"]) for device in devices),
            "matching": len(matching),
            "devices": matching[:DEVICES_SHOWN],
            "error": self._census_error,
        }

    async def _keep_counting(self, client: Client) -> NoReturn:
        while True:
            await client.until(lambda: self._wanted and client.state and client.state.servers)
            self._wanted, began = False, monotonic()
            await self._count(client)
            # An outage in the middle of a census is not its cost.
            await asyncio.sleep(min(max(CENSUS_SECONDS, (monotonic() - began) / CENSUS_SHARE), 60))

    async def _count(self, client: Client) -> None:
        try:
            self._devices, self._census_error = await read_devices(client), None
        except FedbusError as error:
            self._census_error = str(error)
