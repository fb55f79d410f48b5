"""The commands that take a model out of the fleet, or hand one to its devices."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedbus.cli.options import Job, Json, option, tag_names
from fedbus.cli.render.output import Output
from fedbus_core.errors import FedbusError

if TYPE_CHECKING:
    from fedbus.client.connection import ConnectionOptions

Round = Annotated[
    int | None, option("--round", "N", "By default the newest. Round 0 is the submitted model.")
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
    from fedbus.cli.render.progress import fleet_with_progress

    output = Output(json)
    saved = fleet_with_progress(connection, output).export(file, job, round)
    output.result(saved, f"Saved round {saved['round']} of {saved['name']!r} as {file}.")


def release(
    connection: "ConnectionOptions",
    job: Job = None,
    round: Round = None,
    tag: Annotated[
        list[str] | None,
        option("--tag", "NAME", "Only to devices with all such tags. By default the job's."),
    ] = None,
    share: Annotated[
        float, option("--share", "0.05", "Only to this share of them, as a trial.")
    ] = 1,
    json: Json = False,
) -> None:
    """Hand a model to the devices, or roll back to an earlier one.

    A job's final model is released without this command, unless it is held back. This command
    compares nothing: the devices take the model on your word.
    """
    from fedbus.cli.render.progress import fleet_with_progress
    from fedbus.cli.render.tables import audience

    if tag and not all(name.strip(", ") for name in tag):  # as from a variable that is not set
        raise FedbusError("--tag is empty. Name a tag, or leave it out to release to all.")
    output = Output(json)
    done = fleet_with_progress(connection, output).release(job, round, tag_names(tag), share)
    output.result(
        done,
        f"Released round {done['round']} of {done['name']!r} to {audience(done['tags'], share)}. "
        "Devices that are away get it when they return.",
    )


def releases(connection: "ConnectionOptions", json: Json = False) -> None:
    """List the released models, with their scores and the devices that hold each."""
    from fedbus.cli.render.tables import release_lines
    from fedbus.client.fleet import Fleet

    Output(json).rows(Fleet(connection).releases(), release_lines)
