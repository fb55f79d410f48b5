"""A job's history on disk: an append-only file of JSON lines, which each record vouches for."""

from xxhash import xxh3_128

from fedbus_core import limits
from fedbus_core.blob import Blob, Buffer
from fedbus_core.folder import Folder
from fedbus_core.record import JobState

PIECE = 4 * limits.MIB


class HistoryFile:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._name = ""
        self._hash = xxh3_128()  # of the part of the file that is known to be right
        self._size = 0

    def extended(self, line: str) -> Blob:
        """What the file would be with one more line."""
        data, hash = line.encode(), self._hash.copy()
        hash.update(data)
        return Blob(digest=hash.hexdigest(), size=self._size + len(data))

    def reach(self, job: JobState, fetched: Buffer | None = None) -> bool:
        """Make the file what this record says. False if that takes a peer's copy."""
        name, line = job.history_name, job.line.encode()
        if fetched is not None:
            self._folder.write(name, fetched)
            self._name = ""
        if name == self._name and self.extended("") == job.history:
            return True
        if name != self._name or self.extended(job.line) != job.history:
            self._scan(name, job.history.size - len(line))
            if self.extended(job.line) != job.history:
                return False
            if line and self._folder_has(name, line):
                self._advance(line)
                return True
        if line:
            self._folder.write_at(name, self._size, line, sync=True)
            self._advance(line)
        return True

    def salvage(self, job: JobState) -> JobState:
        """The job with as much of its history as is left."""
        name, line = job.history_name, job.line.encode()
        there = name in self._folder.names()
        data = self._folder.read(name, 0, job.history.size - len(line)) if there else b""
        return job.model_copy(update={"history": Blob.of(data[: data.rfind(b"\n") + 1] + line)})

    def _folder_has(self, name: str, line: bytes) -> bool:
        there = name in self._folder.names()
        return there and self._folder.read(name, self._size, self._size + len(line)) == line

    def _advance(self, data: bytes) -> None:
        self._hash.update(data)
        self._size += len(data)

    def _scan(self, name: str, size: int) -> None:
        self._name, self._hash, self._size = name, xxh3_128(), 0
        if name in self._folder.names():
            for start in range(0, size, PIECE):
                self._advance(self._folder.read(name, start, min(size, start + PIECE)))
