"""A state folder in memory, which can fill up, and can kill its process between two writes."""

import errno


class Killed(BaseException):
    pass


class Disk:
    def __init__(self):
        self.files = {}
        self.full = False
        self._synced = {}  # what a power cut leaves of files with later writes
        self.fuse = None  # the process dies after this many more changes

    def names(self):
        return list(self.files)

    def read(self, name, start=0, end=None):
        if name not in self.files:
            raise FileNotFoundError(errno.ENOENT, "No such file", name)
        return self.files[name][start:end]

    def write(self, name, *parts, shared=False):
        self._change(name, b"".join(parts))
        self._synced.pop(name, None)

    def write_at(self, name, offset, data, *, sync):
        self._synced.setdefault(name, self.files.get(name, b""))
        kept = self.files.get(name, b"")[:offset].ljust(offset, b"\0")
        if self.fuse == 0 or self.full:
            self.files[name] = kept + bytes(data)[: len(data) // 2]
        self._change(name, kept + bytes(data))
        if sync:
            del self._synced[name]

    def unsynced(self, name):
        """What was appended to a file, and would not outlive a power cut."""
        return self.files[name][len(self._synced[name]) :] if name in self._synced else b""

    def cut_power(self):
        self.files |= {name: data for name, data in self._synced.items() if name in self.files}
        self._synced.clear()

    def delete(self, name):
        self._change(name, None)

    def _change(self, name, content):
        if self.fuse == 0:
            raise Killed
        if content is None:
            self.files.pop(name, None)
        elif self.full:
            raise OSError(errno.ENOSPC, "No space left on device")
        else:
            self.files[name] = content
        if self.fuse is not None:
            self.fuse -= 1
            if self.fuse == 0:
                raise Killed
