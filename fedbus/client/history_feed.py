"""The history of whichever job the fleet has, through outages, more rounds and new jobs."""

import asyncio
from collections.abc import Callable, Mapping
from typing import NamedTuple, NoReturn

from fedbus.client.client import LOOK_SECONDS, Client
from fedbus.client.history import Follower
from fedbus_core.errors import FedbusError
from fedbus_core.job_state import JobState
from fedbus_core.protocol.control import HEARTBEAT, Summary


class JobHistory(NamedTuple):
    """One job's history so far. Lines are only appended, so any thread may read them."""

    key: str | None  # the job and the era, since recovery may take rounds back
    lines: list[Summary]

    @property
    def last_round(self) -> int:
        return self.lines[-1].round if self.lines else 0


class HistoryFeed:
    """Keeps `history` up to date with one job, or else with the fleet's latest.

    `known` has jobs by id, for one that has left the fleet's record for its archive.
    """

    def __init__(
        self, client: Client, job: str | None = None, known: Mapping[str, JobState] = {}
    ) -> None:
        self._job, self._known = job, known
        self.history = JobHistory(None, [])
        self._client = client
        self._end: object = None  # the result of `_present` when a job was last read to its end

    async def follow(self, on_line: Callable[[Summary], None] = lambda _: None) -> NoReturn:
        """Calls `on_line` once for each round, even if a recovery makes it read a line again."""
        told = 0
        while True:
            await self._client.until(lambda: self._present() not in ((None, None), self._end))
            key, job = self._present()
            if job is None:
                continue
            if key != self.history.key:
                recovered = bool(self.history.lines) and self.history.lines[0].job == job.id
                told = min(job.round, self.history.last_round) if recovered else 0
                self.history = JobHistory(key, [])
            following = self._client.following
            follower = Follower(self._client, job.id, self.history.last_round)
            self._client.following = following
            try:
                async for line in follower:
                    if self._present()[0] not in (None, key):
                        break
                    self.history.lines.append(line)
                    if line.round > told:
                        on_line(line)
                else:
                    self._end = key, follower.job
                    await asyncio.sleep(LOOK_SECONDS)  # `known` may lag behind the archive
            except FedbusError:  # the job has been replaced, or its history is out of reach
                await asyncio.sleep(HEARTBEAT)

    def is_current(self) -> bool:
        key, job = self._present()
        return job is None or (key, job.round) == (self.history.key, self.history.last_round)

    def _present(self) -> tuple[str | None, JobState | None]:
        state = self._client.state
        record = state.committed if state and state.settled else None
        if record is None:
            return None, None
        job = record.find(self._job) or self._known.get(self._job) if self._job else record.latest()
        return (f"{job.id}-{record.era[1]}", job) if job else (None, None)
