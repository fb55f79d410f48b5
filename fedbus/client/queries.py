"""A query from its submit to its end: a job that asks the devices something and makes no model."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING

from fedbus.client.client import Client
from fedbus.client.history import Follower
from fedbus.client.outcome import Refusals
from fedbus_core.blob import Buffer
from fedbus_core.errors import FedbusError
from fedbus_core.job_state import JobState
from fedbus_core.protocol.reasons import WaitCode

if TYPE_CHECKING:
    from fedbus_core.brief import Brief  # which loads numpy

PATIENCE_SECONDS = 10.0
STOP_SECONDS = 5.0
# Waits that do not end when another job's round does, each with its cure.
LACKS: dict[str, str] = {
    WaitCode.DEVICES: "See `fedbus devices`.",
    WaitCode.HOLDERS: "See `fedbus status`.",
    WaitCode.READABLE_JOB: "See `fedbus status`.",
}


class QueryEnded(FedbusError):
    """The job has ended without an answer."""

    def __init__(self, job: JobState) -> None:
        super().__init__(job.notice or f"{job.name!r} was ended with `fedbus stop`.")
        self.job = job


class QueryStarved(FedbusError):
    """The job has waited in vain for devices or key holders."""


async def run_query(
    client: Client,
    kind: str,
    brief: "Brief",
    weights: Buffer = b"",
    *,
    fleet_size: int | None = None,
    patience: float = PATIENCE_SECONDS,
) -> JobState:
    """Returns the last state of the finished job. Its sections hold what is too large for that.

    Nobody else wants the answer, so the job is stopped if this call is cancelled or fails: when
    the devices refuse it, or when it has lacked devices or key holders for `patience` seconds.
    """
    submitting = asyncio.ensure_future(client.submit(brief, weights, fleet_size, kind=kind))
    following = client.following
    try:
        job = await _follow(client, await asyncio.shield(submitting), patience)
    except BaseException:
        await _stop(client, submitting)
        raise
    finally:
        client.following = following
    if job.phase != "finished":
        raise QueryEnded(job)
    return job


async def _follow(client: Client, id: str, patience: float) -> JobState:
    follower, refusals = Follower(client, id), Refusals(id, afterwards="")

    async def read_lines() -> None:
        async for line in follower:
            refusals.on_line(line)

    reading, lacking_since = asyncio.ensure_future(read_lines()), None
    try:
        while not (await asyncio.wait([reading], timeout=0.1))[0]:
            refusals.on_state(client.state)
            if (waiting := client.waiting) is None or waiting.code not in LACKS:
                lacking_since = None
            elif monotonic() - (lacking_since := lacking_since or monotonic()) > patience:
                raise QueryStarved(
                    f"The fleet has waited {patience:g} s for {waiting.what}. {LACKS[waiting.code]}"
                )
        reading.result()
    finally:
        reading.cancel()
    return follower.job


async def _stop(client: Client, submitting: Awaitable[str]) -> None:
    """A submit that is under way may yet be committed, so it is waited for."""
    with suppress(FedbusError, TimeoutError):
        async with asyncio.timeout(STOP_SECONDS):
            id = await submitting
            while (record := (await client.ready()).committed) and (job := record.find(id)):
                if job.over:
                    return
                with suppress(FedbusError):  # another command came first
                    await client.command("stop", job=id)
                await asyncio.sleep(0.05)
