"""The fleet's jobs: those in its record, and then those in its archive."""

from collections.abc import AsyncIterator

from fedbus.client.client import Client
from fedbus_core.blob import Blob
from fedbus_core.errors import FedbusError
from fedbus_core.job_state import JobState


async def all_jobs(client: Client) -> AsyncIterator[JobState]:
    """The newest first."""
    record = (await client.ready()).committed
    for job in sorted(record.jobs if record else (), key=lambda job: -job.serial):
        yield job
    link, runs = (record.archive, list(record.runs)) if record else (None, [])
    while link or runs:
        earlier = await _past_job(client, link) if link else None
        if link and earlier is None:
            raise FedbusError(
                "No server that is online holds the earlier jobs. See `fedbus status`."
            )
        while runs and (earlier is None or runs[0].serial > earlier.serial):
            if run := await _past_job(client, runs.pop(0).state):  # or it has just been pruned
                yield run
        if earlier:
            yield earlier
            link = earlier.previous


async def _past_job(client: Client, state: Blob) -> JobState | None:
    if state not in client.past_jobs and (data := await client.view(state)):
        client.past_jobs[state] = JobState.decode(data)
    return client.past_jobs.get(state)


async def find_job(client: Client, wanted: str | None) -> JobState:
    """By its id, or the newest of that name. Without either, the only active one or the last."""
    if wanted is None:
        return await client.job()
    async for job in all_jobs(client):
        if wanted in (job.id, job.name):
            return job
    raise FedbusError(f"This fleet has no job {wanted!r}. Take an id or a name from `fedbus jobs`.")


async def focus(client: Client, wanted: str | None) -> str | None:
    """Makes the client's status be about the job of that id or name, and returns its id."""
    if wanted is None:
        return None
    job, record = await find_job(client, wanted), (await client.ready()).committed
    if not (record and record.find(job.id)):
        raise FedbusError(f"{job.name!r} has ended. See `fedbus jobs`, or `fedbus history --job`.")
    client.following = job.id
    return job.id
