"""An update that waits in the state folder, and not in memory."""

from contextlib import suppress

from fedbus_core.blob import Buffer
from fedbus_core.machine.folder import Folder
from fedbus_fl_server.checkpoints.store import SPOOL


class Spool:
    """A file that is written as the update arrives, and read by slicing. Call it from `Work`."""

    def __init__(self, folder: Folder, nonce: str) -> None:
        self._folder, self._name, self._size = folder, SPOOL + nonce, 0

    def append(self, data: Buffer) -> None:
        self._folder.write_at(self._name, self._size, data, sync=False)
        self._size += len(data)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice, /) -> Buffer:
        """Nothing if the file is lost or cut short, so that the update fails its checksum."""
        start, end, _ = part.indices(self._size)
        with suppress(OSError):
            if len(data := self._folder.read(self._name, start, end)) == end - start:
                return data
        return b""

    def delete(self) -> None:
        with suppress(OSError):  # the next start deletes it
            self._folder.delete(self._name)
