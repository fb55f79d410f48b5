"""Messages and records name large data by its digest, and the data moves separately."""

from typing import Annotated

from pydantic import Field
from xxhash import xxh3_128, xxh3_128_hexdigest

from fedbus_core import limits
from fedbus_core.values import Value

Buffer = bytes | bytearray | memoryview
Digest = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
Digester = xxh3_128  # works out `digest` a piece at a time


def digest(data: Buffer) -> str:
    """Guards against accidents, at the speed of memory. TLS and access rules stop forgery."""
    return xxh3_128_hexdigest(data)


class Blob(Value):
    """Names some bytes, without holding them."""

    digest: Digest
    # The largest is an aggregate of one-byte tensors, which holds a float64 for each.
    size: Annotated[int, Field(ge=0, le=8 * limits.MODEL_BYTES)]

    # Each message compares several, and pydantic's general way takes five times as long.
    def __eq__(self, other: object) -> bool:
        return type(other) is Blob and other.digest == self.digest and other.size == self.size

    def __hash__(self) -> int:
        return hash(self.digest)

    @classmethod
    def of(cls, data: Buffer) -> "Blob":
        return cls(digest=digest(data), size=len(data))
