"""Each server and coordinator keeps a copy of the revocations of its own broker's fleet folder.

It shows the copy to `fleet serve` on each connection, and gets the folder's list if that has more.
This needs no leader, no quorum and no bridge, so it works while the broker is on hold.
"""

import math
from collections.abc import Callable, Iterator
from typing import Annotated

import structlog
from pydantic import Field

from fedbus.fleet.machine import SimpleMachine, decode
from fedbus_broker.security.acl import keep, kept
from fedbus_core import limits
from fedbus_core.machine.backoff import backoff
from fedbus_core.machine.folder import Folder
from fedbus_core.machine.machine import Publish
from fedbus_core.protocol.topics import Topics
from fedbus_core.protocol.wire import Message
from fedbus_core.values import Amount, Count

log = structlog.get_logger()

FILE = "revocations"
PAGE_BYTES = 64 * limits.KIB
LIST_BYTES = 128 * limits.MIB  # room for as many devices as a server can have
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 3600.0  # between repeats that nobody answers
STORE_AGAIN_SECONDS = 30.0


class Page(Message):
    """A part of a signed list. The pages of one list are sent together, in order."""

    type = "revocations"

    size: Annotated[int, Field(ge=0, le=LIST_BYTES)]  # of the whole list
    start: Count
    data: bytes


class Acknowledgement(Message):
    """The fleet folder has read the daemon's copy."""

    type = "acknowledgement"

    open_for: Amount | None = None  # seconds since the broker's hold ended. None while it lasts.


def pages(copy: bytes) -> Iterator[bytes]:
    for start in range(0, len(copy) or 1, PAGE_BYTES):
        yield Page(size=len(copy), start=start, data=copy[start : start + PAGE_BYTES]).encode()


class Pages:
    """Puts one sender's pages together."""

    def __init__(self) -> None:
        self._data = bytearray()

    def add(self, page: Page) -> bytes | None:
        """Returns the list with its last page, unless one was lost."""
        if page.start == 0:
            self._data.clear()
        if page.start != len(self._data) or page.start + len(page.data) > page.size:
            return None
        self._data += page.data
        if len(self._data) < page.size:
            return None
        whole, self._data = bytes(self._data), bytearray()
        return whole


class Keeper(SimpleMachine):
    """The daemon's side, on the daemon's connection.

    It calls `start_over` if the connection is older than the end of the broker's hold, since what
    the daemon said on connecting has then reached nobody.
    """

    def __init__(
        self, topics: Topics, user: str, folder: Folder, start_over: Callable[[], None]
    ) -> None:
        super().__init__()
        self._show_on, self._hear_on = kept(topics, user), keep(topics, user)
        self._folder, self._start_over = folder, start_over
        self._pages = Pages()
        self._connected_at = math.inf
        self._unanswered = 0

    def on_connect(self) -> None:
        self.subscribe(self._hear_on)
        self._connected_at = self.now
        self._show_in(0)

    def on_disconnect(self) -> None:
        self.deadline = math.inf

    def on_timer(self) -> None:
        self.deadline = math.inf
        self.work(self._read, self._show, self._failed)

    def on_message(self, topic: str, payload: bytes, retained: bool) -> None:
        message = decode(payload, Page, Acknowledgement)
        if isinstance(message, Acknowledgement):
            self._show_in(math.inf)
            if message.open_for is not None and self.now - self._connected_at > message.open_for:
                self._connected_at = math.inf
                self._start_over()
        elif isinstance(message, Page) and (copy := self._pages.add(message)):
            self.work(
                lambda: self._folder.write(FILE, copy), lambda _: self._show(copy), self._failed
            )

    def _read(self) -> bytes:
        return self._folder.read(FILE, 0, LIST_BYTES) if FILE in self._folder.names() else b""

    def _show(self, copy: bytes) -> None:
        self.effects += (Publish(self._show_on, page) for page in pages(copy))
        first = FIRST_PAUSE + len(copy) / limits.MIB  # a long list takes time to arrive
        self.deadline = self.now + backoff(self._unanswered, first, LONGEST_PAUSE)
        self._unanswered += 1

    def _show_in(self, seconds: float) -> None:
        self.deadline, self._unanswered = self.now + seconds, 0

    def _failed(self, error: Exception) -> None:
        log.warning("cannot keep the fleet's revocations", cause=str(error))
        self._show_in(STORE_AGAIN_SECONDS)
