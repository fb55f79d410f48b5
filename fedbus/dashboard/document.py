"""The page as one HTML file that loads nothing: live, or as a report with its data inside."""

import hashlib
import time
from base64 import b64encode
from collections.abc import Mapping, Sequence
from importlib.resources import files
from string import Template
from typing import Any

from pydantic_core import to_json

from fedbus.client.status import FleetStatus, gauges
from fedbus_core.protocol.control import Summary
from fedbus_core.protocol.reasons import AlertCode

SCRIPTS = "format chart history feed job fleet scores jobs releases statistics main"
UNSHOWN = {"job", "digest", "examples", "late"}


def rows(lines: Sequence[Summary]) -> list[dict[str, Any]]:
    return [line.model_dump(exclude=UNSHOWN, exclude_none=True) for line in lines]


def scoring(scores: Mapping[str, Any]) -> dict[str, Any]:
    """Of the result of `read_scores`, how the scores are spread, and the worst devices' own."""
    worst = [{"id": id, "scores": scores["devices"][id]} for id in scores.get("worst", ())]
    return {key: scores.get(key) for key in ("invited", "scored", "examples", "spread")} | {
        "worst": worst
    }


def of_a_run(status: FleetStatus) -> FleetStatus:
    """The status without advice to start daemons, which the user of `fedbus run` cannot follow."""
    alerts = zip(status["warning_codes"], status["warnings"], strict=True)
    kept = [alert for alert in alerts if alert[0] != AlertCode.NO_SPARE]
    return status | {
        "warning_codes": [code for code, _ in kept],
        "warnings": [text for _, text in kept],
        "gone": [daemon | {"cure": None} for daemon in status["gone"]],
    }


def report(
    status: FleetStatus,
    lines: Sequence[Summary],
    scores: Mapping[str, Any] | None = None,
    failure: str | None = None,
) -> bytes:
    """The report of a run. `failure` says why the run ended early."""
    return document(
        {
            "source": "report",
            "time": time.time(),
            "failure": failure,
            "status": of_a_run(status),
            "gauges": gauges(status, lines),
            "start": 0,
            "rounds": rows(lines),
            "scoring": scores and scoring(scores),
        }
    )


def document(data: object = None) -> bytes:
    """Without data, the page asks its server."""

    def read(name: str) -> str:
        return files(__package__).joinpath("page", name).read_text("utf-8")

    script = "\n".join(read(f"{name}.js") for name in SCRIPTS.split())
    page = Template(read("index.html")).substitute(
        style=read("style.css"),
        script=script,
        script_hash=b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=to_json(data).decode().replace("<", "\\u003c"),  # so that no text can end the element
    )
    return page.encode()
