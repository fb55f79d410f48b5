"""The commands that take a model out of the fleet, or hand one to its devices."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedbus.cli.options import Json, option
from fedbus.cli.render.output import Output

if TYPE_CHECKING:
    from fedbus.client.connection import ConnectionOptions

Round = Annotated[
    int | None, option("--round", "N", "By default the newest. Round 0 is the submitted model.")
]
Job = Annotated[
    str | None, option("--job", "JOB", "An id or a name from `fedbus jobs`. By default the newest.")
]


def export(
    connection: "ConnectionOptions",
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="Ends in .onnx, .npz or .safetensors.")
    ],
    round: Round = None,
    job: Job = None,
    json: Json = False,
) -> None:
    """Save the job's model as a file."""
    import asyncio

    from fedbus.cli.render.progress import Progress
    from fedbus.client.client import Client
    from fedbus.client.jobs import find_job
    from fedbus.client.models import fetch_brief, fetch_model
    from fedbus.job.model_files import write_model
    from fedbus_core.brief import Brief

    output = Output(json)

    async def save(wanted: str | None) -> None:
        async with Client(connection, on_look=Progress(output).waiting) as client:
            job = await find_job(client, wanted)
            choice, weights = await fetch_model(client, job, round)
            brief = Brief.decode(await fetch_brief(client, job))
        write_model(file, brief, weights, choice.scores)
        output.result(
            {"file": file, "job": job.id, "round": choice.round, "digest": choice.weights.digest},
            f"Saved round {choice.round} of {job.name!r} as {file}.",
        )

    asyncio.run(save(job))


def release(connection: "ConnectionOptions", round: Round = None, json: Json = False) -> None:
    """Hand a model to the devices, or roll back to an earlier one.

    A job's final model is released without this command.
    """
    import asyncio

    from fedbus.cli.render.progress import Progress
    from fedbus.client.client import Client
    from fedbus.client.models import fetch_model

    output = Output(json)

    async def hand_over() -> None:
        async with Client(connection, on_look=Progress(output).waiting) as client:
            job = await client.job()
            choice, weights = await fetch_model(client, job, round)
            await client.command("release", choice=choice, blobs={choice.weights.digest: weights})
        output.result(
            {"job": job.id, "round": choice.round, "digest": choice.weights.digest},
            f"Released round {choice.round} of {job.name!r}. "
            "Devices that are away get it when they return.",
        )

    asyncio.run(hand_over())
