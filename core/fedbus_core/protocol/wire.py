"""Messages as bytes: JSON for what a person would watch, msgpack for the rest."""

from collections.abc import Mapping
from typing import Any, ClassVar

import msgpack
from pydantic_core import from_json, to_json

from fedbus_core import limits
from fedbus_core.protocol.topics import RoleName
from fedbus_core.values import Value

VERSION = 1
MOST_ITEMS = 4096  # in one msgpack array or map


class Dropped(Exception):
    """A payload that is no message of this protocol. The text is the reason, as it is counted."""


class Message(Value):
    """On the wire, the fields follow `v`, the protocol version, and `type`."""

    type: ClassVar[str]
    senders: ClassVar[tuple[RoleName, ...]]
    readable: ClassVar[bool] = False

    def encode(self) -> bytes:
        fields = {"v": VERSION, "type": self.type, **self.model_dump(exclude_none=True)}
        return to_json(fields) if self.readable else pack(fields)


def pack(fields: Mapping[str, Any]) -> bytes:
    payload: bytes = msgpack.packb(fields)
    return payload


def decode(payload: bytes, types: Mapping[str, type[Message]]) -> Message:
    if len(payload) > limits.MESSAGE_BYTES:
        raise Dropped("oversized")
    try:
        if payload[:1] == b"{":
            fields = from_json(payload)
        else:
            fields = msgpack.unpackb(payload, max_array_len=MOST_ITEMS, max_map_len=MOST_ITEMS)
        if fields["v"] != VERSION:
            raise Dropped("other_version")
        if fields["type"] not in types:
            raise Dropped("unexpected")
        return types[fields["type"]].model_validate(fields)
    except (ValueError, TypeError, LookupError) as error:
        raise Dropped("malformed") from error
