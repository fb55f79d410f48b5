"""A daemon's /metrics and /health."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import monotonic

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from fedbus.daemon.http import serving
from fedbus.daemon.metrics import Readings
from fedbus_core.machine.role import Role
from fedbus_core.protocol.control import SILENCE
from fedbus_fl_server.server import Server


@contextmanager
def monitored(roles: Sequence[Role], fleet: str, host: str, port: int) -> Iterator[None]:
    registry = CollectorRegistry()
    registry.register(Readings(roles, fleet))
    ProcessCollector(registry=registry)

    def metrics(_: web.Request) -> web.Response:
        return web.Response(text=generate_latest(registry).decode())

    def health(_: web.Request) -> web.Response:
        fault = next(filter(None, map(_fault, roles)), None)
        return web.Response(status=503 if fault else 200, text=f"{fault or 'ok'}\n")

    with serving({"/metrics": metrics, "/health": health}, host, port) as url:
        roles[0].log.info("serving", metrics=f"{url}/metrics", health=f"{url}/health")
        yield


def _fault(role: Role) -> str | None:
    """Only this daemon's own. One that waits for other daemons or for devices is healthy."""
    if not role.connected:
        return "not connected to the broker"
    if monotonic() - role.now > SILENCE:  # a connected role has an event every second
        return "the event loop is stalled"
    return role.replica.trouble if isinstance(role, Server) else None
