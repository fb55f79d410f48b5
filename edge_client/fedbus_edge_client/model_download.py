"""The brief and the weights that a device needs, from its cache or from a server."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from fedbus_core.blob import Blob, Buffer, digest
from fedbus_core.errors import FedbusError
from fedbus_core.machine.role import Role
from fedbus_core.protocol.topics import Peer
from fedbus_core.protocol.transfer import Chunk, Missing, Pull
from fedbus_core.transfer.download import Window
from fedbus_core.transfer.fetcher import Fetcher
from fedbus_edge_client.state import AgentState, decode_brief

if TYPE_CHECKING:
    from fedbus_core.brief import Brief


class ModelCache:
    """The last briefs and the last model that a device got, and how fast its link was."""

    def __init__(self, state: AgentState | None) -> None:
        self.window = Window()
        self._state = state
        self.saved_brief: tuple[Blob, bytes] | None = None  # on disk at the start, and not yet read
        self.briefs_kept = 1  # one for each active job
        self._briefs: dict[Blob, Brief] = {}  # the one that was used last is last
        self._model: tuple[Blob, Buffer] | None = None
        self.is_early = False  # that model came before its round's invitation

    def brief(self, blob: Blob) -> Brief | None:
        if blob in self._briefs:
            self._briefs[blob] = self._briefs.pop(blob)
        return self._briefs.get(blob)

    def model(self, blob: Blob) -> Buffer | None:
        return self._model[1] if self._model and self._model[0] == blob else None

    def keep_brief(self, brief: tuple[Blob, Brief]) -> None:
        self.saved_brief = None
        self._briefs = dict([*self._briefs.items(), brief][-self.briefs_kept :])

    def keep_model(self, model: tuple[Blob, Buffer] | None) -> None:
        self._model, self.is_early = model, False

    def keep_early(self, chunk: Chunk) -> bool:
        """Keeps the chunk if it is a whole model, and a new one."""
        is_held = self._model is not None and self._model[0].digest == chunk.name
        if is_held or digest(chunk.data) != chunk.name:
            return False
        self._model = Blob(digest=chunk.name, size=len(chunk.data)), chunk.data
        self.is_early = True
        return True

    def decode_brief(self, data: Buffer) -> Brief:
        """A method, so that a cache can share one decoded brief among many devices."""
        return decode_brief(data)

    def read_brief(
        self,
        role: Role,
        data: Buffer,
        done: Callable[[Brief], None],
        failed: Callable[[Exception], None],
    ) -> None:
        is_saved = self.saved_brief is not None and data is self.saved_brief[1]

        def read() -> Brief:
            brief = self.decode_brief(data)
            if self._state and not is_saved:
                self._state.keep_brief(data)
            return brief

        role.work(read, done, failed)


class ModelDownload:
    """Calls `changed` when a part has come or cannot be read, `missing` if the server lacks one."""

    def __init__(
        self,
        role: Role,
        cache: ModelCache,
        blobs: tuple[Blob, Blob],
        changed: Callable[[], None],
        missing: Callable[[], None],
        grown_from: bytes = b"",
    ) -> None:
        """`blobs` are the brief, and the form of the model: its weights, or a sketch.

        A model that is `grown_from` an earlier one begins with that one's bytes.
        """
        self._role, self._cache, self._grown_from = role, cache, grown_from
        self._changed, self._missing = changed, missing
        self._brief_blob, self.form = blobs
        self.brief, self.model = cache.brief(self._brief_blob), cache.model(self.form)
        self.came_early = self.model is not None and cache.is_early
        self.unreadable = False  # the brief is of a job that this agent cannot do
        self._fetcher = Fetcher(role, self._send, cache.window)
        self._reading = False
        saved = cache.saved_brief
        self._saved_brief = saved[1] if saved and saved[0] == self._brief_blob else None
        self._collected: list[Pull] | None = None

    @property
    def lacking(self) -> int:
        """How many bytes are still to be downloaded."""
        rest = max(self.form.size - len(self._grown_from), 0)
        lacks_brief = self.brief is None and self._saved_brief is None
        return lacks_brief * self._brief_blob.size + (self.model is None) * rest

    @property
    def model_begun(self) -> bool:
        fetch = self._fetcher.fetches.get(self.form.digest)
        return self.model is not None or bool(self._grown_from or (fetch and fetch.download.have))

    def begin(self, server: Peer) -> list[Pull]:
        """Start, or go on with this server. Returns the first pulls for the caller to send."""
        self._collected = []
        if self.brief is None and not self._reading:
            if self._saved_brief is None:
                self._fetcher.want(self._brief_blob, [server], self._read, lacking=self._missing)
            else:
                self._read(self._saved_brief)
        if self.model is None:
            self._cache.keep_model(None)  # so that two models are never in memory
            self._fetcher.want(
                self.form,
                [server],
                self._on_model,
                lacking=self._missing,
                beginning=self._grown_from,
            )
        if not self._collected:
            self._fetcher.resume()
        pulls, self._collected = self._collected, None
        return pulls

    def on_chunk(self, server: Peer, chunk: Chunk) -> bool:
        """Whether it was wanted, and nothing of its blob has been lost so far."""
        fetch = self._fetcher.fetches.get(chunk.name)
        return bool(fetch and self._fetcher.on_chunk(server, chunk) and not fetch.download.setbacks)

    def on_missing(self, server: Peer, missing: Missing) -> None:
        self._fetcher.on_missing(server, missing)

    def tick(self) -> None:
        self._fetcher.tick()

    def stop(self) -> None:
        """Fetch nothing more, until `begin` is called again."""
        self._fetcher.keep_only(())

    def close(self) -> None:
        """Let go of the model now. The garbage collector comes too seldom for its size."""
        self.stop()
        self._grown_from = b""
        self.model, self._changed, self._missing = None, lambda: None, lambda: None

    def _send(self, server: Peer, pull: Pull) -> None:
        if self._collected is None:
            self._role.tell(server, pull)
        else:
            self._collected.append(pull)

    def _read(self, data: Buffer) -> None:
        self._reading = True
        self._cache.read_brief(self._role, data, self._on_brief, self._on_unreadable)

    def _on_unreadable(self, error: Exception) -> None:
        if not isinstance(error, FedbusError):
            raise error
        self._role.log.error("cannot read the job", cause=str(error))
        self.unreadable = True
        self.stop()
        self._changed()

    def _on_brief(self, brief: Brief) -> None:
        self.brief = brief
        self._cache.keep_brief((self._brief_blob, brief))
        self._changed()

    def _on_model(self, data: Buffer) -> None:
        self._cache.keep_model((self.form, data))
        self.model = self._cache.model(self.form)
        self._changed()
