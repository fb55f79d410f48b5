"""All that a fleet has done: its jobs, active or past, their releases, and its last statistics."""

import asyncio
from collections.abc import Sequence
from typing import Any, NoReturn

from fedbus.client.client import Client
from fedbus.client.devices import DeviceRow
from fedbus.client.jobs import all_jobs
from fedbus.client.releases import release_rows
from fedbus.client.status import describe_job
from fedbus_core.consensus.record import Record
from fedbus_core.errors import FedbusError
from fedbus_core.job_state import STATS, JobState
from fedbus_core.protocol.control import HEARTBEAT, Summary
from fedbus_core.release import main_scores, releases_for


class Catalog:
    """`keep_reading` runs on the client's loop. Any thread may read."""

    def __init__(self, client: Client) -> None:
        self.known: dict[str, JobState] = {}  # by id, as they were when the archive was last read
        self.statistics: dict[str, Any] | None = None
        self._client = client
        self._error: str | None = None
        self._read_at: object = None  # the result of `_version` when all was last read

    @property
    def record(self) -> Record | None:
        state = self._client.last_known
        return state.committed if state else None

    def jobs(self) -> list[JobState]:
        """The newest first."""
        current = {job.id: job for job in record.jobs} if (record := self.record) else {}
        return sorted((self.known | current).values(), key=lambda job: -job.serial)

    def find(self, id: str | None) -> JobState | None:
        """The job of that id, or else the one to show where none is named."""
        if (record := self.record) is None:
            return None
        named = record.find(id) or self.known.get(id or "")
        return named or record.latest() or next(iter(self.jobs()), None)

    def listing(self) -> dict[str, Any]:
        def listed(job: JobState) -> dict[str, Any]:
            row = describe_job(job)
            last = Summary.model_validate_json(job.line) if job.line else None
            return row | {
                "is_query": job.is_query,
                "metrics": main_scores(row["metrics"]),
                "of_training": last and last.of_training,
            }

        return {
            "jobs": [*map(listed, self.jobs())],
            "whole": self._read_at is not None and not self._error,
            "error": self._error,
        }

    def has_releases(self) -> bool:
        """A model that was held back counts too."""
        record = self.record
        return bool(record and record.releases) or any(job.held_back for job in self.jobs())

    def releases(self, devices: Sequence[DeviceRow]) -> dict[str, Any]:
        """Each release, with how many devices it is for and hold it, and the models held back."""
        releases, jobs = record.releases if (record := self.record) else (), self.jobs()
        rows = release_rows(releases, devices, {job.id: job for job in jobs})
        audiences = [0] * len(rows)  # the rows begin with the releases, in their order
        row_of = {id(release): at for at, release in enumerate(releases)}
        # The list of devices does not give their features, so each is taken to have them all.
        features = {feature for release in releases for feature in release.requires}
        for device in devices:
            for release in releases_for(releases, device["id"], device["tags"], features):
                audiences[row_of[id(release)]] += 1
        released = {release.job for release in releases}
        return {
            "releases": [
                row | {"devices": len(row["devices"]), "audience": audience}
                for row, audience in zip(rows, audiences, strict=True)
            ],
            "held_back": [
                describe_job(job) for job in jobs if job.held_back and job.id not in released
            ],
        }

    async def keep_reading(self) -> NoReturn:
        while True:
            await self._client.until(lambda: self._version() not in (None, self._read_at))
            links = self._version()
            try:
                await self._read_jobs()
                await self._read_statistics()
                self._read_at, self._error = links, None
            except FedbusError as error:
                self._error = str(error)
                await asyncio.sleep(HEARTBEAT)

    def _version(self) -> object:
        """A value that changes when a job comes, ends, or goes to the archive."""
        state = self._client.state
        if not (state and state.settled and (record := state.committed)):
            return None
        return record.archive, record.runs, {(job.id, job.over) for job in record.jobs}

    async def _read_jobs(self) -> None:
        found = set()
        async for job in all_jobs(self._client):
            self.known[job.id] = job
            found.add(job.id)
        for id in self.known.keys() - found:  # old runs of a job that repeats
            del self.known[id]
        past = self._client.past_jobs
        self._client.past_jobs = {blob: job for blob, job in past.items() if job.id in found}

    async def _read_statistics(self) -> None:
        job = next((j for j in self.jobs() if (j.kind, j.phase) == (STATS, "finished")), None)
        if job is None:
            self.statistics = None
        elif not (self.statistics and self.statistics["job"] == job.id):
            from fedbus.client import statistics  # which loads numpy

            found = await statistics.read_statistics(self._client, job)
            # As a list, since a browser reorders keys that are numbers.
            columns = [
                {"name": name, "ticks": statistics.ticks_in_a_second(column), **column}
                for name, column in found["columns"].items()
            ]
            about = {
                "job": job.id,
                "time": describe_job(job)["time"],
                "troubles": statistics.troubles(found),
            }
            self.statistics = found | about | {"columns": columns}
