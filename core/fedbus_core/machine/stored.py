"""The frame of every state file: a format version and a checksum, then the content."""

from fedbus_core.blob import Buffer, digest
from fedbus_core.errors import FedbusError

FORMAT = 2


class Damaged(Exception):
    """A state file that is not as it was written."""


def frame(content: Buffer) -> tuple[bytes, Buffer]:
    """The parts of the file."""
    return f"fedbus {FORMAT} {digest(content)}\n".encode(), content


def format_of(data: bytes) -> int:
    """Of a file that `unframe` takes."""
    return int(data.split(b" ", 2)[1])


def unframe(name: str, data: bytes) -> bytes:
    head, _, content = data.partition(b"\n")
    match head.split(b" "):
        case [b"fedbus", version, checksum] if (
            version.isdigit() and checksum == digest(content).encode()
        ):
            if int(version) > FORMAT:
                raise FedbusError(
                    f"The state file {name} has format {int(version)}, and this release reads up "
                    f"to {FORMAT}. Install the newer Fedbus that wrote it."
                )
            return content
    raise Damaged(name)
