"""Messages as bytes: JSON for what a person would watch, msgpack for the rest."""

from collections.abc import Mapping
from typing import Any, ClassVar

import msgpack
from pydantic_core import from_json, to_json

from fedbus_core import limits
from fedbus_core.protocol.topics import RoleName
from fedbus_core.values import Value

VERSION = 1  # of all that devices and watchers read
RECORDS_VERSION = 2  # of the messages that carry a record or lead to one. It is the stored format.
MOST_ITEMS = 4096  # in one msgpack array or map


class Dropped(Exception):
    """A payload that is no message of this protocol. The text is the reason, as it is counted."""


class Message(Value):
    """On the wire, the fields follow `v`, the message's version, and `type`."""

    type: ClassVar[str]
    v: ClassVar[int] = VERSION
    senders: ClassVar[tuple[RoleName, ...]]
    readable: ClassVar[bool] = False

    def encode(self) -> bytes:
        fields = {"v": self.v, "type": self.type, **self.model_dump(exclude_none=True)}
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
        kind = types.get(fields["type"])
        if fields["v"] not in ((kind.v,) if kind else (VERSION, RECORDS_VERSION)):
            raise Dropped("other_version")
        if kind is None:
            raise Dropped("unexpected")
        return kind.model_validate(fields)
    except (ValueError, TypeError, LookupError) as error:
        raise Dropped("malformed") from error
