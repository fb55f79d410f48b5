"""Serves a few read-only paths over HTTP, on a thread of its own, so that no round waits for it."""

import asyncio
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from ipaddress import ip_address

from aiohttp import web

from fedbus_core.errors import FedbusError

View = Callable[[web.Request], web.Response]


@contextmanager
def serving(views: Mapping[str, View], host: str, port: int) -> Iterator[str]:
    """Yields the URL. Port 0 takes any free one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0].lower()
        raise FedbusError(
            f"Cannot listen on port {port} of {host!r}: {cause}. Choose another port or host."
        ) from None
    address, port = listener.getsockname()[:2]
    app = web.Application()
    app.add_routes(web.get(path, _guarded(view, address)) for path, view in views.items())
    loop, stop = asyncio.new_event_loop(), asyncio.Event()

    async def serve() -> None:
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.5)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        await stop.wait()
        await runner.cleanup()

    thread = threading.Thread(target=lambda: loop.run_until_complete(serve()), daemon=True)
    thread.start()
    try:
        yield f"http://{f'[{address}]' if ':' in address else address}:{port}"
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()
        loop.close()


def _guarded(view: View, address: str) -> Callable[[web.Request], Awaitable[web.Response]]:
    private = _is_loopback(address)

    async def handle(request: web.Request) -> web.Response:
        # Against DNS rebinding: a web site could point its own name at 127.0.0.1 and read this.
        if private and not _is_loopback(request.host):
            raise web.HTTPForbidden(text=f"Ask for localhost or {address}.\n")
        return view(request)

    return handle


def _is_loopback(host: str) -> bool:
    """Whether `host`, which may end in a port, names this machine."""
    for name in (host, host.rpartition(":")[0]):
        with suppress(ValueError):
            return name.lower() == "localhost" or ip_address(name.strip("[]")).is_loopback
    return False
