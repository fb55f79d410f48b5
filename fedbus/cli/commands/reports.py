"""The commands that tell how a fleet and its job are doing."""

from typing import TYPE_CHECKING, Annotated

import typer

from fedbus.cli.options import Job, Json, option, tag_names
from fedbus.cli.render.output import Output
from fedbus_core.errors import FedbusError

if TYPE_CHECKING:
    from fedbus.client.connection import ConnectionOptions


def status(connection: "ConnectionOptions", job: Job = None, json: Json = False) -> None:
    """Show the fleet, its jobs, and what it waits for."""
    from fedbus.cli.render.tables import status_lines
    from fedbus.client.fleet import Fleet

    status = Fleet(connection).status(job)
    Output(json).result(status, *status_lines(status))


def history(
    connection: "ConnectionOptions",
    job: Job = None,
    json: Json = False,
    csv: Annotated[bool, option("--csv", None, "Print CSV, for a spreadsheet.")] = False,
) -> None:
    """Show each round of the job."""
    import sys

    from fedbus.cli.render.tables import history_lines, write_csv
    from fedbus.client.fleet import Fleet

    if json and csv:
        raise FedbusError("--json and --csv are two forms of the same thing. Give one of them.")
    output, lines = Output(json), Fleet(connection).summaries(job)
    if csv:
        write_csv(lines, sys.stdout)
    elif json:
        for line in lines:
            output.record(line.model_dump(exclude_none=True))
    else:
        output.say(*history_lines(lines))


def jobs(
    connection: "ConnectionOptions",
    everything: Annotated[
        bool, option("--all", None, "Also the earlier runs of stats and evaluate, as --json does.")
    ] = False,
    json: Json = False,
) -> None:
    """List the fleet's jobs, the newest first."""
    from fedbus.cli.render.tables import jobs_lines
    from fedbus.client.fleet import Fleet, Row

    output, found = Output(json), list[Row]()
    try:
        Fleet(connection).jobs(found.append)
    finally:  # show the newer jobs even if an older one could not be fetched
        for job in found:
            output.record(job)
        if found and not json:
            output.say(*jobs_lines(found, everything=everything))
    if not found:
        output.say("This fleet has no job. Start one with `fedbus submit JOB.toml`.")


def audit(connection: "ConnectionOptions", json: Json = False) -> None:
    """Show who has submitted, steered, released, recovered or revoked what, and when."""
    from fedbus.cli.render.tables import audit_lines
    from fedbus.client.fleet import Fleet

    Output(json).rows(Fleet(connection).audit(), audit_lines)


def devices(
    connection: "ConnectionOptions",
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[WORD]...", help="Part of an id, site, version, tag or error."),
    ] = None,
    site: Annotated[str | None, option("--site", "NAME", "Only those at this site.")] = None,
    tag: Annotated[list[str] | None, option("--tag", "NAME", "Only those with the tag.")] = None,
    online: Annotated[
        bool | None, option("--online/--offline", None, "Only those.", show_default=False)
    ] = None,
    failing: Annotated[bool, option("--failing", None, "Only those with an error.")] = False,
    job: Annotated[
        str | None, option("--job", "JOB", "Show this job's scores, and not the newest.")
    ] = None,
    json: Json = False,
) -> None:
    """List the devices, online or not, each with its newest score."""
    import asyncio

    from fedbus.cli.render.devices import device_lines
    from fedbus.client.client import Client
    from fedbus.client.device_scores import with_scores
    from fedbus.client.devices import DeviceFilter, read_devices
    from fedbus.client.status import status_of

    output = Output(json)
    tags = frozenset(tag_names(tag))
    device_filter = DeviceFilter(" ".join(words or ()), site, tags, online, failing)

    async def show() -> None:
        async with Client(connection) as client:
            known = await with_scores(client, await read_devices(client), job)
            shown = status_of(client)["job"]
        if json:
            for device in device_filter.apply(known):
                output.record(device)
        else:
            output.say(*device_lines(known, device_filter, shown and shown["id"]))

    asyncio.run(show())
