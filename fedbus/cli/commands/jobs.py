"""The commands that start and steer a job."""

from typing import TYPE_CHECKING, Annotated

import typer

from fedbus.cli.options import JobFile, Json, option
from fedbus.cli.render.output import Output
from fedbus.cli.render.text import count, figures

if TYPE_CHECKING:
    from fedbus.client.connection import ConnectionOptions
    from fedbus_core.protocol.operator import Verb

BROKER_SECONDS = 5.0  # for a broker that is started together with `submit`


def submit(
    connection: "ConnectionOptions",
    job_file: JobFile,
    wait: Annotated[bool, option("--wait", None, "Show the job's rounds until it ends.")] = False,
    from_: Annotated[
        str | None,
        option("--from", "JOB", "Start from that job's model.", envvar="FEDBUS_FROM"),
    ] = None,
    timeout: Annotated[
        float, option("--timeout", "SECONDS", "How long to wait for a leader and servers.", min=0)
    ] = 60,
    json: Json = False,
) -> None:
    """Start a job in the fleet.

    One job runs at a time. It goes on when this command ends.
    """
    import asyncio
    import math

    from fedbus.cli.render.progress import Progress
    from fedbus.client.client import Client
    from fedbus.client.history import Follower, newest_metrics
    from fedbus.client.jobs import find_job
    from fedbus.client.models import fetch_brief, fetch_model
    from fedbus.client.status import confusions
    from fedbus.job.file import read_job
    from fedbus.job.submission import Submission, prepare, unnamed_data
    from fedbus.job.warm_start import warm_start
    from fedbus_core.brief import Brief
    from fedbus_core.job_state import JobState

    output = Output(json)
    job = read_job(job_file)
    submission = prepare(job, job_file.parent)
    progress = Progress(output)

    async def send(submission: Submission) -> str:
        patience = min(timeout, BROKER_SECONDS)
        async with Client(
            connection, patience=patience, timeout=timeout, on_look=progress.waiting
        ) as client:
            if from_ is not None:
                earlier = await find_job(client, from_)
                _, weights = await fetch_model(client, earlier, None)
                brief = Brief.decode(await fetch_brief(client, earlier))
                submission = warm_start(submission, brief, weights)
            progress.note(submission.describe())
            if advice := unnamed_data(submission.brief.job):
                progress.note(advice)
            return await client.submit(submission.brief, submission.weights)

    id = asyncio.run(send(submission))
    known = {"job": id, "name": job.name, "fleet": connection.fleet_name}
    submitted = (
        f"Submitted {job.name!r} to fleet {connection.fleet_name!r}: {count(job.rounds, 'round')}."
    )
    if not wait:
        output.result(known, submitted, "Follow it with `fedbus watch` or `fedbus dashboard`.")
        return

    async def follow() -> JobState:
        async with Client(
            connection, patience=None, timeout=math.inf, on_look=progress.waiting
        ) as client:
            follower = Follower(client, id)
            with progress:
                progress.begin(client, job.rounds)
                async for line in follower:
                    progress.line(line)
            return follower.job

    progress.note(submitted)
    end = asyncio.run(follow())
    metrics = newest_metrics(end)
    for notice in end.notices:
        progress.note(notice)
    output.result(
        known | {"phase": end.phase, "rounds": end.committed, "metrics": metrics} | confusions(end),
        f"{end.phase.capitalize()} after {count(end.committed, 'round')}. {figures(metrics)}",
        f"Save the model with `fedbus export model.{'onnx' if submission.brief.plan else 'npz'}`.",
    )
    if end.phase != "finished":
        raise typer.Exit(1)


def pause(connection: "ConnectionOptions", json: Json = False) -> None:
    """Open no more rounds until `resume`."""
    _steer(connection, "pause", json)


def resume(connection: "ConnectionOptions", json: Json = False) -> None:
    """Go on with a paused job."""
    _steer(connection, "resume", json)


def stop(connection: "ConnectionOptions", json: Json = False) -> None:
    """End the job. Devices keep the model that they have."""
    _steer(connection, "stop", json)


def extend(
    connection: "ConnectionOptions",
    rounds: Annotated[
        int, typer.Argument(metavar="ROUNDS", help="How many to add.", min=1, max=2**31)
    ],
    json: Json = False,
) -> None:
    """Give the job more rounds, also after it has ended."""
    _steer(connection, "extend", json, rounds=rounds)


def recover(connection: "ConnectionOptions", json: Json = False) -> None:
    """Go on from what is left, when servers are gone for good.

    Rounds that only the lost servers held are lost with them.
    """
    _steer(connection, "recover", json)


def _steer(connection: "ConnectionOptions", verb: "Verb", json: bool, **content: int) -> None:
    import asyncio

    from fedbus.cli.render.progress import Progress
    from fedbus.client.client import Client
    from fedbus.client.status import describe

    output = Output(json)

    async def give() -> None:
        async with Client(connection, on_look=Progress(output).waiting) as client:
            state = await client.command(verb, **content)
        job = state.committed.job if state.committed else None
        text = "Nothing was left of the job. Start one with `fedbus submit JOB.toml`."
        if job:
            done = f"{job.committed} of {count(job.rounds, 'round')}"
            text = f"The job {job.name!r} is {job.phase}, with {done} committed."
        output.result(describe(state), text)

    asyncio.run(give())
