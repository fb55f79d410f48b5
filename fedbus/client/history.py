"""A job's history: all of it at once, or line by line as its rounds end."""

from collections.abc import AsyncIterator
from typing import Any

import structlog
from pydantic import ValidationError

from fedbus.client.client import Client
from fedbus.client.jobs import all_jobs
from fedbus_core.errors import FedbusError
from fedbus_core.job_state import JobState
from fedbus_core.protocol.control import State, Summary
from fedbus_core.values import MetricValues

COLUMNS = (
    *("round", "outcome", "closed_by", "requests", "updates", "examples", "scaled", "primary"),
    *("seconds", "time", "bytes_up", "bytes_down", "digest"),
)
OPTIONAL = ("late", "first_trigger", "epsilon", "trees")

log = structlog.get_logger()


async def read_history(client: Client, job: JobState) -> list[Summary]:
    data = await client.view(job.history, job.history_name)
    if data is None:  # once another job follows, it is in the archive
        data = await client.view(job.history)
    if data is None:
        raise FedbusError(
            f"No server that is online holds the history of {job.name!r}. See `fedbus status`."
        )
    return parse_history(bytes(data))


def parse_history(data: bytes) -> list[Summary]:
    lines = []
    for number, text in enumerate(data.splitlines(), 1):
        try:
            lines.append(Summary.model_validate_json(text))
        except ValidationError:
            log.warning("a line of the history is damaged, and is left out", line=number)
    return lines


def flat(line: Summary) -> dict[str, Any]:
    """As a row of a table."""
    fields = line.model_dump()
    row = {name: fields[name] for name in (*COLUMNS, *OPTIONAL) if fields[name] is not None}
    for group in ("metrics", "refused", "servers", "thresholds"):
        row |= {f"{group}.{name}": value for name, value in fields[group].items()}
    return row | {"faults": " ".join(f"{id}:{fault}" for id, fault in line.faults.items())}


def newest_metrics(job: JobState) -> MetricValues:
    """The last line's, unless the job has ended on an earlier model, and then the final scores."""
    last = Summary.model_validate_json(job.line) if job.line else None
    return (last.metrics if last and last.digest == job.weights.digest else {}) | job.scores


class Follower:
    """Yields each line of one job once and in order. After the last, `job` is the job's end."""

    job: JobState

    def __init__(self, client: Client, job_id: str, after: int = 0) -> None:
        self._client, self._id = client, job_id
        self._newest: JobState | None = None
        self._replaced = False
        self._heard: dict[int, str] = {}  # each state carries the last line
        self._done = after
        client.following = job_id

    async def __aiter__(self) -> AsyncIterator[Summary]:
        if state := self._client.state:
            self._on_state(state)
        self._client.on_state.append(self._on_state)
        try:
            async for line in self._lines():
                yield line
        finally:
            self._client.on_state.remove(self._on_state)

    async def _lines(self) -> AsyncIterator[Summary]:
        while True:
            await self._client.until(self._has_news)
            job = self._newest
            if job is None or (self._replaced and not job.over):
                job = await self._from_archive()
            rounds = range(self._done + 1, job.round + 1)
            if all(number in self._heard for number in rounds):
                lines = parse_history("".join(self._heard[number] for number in rounds).encode())
            else:
                lines = [s for s in await read_history(self._client, job) if s.round in rounds]
            self._done = job.round  # recovery may take it back
            self._heard = {n: text for n, text in self._heard.items() if n > job.round}
            for line in lines:
                yield line
            if job.over:
                self.job = job
                return

    async def _from_archive(self) -> JobState:
        async for job in all_jobs(self._client):
            if job.id == self._id:
                return job
        raise FedbusError("The fleet no longer has this job. See `fedbus status`.")

    def _has_news(self) -> bool:
        job = self._newest
        return self._replaced or bool(job and (job.over or job.round != self._done))

    def _on_state(self, state: State) -> None:
        job = state.committed.find(self._id) if state.committed else None
        if not state.settled:
            return
        if job is None:
            self._replaced = True
            return
        self._newest, self._replaced = job, False
        if job.line:
            self._heard[job.round] = job.line
