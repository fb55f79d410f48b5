"""Messages that move a blob, between any two roles."""

from typing import Annotated

from pydantic import Field

from fedbus_core import limits
from fedbus_core.blob import Buffer
from fedbus_core.values import Count, Id
from fedbus_core.wire import VERSION, Message, pack

ChunkSize = Annotated[int, Field(ge=limits.KIB)]


class Pull(Message):
    """Credit: send these bytes, in chunks of at most this size."""

    type = "pull"
    senders = ("device", "server", "operator")

    name: Id
    start: Count
    end: Count
    chunk: ChunkSize


class Chunk(Message):
    type = "chunk"
    senders = ("device", "server", "operator")

    name: Id
    offset: Count
    data: bytes

    @classmethod
    def payload(cls, name: str, offset: int, data: Buffer) -> bytes:
        """As `encode`, without first copying the data into a message."""
        return pack({"v": VERSION, "type": cls.type, "name": name, "offset": offset, "data": data})


class Missing(Message):
    """The answer to a pull for something that the sender does not hold."""

    type = "missing"
    senders = ("server", "operator")

    name: Id


class Echo(Message):
    """Sent to oneself through the broker, to learn what it lets pass and how fast."""

    type = "echo"
    senders = ("server", "operator")

    sent: Count = 0  # bytes of chunks sent before this
    padding: bytes = b""
