"""`fedbus watch`, as a live view and as plain lines. Both outlast any outage."""

import math

from fedbus.cli.output import Output
from fedbus.cli.progress import Progress
from fedbus.cli.tables import job_line, status_lines
from fedbus.client.chronicle import Chronicle
from fedbus.client.client import Client
from fedbus.client.link import Link
from fedbus.client.status import read_status, status_of
from fedbus_core.messages.control import Summary


async def draw(link: Link) -> None:
    import structlog

    from fedbus.cli.display import fleet_view, live

    def drop(*_: object) -> str:
        raise structlog.DropEvent  # a log line would tear the view, which tells the same

    structlog.configure(processors=[drop])
    async with Client(link, patience=None, timeout=math.inf) as client:
        chronicle = Chronicle(client)
        with live(lambda: fleet_view(status_of(client), chronicle.volume.lines), screen=True):
            await chronicle.follow()


async def narrate(link: Link, output: Output) -> None:
    progress = Progress(output)
    told: set[str] = set()  # of what still holds
    begun = False

    def on_look(waiting: str | None) -> None:
        progress.waiting(waiting)
        if begun and client.state and chronicle.is_current():
            news = _news(client)
            for text in news:
                if text not in told:
                    output.say(text)
            told.clear()
            told.update(news)

    def on_line(line: Summary) -> None:
        if not past or line.job != past.id or line.round > past.round:
            progress.line(line)

    async with Client(link, patience=None, timeout=math.inf, on_look=on_look) as client:
        chronicle = Chronicle(client)
        status = await read_status(client)
        output.say(*status_lines(status), "")
        progress.told(status["waiting"])
        past = client.state.committed.job if client.state and client.state.committed else None
        told.update(_news(client))
        begun = True
        await chronicle.follow(on_line)


def _news(client: Client) -> list[str]:
    status = status_of(client)
    job = status["job"]
    running = job and f"{job['name']}: running"  # its count changes with each round
    phase = running if status["phase"] in ("running", "scoring") else job and job_line(status)
    return [*([phase] if phase else []), *(f"Warning: {text}" for text in status["warnings"])]
