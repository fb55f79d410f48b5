"""The options that give a daemon its /metrics and /health."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Annotated

from fedbus.cli.options import option

if TYPE_CHECKING:
    from fedbus_core.machine.role import Role

MetricsPort = Annotated[
    int | None, option("--metrics-port", "N", "Serve /metrics and /health.", min=0, max=65535)
]
MetricsHost = Annotated[str, option("--metrics-host", "ADDRESS", "Where those two listen.")]


def monitoring(
    roles: Sequence["Role"], fleet: str, host: str, port: int | None
) -> AbstractContextManager[None]:
    if port is None:
        return nullcontext()
    from fedbus.daemon.health import monitored

    return monitored(roles, fleet, host, port)
