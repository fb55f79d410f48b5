"""Gives devices credit to upload, so that only a few updates are in memory at a time."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from fedbus_core import limits
from fedbus_core.blob import Blob, Buffer
from fedbus_core.machine.folder import Folder
from fedbus_core.machine.role import Role
from fedbus_core.protocol.topics import Peer
from fedbus_core.protocol.transfer import Chunk, Pull
from fedbus_core.transfer.download import Download, Window

BUDGET = 16 * limits.MIB
FEWEST_SLOTS = 2  # one arrives while the other is added
SLOT_SECONDS = 0.5
FAST_RATE = 20 * limits.MIB  # bytes a second
SPOOL = "spool-"

Reader = Callable[[], Buffer]  # called as work


@dataclass(slots=True)
class Upload:
    download: Download
    began: float
    moved: float
    spool: str | None = None
    spooled: int = 0


class Uploads:
    """A slow upload moves to a file and gives up its slot, so that it holds up no fast one."""

    def __init__(
        self, role: Role, folder: Folder, arrived: Callable[[str, Reader], None], size: int
    ) -> None:
        self.active: dict[str, Upload] = {}
        self._role, self._folder, self._arrived = role, folder, arrived
        self._slots = max(FEWEST_SLOTS, BUDGET // max(size, 1))
        self._slow_after = SLOT_SECONDS + size / FAST_RATE
        self._waiting: dict[str, Download] = {}
        self._in_memory: set[str] = set()
        self.chunk = limits.CHUNK_BYTES

    def ask(self, device: str, blob: Blob, window: Window) -> None:
        self._waiting[device] = Download(blob.digest, blob, window)
        self._grant()

    def release(self, device: str) -> None:
        """The update has been added, or is not wanted after all."""
        self._waiting.pop(device, None)
        self._in_memory.discard(device)
        if (upload := self.active.pop(device, None)) and upload.spool:
            self._role.work(partial(self._delete, upload.spool))
        self._grant()

    def clear(self) -> None:
        self._waiting.clear()
        for device in list(self.active):
            self.release(device)

    def resume(self, device: str) -> None:
        """Go on from where the upload was, after the link was cut."""
        if upload := self.active.get(device):
            self._pull(device, upload.download.restart(self._role.now))

    def on_chunk(self, device: str, chunk: Chunk) -> None:
        upload = self.active.get(device)
        if upload is None or chunk.name != upload.download.name:
            return
        upload.moved = self._role.now
        if pull := upload.download.receive(chunk, self._role.now):
            self._pull(device, pull)
        if upload.spool:
            self._spill(upload, upload.spool)
        if upload.download.complete:
            del self.active[device]
            data, spool = upload.download.take(), upload.spool
            self._arrived(device, partial(self._unspool, spool) if spool else lambda: data)

    def tick(self) -> None:
        now = self._role.now
        for device, upload in list(self.active.items()):
            if now >= upload.download.retry_at:
                self._pull(device, upload.download.retry(now))
            if not upload.spool and now - upload.began > self._slow_after:
                upload.spool = SPOOL + self._role.nonce()
                self._spill(upload, upload.spool)
                self._in_memory.discard(device)
        self._grant()

    def _grant(self) -> None:
        now = self._role.now
        while self._waiting and len(self._in_memory) < self._slots:
            device = next(iter(self._waiting))
            self.active[device] = Upload(self._waiting.pop(device), now, now)
            self._in_memory.add(device)
            self.resume(device)

    def _pull(self, device: str, pull: Pull) -> None:
        if pull.chunk > self.chunk:
            pull = pull.model_copy(update={"chunk": self.chunk})
        self._role.tell(Peer("device", device), pull)

    def _spill(self, upload: Upload, name: str) -> None:
        if data := upload.download.take():
            self._role.work(partial(self._write, name, upload.spooled, data))
            upload.spooled += len(data)

    # A spool that could not be written fails its checksum, and a full disk shows at the checkpoint.

    def _write(self, name: str, offset: int, data: Buffer) -> None:
        with suppress(OSError):
            self._folder.write_at(name, offset, data, sync=False)

    def _unspool(self, name: str) -> Buffer:
        try:
            return self._folder.read(name)
        except OSError:
            return b""
        finally:
            self._delete(name)

    def _delete(self, name: str) -> None:
        with suppress(OSError):
            self._folder.delete(name)
