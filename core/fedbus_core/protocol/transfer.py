"""Messages that move a blob, between any two roles."""

from typing import Annotated

from pydantic import Field

from fedbus_core import limits
from fedbus_core.blob import Buffer
from fedbus_core.protocol.wire import VERSION, Message, pack
from fedbus_core.values import Count, Id

ChunkSize = Annotated[int, Field(ge=limits.KIB)]
BIN32 = b"\xc6"  # msgpack's mark for bytes


class Pull(Message):
    """Credit: send these bytes, in chunks of at most this size."""

    type = "pull"
    senders = ("device", "server", "coordinator", "operator", "viewer")

    name: Id
    start: Count
    end: Count
    chunk: ChunkSize


class Chunk(Message):
    """A piece of a blob, in answer to a pull."""

    type = "chunk"
    senders = ("device", "server", "coordinator", "operator")

    name: Id
    offset: Count
    data: bytes

    @classmethod
    def payload(cls, name: str, offset: int, data: Buffer) -> bytes:
        """As `encode`, but the data is copied once and not three times."""
        head = pack({"v": VERSION, "type": cls.type, "name": name, "offset": offset, "data": None})
        return b"".join((head[:-1], BIN32, len(data).to_bytes(4), data))


class Missing(Message):
    """The answer to a pull for something that the sender does not hold."""

    type = "missing"
    senders = ("server", "operator")

    name: Id


class Echo(Message):
    """Sent to oneself through the broker, to learn what it lets pass and how fast."""

    type = "echo"
    senders = ("server", "operator", "viewer")

    sent: Count = 0  # bytes of chunks sent before this
    padding: bytes = b""
    greeting: Count | None = None  # numbers those that ask whether the subscription has begun
