"""The fleet's jobs. Each names the last state of the one before it."""

from collections.abc import AsyncIterator

from fedbus.client.client import Client
from fedbus_core.errors import FedbusError
from fedbus_core.job_state import JobState


async def all_jobs(client: Client) -> AsyncIterator[JobState]:
    """The newest first."""
    record = (await client.ready()).committed
    job = record.job if record else None
    while job:
        yield job
        if job.previous is None:
            return
        data = await client.fetch(job.previous)
        if data is None:
            raise FedbusError(
                f"No server that is online holds the jobs before {job.name!r}. See `fedbus status`."
            )
        job = JobState.decode(data)


async def find_job(client: Client, wanted: str | None) -> JobState:
    """By its id, or the newest of that name. Without either, the present job."""
    if wanted is None:
        return await client.job()
    async for job in all_jobs(client):
        if wanted in (job.id, job.name):
            return job
    raise FedbusError(f"This fleet has no job {wanted!r}. Take an id or a name from `fedbus jobs`.")
