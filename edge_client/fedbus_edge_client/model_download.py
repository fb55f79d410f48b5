"""The brief and the weights that a device needs, from memory or from a server."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from fedbus_core.blob import Blob, Buffer
from fedbus_core.brief import Brief
from fedbus_core.machine.role import Role
from fedbus_core.protocol.topics import Peer
from fedbus_core.protocol.transfer import Pull
from fedbus_core.transfer.download import Window
from fedbus_core.transfer.fetcher import Fetcher
from fedbus_edge_client.limits import DeviceLimits
from fedbus_edge_client.state import AgentState


@dataclass(slots=True)
class ModelCache:
    """What a device has for any download: its disk, its allowance, and the last that it got."""

    memory: AgentState | None
    allowance: DeviceLimits | None
    window: Window = field(default_factory=Window)
    brief: tuple[Blob, Brief] | None = None
    model: tuple[Blob, Buffer] | None = None


class ModelDownload:
    def __init__(
        self,
        role: Role,
        stock: ModelCache,
        blobs: tuple[Blob, Blob],
        ready: Callable[[], None],
        lacking: Callable[[], None],
    ) -> None:
        self._role, self._stock = role, stock
        self._ready, self._lacking = ready, lacking
        self._brief_blob, self.form = blobs
        self.brief = stock.brief[1] if stock.brief and stock.brief[0] == blobs[0] else None
        self.model = stock.model[1] if stock.model and stock.model[0] == blobs[1] else None
        self.fetcher = Fetcher(role, self._send, stock.window)
        self._opening = False
        self._collected: list[Pull] | None = None

    @property
    def lacking(self) -> int:
        """Bytes."""
        return (self.brief is None) * self._brief_blob.size + (self.model is None) * self.form.size

    def begin(self, server: Peer) -> list[Pull]:
        """Start, or go on with this server. Returns the first pulls for the caller to send."""
        self._collected = []
        if self.brief is None and not self._opening:
            self.fetcher.want(self._brief_blob, [server], self._open, lacking=self._lacking)
        if self.model is None:
            self._stock.model = None
            self.fetcher.want(self.form, [server], self._on_model, lacking=self._lacking)
        if not self._collected:
            self.fetcher.resume()
        pulls, self._collected = self._collected, None
        return pulls

    def close(self) -> None:
        """Lets go of the model now. The collector comes too seldom for buffers this large."""
        self.fetcher.keep_only(())
        self.model, self._ready, self._lacking = None, lambda: None, lambda: None

    def _send(self, server: Peer, pull: Pull) -> None:
        if self._collected is None:
            self._role.tell(server, pull)
        else:
            self._collected.append(pull)

    def _open(self, data: Buffer) -> None:
        def open() -> Brief:
            brief = Brief.decode(data)
            if self._stock.memory:
                self._stock.memory.keep_brief(data)
            return brief

        self._opening = True
        size = math.inf if self._stock.memory else 16 * len(data)
        self._role.work(open, self._on_brief, self._unreadable, size=size)

    def _unreadable(self, error: Exception) -> None:
        self._role.log.error("cannot read the job; this agent may be too old", cause=str(error))
        self._lacking()

    def _on_brief(self, brief: Brief) -> None:
        self.brief, self._stock.brief = brief, (self._brief_blob, brief)
        self._ready()

    def _on_model(self, data: Buffer) -> None:
        self.model, self._stock.model = data, (self.form, data)
        self._ready()
