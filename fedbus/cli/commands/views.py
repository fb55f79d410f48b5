"""The commands that follow a fleet until they are stopped."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Annotated

from fedbus.cli.options import Job, Json, option
from fedbus.cli.render.output import Output
from fedbus_core.errors import FedbusError

if TYPE_CHECKING:
    from fedbus.client.connection import ConnectionOptions
    from fedbus.dashboard.board import Board

LOOPBACK = "127.0.0.1"
PORT = 8710

Dashboard = Annotated[bool, option("--dashboard", None, "Serve the live page, until Ctrl-C.")]
Port = Annotated[
    int, option("--port", "N", "The page's port. 0 takes any free one.", min=0, max=65535)
]


def watch(connection: "ConnectionOptions", job: Job = None, json: Json = False) -> None:
    """Follow the fleet and its job in the terminal.

    Piped, it prints the status and then a line for each round.
    """
    import asyncio

    from fedbus.cli.render.watching import draw, narrate

    output = Output(json)
    asyncio.run(
        draw(connection, job)
        if sys.stdout.isatty() and not json
        else narrate(connection, output, job)
    )


def dashboard(
    connection: "ConnectionOptions",
    port: Port = PORT,
    host: Annotated[
        str, option("--host", "ADDRESS", "Where to listen. The page has no login.")
    ] = LOOPBACK,
    json: Json = False,
) -> None:
    """Serve a live, read-only page of the fleet."""
    import asyncio

    from fedbus.dashboard.board import Board
    from fedbus.dashboard.site import serving_board

    async def follow() -> None:
        async with board.following(connection):
            await asyncio.Event().wait()

    board, output = Board(), Output(json)
    with _until_stopped(), serving_board(board, host, port) as url:
        output.result({"url": url}, f"The dashboard is at {url}. Stop it with Ctrl-C.")
        asyncio.run(follow())


@contextmanager
def page_of_run(output: Output, wanted: bool, port: int) -> Iterator["Board | None"]:
    """Serves a run's dashboard, and goes on until Ctrl-C, since a run may end before it is seen."""
    if not wanted:
        yield None
        return
    from fedbus.dashboard.board import Board
    from fedbus.dashboard.site import serving_board

    with serving_board(board := Board(of_run=True), LOOPBACK, port) as url:
        output.say(f"The dashboard is at {url}.", "")
        try:
            yield board
        except FedbusError:
            if board.failure:  # the job had begun, so the page has something to show
                _stay(output, url, "The run failed:", *board.failure.split("\n"))
            raise
        _stay(output, url)


def _stay(output: Output, url: str, *news: str) -> None:
    from threading import Event

    with _until_stopped():
        output.say("", *news, f"The dashboard stays at {url}. Stop it with Ctrl-C.")
        Event().wait()


def _until_stopped() -> suppress:
    return suppress(KeyboardInterrupt, SystemExit)  # SIGTERM raises the second
