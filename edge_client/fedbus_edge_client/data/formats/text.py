"""The lines of a text file, which may be gzipped, damaged or still growing."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from fedbus_core.errors import DeviceError
from fedbus_edge_client.data.cells.names import UNREADABLE
from fedbus_edge_client.data.formats.columns import CHUNK_ROWS

GZIP = b"\x1f\x8b"
BLOCK = 2**17  # characters that are read at a time
LARGEST_BLOCK = 2**21  # where that would be under `CHUNK_ROWS` lines
GLANCE = 2**10  # characters to begin with, where a few lines may do
LINE_LENGTH = 2**22
ERASED = "\0"  # stands for a run of what a power cut leaves: zeros, or erased flash
_ERASED_RUN = re.compile(f"\0+|{UNREADABLE}{{16,}}")


class _GzipSoFar(gzip.GzipFile):
    """A gzip file that may lack its end, since it is being written or the power failed."""

    lacks_end = False

    def read1(self, size: int = -1) -> bytes:
        try:
            return super().read1(size)
        except EOFError:
            self.lacks_end = True
            return b""
        except (gzip.BadGzipFile, zlib.error) as error:
            raise DeviceError("bad_file", f"{self.name} is damaged ({error}).") from None


def first_bytes(path: Path) -> tuple[bytes, bool]:
    """How the file begins once it is unpacked, and whether it is gzipped."""
    with path.open("rb") as file:
        if not (start := file.read(1024)).startswith(GZIP):
            return start, False
    with _GzipSoFar(path) as packed:
        return packed.read1(1024), True


class TextFile:
    """Gives a file's lines a block at a time, without their line ends."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        start, self._is_packed = first_bytes(path)
        marked = json.detect_encoding(start)  # by a byte-order mark; "utf-8" without one
        self._encoding = encoding if encoding and marked == "utf-8" else marked
        self.start = start.decode(self._encoding, "replace")

    def blocks(self, size: int = BLOCK) -> Iterator[tuple[list[str], bool]]:
        """Some lines, and whether they are ended. A last line that is not comes by itself."""
        raw = _GzipSoFar(self.path) if self._is_packed else self.path.open("rb")
        # Bytes of another encoding do no harm in a column that the job does not read.
        with io.TextIOWrapper(raw, self._encoding, errors="replace") as file:
            rest = ""
            while block := file.read(size):
                if ERASED in block or UNREADABLE in block:
                    block = _ERASED_RUN.sub(ERASED, block)
                *lines, rest = (rest + block).split("\n")
                if max(len(rest), len(lines[0]) if lines else 0) >= LINE_LENGTH:
                    text = f"{self.path} has a line of over {LINE_LENGTH:,} characters."
                    raise DeviceError("bad_file", text)
                if size < BLOCK or len(lines) < CHUNK_ROWS:
                    size = min(2 * size, LARGEST_BLOCK)
                if lines:
                    yield lines, True
            # The last line of a gzip file that lacks its end may be cut anywhere.
            if rest and not (isinstance(raw, _GzipSoFar) and raw.lacks_end):
                yield [rest], False

    def head(self, count: int) -> list[str]:
        """The first lines that are ended: `count` of them, or fewer if they are long."""
        head: list[str] = []
        for lines, ended in self.blocks():
            head += lines[: count - len(head)] if ended else []
            if len(head) == count or (len(head) > 3 and sum(map(len, head)) > 2**18):
                break
        return head
