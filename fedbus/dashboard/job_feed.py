"""What the page shows of one job beyond the fleet's state: its history, scoring and settings."""

import asyncio
from typing import NoReturn

from fedbus.client.client import Client
from fedbus.client.evaluation import Scores, read_scores
from fedbus.client.history_feed import HistoryFeed, JobHistory
from fedbus.dashboard.catalog import Catalog
from fedbus_core.errors import FedbusError
from fedbus_core.job_state import JobState
from fedbus_core.protocol.control import HEARTBEAT


class JobFeed:
    """Follows the job on the client's loop, until `stop`. Any thread may read."""

    def __init__(self, client: Client, catalog: Catalog, id: str) -> None:
        self.scores: Scores | None = None  # once the job has finished
        self.settings: dict[str, str] | None = None
        self._client, self._catalog, self._id = client, catalog, id
        self._feed = HistoryFeed(client, id, catalog.known)
        self._scored: object = None  # the result of `_scoring` when `scores` were read
        loops = self._feed.follow(), self._keep_scores(), self._read_settings()
        self._tasks = [*map(asyncio.create_task, loops)]

    @property
    def history(self) -> JobHistory:
        return self._feed.history

    def is_current(self) -> bool:
        return self._feed.is_current() and self._scored == self._scoring()

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _job(self) -> JobState | None:
        job = self._catalog.find(self._id)
        return job if job and job.id == self._id else None

    def _scoring(self) -> object:
        """None until the job has finished. It changes if the job is extended."""
        job = self._job()
        return (job.round, job.sections) if job and job.phase == "finished" else None

    async def _keep_scores(self) -> NoReturn:
        while True:
            await self._client.until(lambda: self._scoring() != self._scored)
            job, scoring, self.scores = self._job(), self._scoring(), None
            try:
                self.scores = await read_scores(self._client, job) if job and scoring else None
                self._scored = scoring
            except FedbusError:
                await asyncio.sleep(HEARTBEAT)

    async def _read_settings(self) -> None:
        while self.settings is None and (job := self._job()):
            try:
                initial = {"initial weights": job.initial.digest[:8]}
                self.settings = await self._client.settings(job) | initial
            except FedbusError:
                await asyncio.sleep(HEARTBEAT)
