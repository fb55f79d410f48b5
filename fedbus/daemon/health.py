"""A daemon's /metrics and /health."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import monotonic

from fedbus.daemon.exporter import Readings, exporting
from fedbus.daemon.metrics import readings
from fedbus_core.machine.role import Role
from fedbus_core.protocol.control import SILENCE
from fedbus_fl_server.server import Server


@contextmanager
def monitored(roles: Sequence[Role], fleet: str, host: str, port: int) -> Iterator[None]:
    def fault() -> str | None:
        return next(filter(None, map(_fault, roles)), None)

    with exporting(Readings(lambda: readings(roles), fleet), fault, host, port) as urls:
        roles[0].log.info("serving", **urls)
        yield


def _fault(role: Role) -> str | None:
    """What is wrong with this daemon. One that waits for other daemons or devices is healthy."""
    if not role.connected:
        return "not connected to the broker"
    if monotonic() - role.now > SILENCE:  # a connected role has an event every second
        return "the event loop is stalled"
    return role.replica.trouble if isinstance(role, Server) else None
