"""The commands that tell how a fleet and its job are doing."""

from typing import TYPE_CHECKING, Annotated

from fedbus.cli.options import Json, option
from fedbus.cli.output import Output
from fedbus_core.errors import FedbusError

if TYPE_CHECKING:
    from fedbus.client.link import Link


def status(link: "Link", json: Json = False) -> None:
    """Show the fleet, its job, and what it waits for."""
    import asyncio

    from fedbus.cli.tables import status_lines
    from fedbus.client.client import Client
    from fedbus.client.status import read_status

    output = Output(json)

    async def show() -> None:
        async with Client(link) as client:
            status = await read_status(client)
        output.result(status, *status_lines(status))

    asyncio.run(show())


def history(
    link: "Link",
    json: Json = False,
    csv: Annotated[bool, option("--csv", None, "Print CSV, for a spreadsheet.")] = False,
) -> None:
    """Show each round of the job."""
    import asyncio
    import sys

    from fedbus.cli.tables import history_lines, write_csv
    from fedbus.client.client import Client
    from fedbus.client.history import read_history

    if json and csv:
        raise FedbusError("--json and --csv are two forms of the same thing. Give one of them.")
    output = Output(json)

    async def show() -> None:
        async with Client(link) as client:
            lines = await read_history(client, await client.job())
        if csv:
            write_csv(lines, sys.stdout)
        elif json:
            for line in lines:
                output.record(line.model_dump(exclude_none=True))
        else:
            output.say(*history_lines(lines))

    asyncio.run(show())
