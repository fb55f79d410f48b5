"""The page as one HTML file that loads nothing: live, or as a report with its data inside."""

import hashlib
from base64 import b64encode
from collections.abc import Sequence
from importlib.resources import files
from string import Template
from typing import Any

from pydantic_core import to_json

from fedbus.client.status import FleetStatus, gauges
from fedbus_core.protocol.control import Summary

SCRIPTS = ("format.js", "chart.js", "history.js", "fleet.js", "main.js")
UNSHOWN = {"job", "digest", "examples", "late"}


def rows(lines: Sequence[Summary]) -> list[dict[str, Any]]:
    return [line.model_dump(exclude=UNSHOWN, exclude_none=True) for line in lines]


def report(status: FleetStatus, lines: Sequence[Summary]) -> bytes:
    present = {"source": "report", "status": status, "gauges": gauges(status, lines)}
    return document(present | {"start": 0, "rounds": rows(lines)})


def document(data: object = None) -> bytes:
    """Without data, the page asks its server."""

    def read(name: str) -> str:
        return files(__package__).joinpath("page", name).read_text("utf-8")

    script = "\n".join(map(read, SCRIPTS))
    page = Template(read("index.html")).substitute(
        style=read("style.css"),
        script=script,
        script_hash=b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=to_json(data).decode().replace("<", "\\u003c"),  # so that no text can end the element
    )
    return page.encode()
