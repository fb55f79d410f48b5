"""The agent's options on when it may train, and how much it may send."""

import subprocess
from functools import partial
from typing import TYPE_CHECKING, Annotated

from fedbus.cli.options import option, size

if TYPE_CHECKING:
    from fedbus_core.machine.folder import Folder
    from fedbus_edge_client.limits import DeviceLimits

OnlyIf = Annotated[
    str | None,
    option("--only-if", "COMMAND", "Train only when this shell command exits with 0 within 3 s."),
]
DailyBytes = Annotated[
    str | None,
    option("--daily-bytes", "SIZE", "The most for models and updates in a UTC day, such as 20MB."),
]

CONDITION_SECONDS = 3.0  # an invitation lapses after five


def allowance(
    only_if: str | None, daily_bytes: str | None, folder: "Folder"
) -> "DeviceLimits | None":
    if only_if is None and daily_bytes is None:
        return None
    from fedbus_edge_client.limits import DeviceLimits

    most = None if daily_bytes is None else size("--daily-bytes", daily_bytes)
    return DeviceLimits(partial(_holds, only_if) if only_if else None, most, folder)


def _holds(command: str) -> bool:
    import structlog

    try:
        quiet = subprocess.DEVNULL
        done = subprocess.run(
            command, shell=True, stdin=quiet, stdout=quiet, timeout=CONDITION_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        structlog.get_logger().warning("--only-if failed, so the device sits out", cause=str(error))
        return False
    return done.returncode == 0
