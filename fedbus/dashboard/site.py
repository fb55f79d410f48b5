"""The page's paths."""

from contextlib import AbstractContextManager

from aiohttp import web
from pydantic_core import to_json

from fedbus.daemon.http import serving
from fedbus.dashboard.board import Board
from fedbus.dashboard.document import document


def serving_board(board: Board, host: str, port: int) -> AbstractContextManager[str]:
    """Yields the URL."""
    html = document()

    def page(_: web.Request) -> web.Response:
        return _answer(html, "text/html")

    def live(request: web.Request) -> web.Response:
        try:
            held = int(request.query.get("held", 0))
        except ValueError:
            raise web.HTTPBadRequest(text="held must be a number.\n") from None
        query = request.query
        return _answer(to_json(board.live(query.get("job"), query.get("key"), held)))

    def devices(request: web.Request) -> web.Response:
        return _answer(to_json(board.devices(request.query.get("match", "")[:100])))

    paths = {
        "/": page,
        "/live": live,
        "/devices": devices,
        "/jobs": lambda _: _answer(to_json(board.jobs())),
        "/releases": lambda _: _answer(to_json(board.releases())),
        "/statistics": lambda _: _answer(to_json(board.statistics())),
    }
    return serving(paths, host, port)


def _answer(body: bytes, kind: str = "application/json") -> web.Response:
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    return web.Response(body=body, content_type=kind, charset="utf-8", headers=headers)
