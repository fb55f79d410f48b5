"""The disk, as the roles see it. It blocks, so call it from `Work`. Failures are `OSError`."""

from typing import Protocol

from fedbus_core.blob import Buffer


class Folder(Protocol):
    """A flat folder of files."""

    def names(self) -> list[str]: ...

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes: ...

    def write(self, name: str, *parts: Buffer, shared: bool = False) -> None:
        """Replace a file. It is on disk on return, and a crash leaves the old file or the new.

        Only its owner may read it, or with `shared` the owner's group too.
        """

    def write_at(self, name: str, offset: int, data: Buffer, *, sync: bool) -> None:
        """Make `data` the file's end, from `offset`. A crash may leave any part of it.

        With `sync` the content is on disk on return, and a new name after the next `write`.
        """

    def delete(self, name: str) -> None:
        """A file that is not there is no error."""
