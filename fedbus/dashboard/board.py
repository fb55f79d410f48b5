"""What the page shows. One thread follows the fleet, and the web server's thread reads."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import Any, NoReturn

from fedbus.client.client import Client
from fedbus.client.connection import ConnectionOptions
from fedbus.client.history_feed import JobHistory
from fedbus.client.status import FleetStatus, gauges, status_of
from fedbus.dashboard.catalog import Catalog
from fedbus.dashboard.census import Census
from fedbus.dashboard.document import of_a_run, rows, scoring
from fedbus.dashboard.job_feed import JobFeed
from fedbus_core.errors import FedbusError

ROUNDS_AT_ONCE = 2000  # in one answer, so that a long history holds up no other thread
FOLLOWED_SECONDS = 60.0  # a job is followed for so long after a page last asked for it
LAST_LOOK_SECONDS = 5.0

Answer = dict[str, Any]


class Board:
    """Answers the page, from before its fleet is reached until after a run has ended."""

    def __init__(self, *, of_run: bool = False) -> None:
        self.failure: str | None = None  # why the run's job ended early
        self.fleet: FollowedFleet | None = None
        self._of_run = of_run
        self._last: FleetStatus | None = None  # once the fleet is no longer followed

    @asynccontextmanager
    async def following(self, connection: ConnectionOptions) -> AsyncIterator[None]:
        """Afterwards the board keeps the last that it saw."""
        async with Client(connection, patience=None, timeout=math.inf) as client:
            fleet = self.fleet = FollowedFleet(client)
            try:
                yield
            except FedbusError as error:
                if fleet.catalog.find(None):
                    self.failure = str(error)
                    await self._end(fleet)
                raise
            else:
                await self._end(fleet)
            finally:
                fleet.stop()

    def live(self, wanted: str | None, key: str | None, held: int) -> Answer:
        """A job's status, and the lines of its history that the page lacks.

        The page has `held` lines of the history named by `key`. `wanted` is the job's id. Without
        one, or if the fleet has no such job, the answer is about the latest.
        """
        if (fleet := self.fleet) is None:
            return {"source": "live", "status": None, "key": None, "start": 0, "rounds": []}
        job = fleet.catalog.find(wanted)
        feed = fleet.feed(job.id) if job else None
        history = feed.history if feed else JobHistory(None, [])
        start = held if key == history.key and 0 <= held <= len(history.lines) else 0
        lines = history.lines[start : start + ROUNDS_AT_ONCE]
        status = self._last or status_of(fleet.client, job)
        return {
            "source": "ended" if self._last else "live",
            "failure": self.failure,
            "status": of_a_run(status) if self._of_run else status,
            "gauges": gauges(status, history.lines),
            "key": history.key,
            "start": start,
            "rounds": rows(lines),
            "more": start + len(lines) < len(history.lines),
            "last_round": job.round if job else 0,
            "scoring": scoring(feed.scores) if feed and feed.scores else None,
            "settings": feed and feed.settings,
            "has": {
                "jobs": len(fleet.catalog.known) > 1,
                "releases": not self._of_run and fleet.catalog.has_releases(),
                "statistics": fleet.catalog.statistics is not None,
            },
        }

    def devices(self, text: str) -> Answer:
        return self.fleet.census.matching(text) if self.fleet else {"known": None}

    def jobs(self) -> Answer | None:
        return self.fleet.catalog.listing() if self.fleet else None

    def releases(self) -> Answer | None:
        if self.fleet is None:
            return None
        devices, age = self.fleet.census.look()
        counted = {"counted": devices is not None, "age": age}
        return self.fleet.catalog.releases(devices or ()) | counted

    def statistics(self) -> Answer | None:
        return self.fleet.catalog.statistics if self.fleet else None

    async def _end(self, fleet: "FollowedFleet") -> None:
        await fleet.catch_up()
        self._last = status_of(fleet.client)


class FollowedFleet:
    """The parts that read a fleet through one client, each in a task of its own."""

    def __init__(self, client: Client) -> None:
        self.client, self.catalog, self.census = client, Catalog(client), Census(client)
        self._feeds: dict[str, JobFeed] = {}
        self._asked: dict[str, float] = {}  # when a page last asked for each job
        self._counting = asyncio.create_task(self.census.keep_counting())
        self._tasks = [*map(asyncio.create_task, (self.catalog.keep_reading(), self._keep_feeds()))]

    def feed(self, job: str) -> JobFeed | None:
        """None at first, until the client's thread has begun to follow the job."""
        self._asked[job] = monotonic()
        return self._feeds.get(job)

    async def catch_up(self) -> None:
        """Reads all that is left to read, before the fleet ends."""

        def is_current() -> bool:
            feeds = self._feeds
            return feeds.keys() == self._wanted() and all(f.is_current() for f in feeds.values())

        self._counting.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(LAST_LOOK_SECONDS):
                await self.census.count()
                self.census.is_final = True
                await self.client.until(is_current)

    def stop(self) -> None:
        for task in (self._counting, *self._tasks):
            task.cancel()
        for feed in self._feeds.values():
            feed.stop()

    def _wanted(self) -> set[str]:
        latest, since = self.catalog.find(None), monotonic() - FOLLOWED_SECONDS
        asked = {id for id, at in self._asked.copy().items() if at > since}
        return asked | {latest.id} if latest else asked

    async def _keep_feeds(self) -> NoReturn:
        while True:
            await self.client.until(lambda: self._wanted() != self._feeds.keys())
            wanted = self._wanted()
            for id in self._feeds.keys() - wanted:
                self._feeds.pop(id).stop()
                self._asked.pop(id, None)
            for id in wanted - self._feeds.keys():
                self._feeds[id] = JobFeed(self.client, self.catalog, id)
