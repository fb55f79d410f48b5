"""Gives devices credit to upload, so that only a few updates are in memory at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from fedbus_core import limits
from fedbus_core.blob import Blob
from fedbus_core.machine.folder import Folder
from fedbus_core.machine.role import Role
from fedbus_core.protocol.topics import Peer
from fedbus_core.protocol.transfer import Chunk, Pull
from fedbus_core.transfer.download import Download, Window
from fedbus_core.transfer.sender import Sender
from fedbus_fl_server.aggregation.aggregate import Update
from fedbus_fl_server.devices.roster import Roster
from fedbus_fl_server.round.spool import Spool

BUDGET = 16 * limits.MIB
FEWEST_SLOTS = 2  # one arrives while the other is added
SLOT_SECONDS = 0.5
FAST_RATE = 20 * limits.MIB  # bytes a second
LARGEST_IN_MEMORY = 128 * limits.MIB  # a larger update goes to a file from its first byte
LANE = "spool"  # so that one update is written while another is added


@dataclass(slots=True)
class Upload:
    """An update on its way in."""

    download: Download
    arrived: Callable[[Update], None]
    began: float = math.inf
    moved: float = math.inf


class Uploads:
    """A slow upload moves to a file and gives up its slot, so that it holds up no fast one."""

    def __init__(
        self, role: Role, folder: Folder, roster: Roster, sender: Sender, size: int
    ) -> None:
        """`size` is the most bytes in an update. The `sender` knows what the broker lets pass."""
        self._active: dict[str, Upload] = {}
        self._role, self._folder, self._roster, self._sender = role, folder, roster, sender
        self._slots = max(FEWEST_SLOTS, BUDGET // max(size, 1))
        self._slow_after = SLOT_SECONDS + size / FAST_RATE
        self._waiting: dict[str, Upload] = {}
        self._in_slots: set[str] = set()
        self._spools: dict[str, Spool] = {}
        self._disk_works = True

    def ask(self, device: str, blob: Blob, arrived: Callable[[Update], None]) -> None:
        """Calls `arrived` once all of the update is here. It can be read until `release`."""
        known = self._roster.devices.get(device)
        window = known.window if known else Window()
        self._waiting[device] = Upload(Download(blob.digest, blob, window), arrived)
        self._grant()

    def release(self, device: str) -> None:
        """The update has been added, or is not wanted after all."""
        self._waiting.pop(device, None)
        self._active.pop(device, None)
        self._in_slots.discard(device)
        if (spool := self._spools.pop(device, None)) is not None:
            self._role.work(spool.delete, lane=LANE)
        self._grant()

    def clear(self) -> None:
        self._waiting.clear()
        for device in list(self._active):
            self.release(device)

    def resume(self, device: str) -> None:
        """Go on from where the upload was, after the link was cut."""
        if (upload := self._active.get(device)) and not upload.download.complete:
            self._pull(device, upload.download.restart(self._role.now))

    def moved(self, device: str) -> float:
        """When a part of the device's update last arrived. It is now, for one that has no slot."""
        if device in self._waiting:
            return self._role.now
        upload = self._active.get(device)
        return upload.moved if upload else -math.inf

    def on_chunk(self, device: str, chunk: Chunk) -> None:
        upload = self._active.get(device)
        if upload is None or chunk.name != upload.download.name or upload.download.complete:
            return
        upload.moved = self._role.now
        pull = upload.download.receive(chunk, self._role.now)
        if device in self._spools:
            self._spill(device, upload, pull)
        elif pull:
            self._pull(device, pull)
        elif upload.download.complete:
            del self._active[device]
            upload.arrived(memoryview(upload.download.take()))

    def tick(self) -> None:
        now = self._role.now
        for device, upload in list(self._active.items()):
            if upload.download.complete:  # its last piece is being written
                continue
            if now >= upload.download.retry_at:
                self._pull(device, upload.download.retry(now))
            is_slow = now - upload.began > self._slow_after
            if is_slow and self._disk_works and device in self._in_slots:
                self._move_to_disk(device, upload)
                self._in_slots.discard(device)
        self._grant()

    def _grant(self) -> None:
        while self._waiting and len(self._in_slots) < self._slots:
            device = next(iter(self._waiting))
            upload = self._active[device] = self._waiting.pop(device)
            upload.began = upload.moved = self._role.now
            self._in_slots.add(device)
            if upload.download.blob.size > LARGEST_IN_MEMORY and self._disk_works:
                self._move_to_disk(device, upload)
            self.resume(device)

    def _pull(self, device: str, pull: Pull) -> None:
        if pull.chunk > self._sender.chunk:
            pull = pull.model_copy(update={"chunk": self._sender.chunk})
        self._role.tell(Peer("device", device), pull)

    def _move_to_disk(self, device: str, upload: Upload) -> None:
        if device not in self._spools:
            self._spools[device] = Spool(self._folder, self._role.nonce())
            self._spill(device, upload, None)

    def _spill(self, device: str, upload: Upload, pull: Pull | None) -> None:
        """Write what has come. The next `pull` waits for that, so a slow disk fills no memory."""
        spool, data, is_last = (
            self._spools[device],
            upload.download.take(),
            upload.download.complete,
        )

        def written(_: None) -> None:
            if self._active.get(device) is not upload:
                return
            if pull:
                self._pull(device, pull)
            elif is_last:
                del self._active[device]
                upload.arrived(spool)

        if data:
            failed = partial(self._on_write_error, device, upload)
            self._role.work(partial(spool.append, data), written, failed, lane=LANE)

    def _on_write_error(self, device: str, upload: Upload, error: Exception) -> None:
        """Take the update again, into memory. The next checkpoint reports what ails the disk."""
        if not isinstance(error, OSError):
            raise error
        self._disk_works = False
        if self._active.get(device) is upload:
            self.release(device)
            self.ask(device, upload.download.blob, upload.arrived)
