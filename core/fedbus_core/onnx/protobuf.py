"""The little of ONNX's protobuf encoding that a device needs, since it has no `onnx`.

Field numbers are those of onnx.proto.
"""

from collections.abc import Iterator

from fedbus_core.errors import DeviceError

DOMAINS = ("", "ai.onnx", "ai.onnx.ml")  # some ops of other domains open files

# Every way from a model to a tensor or a node: message, then field, then the message in it.
_NESTED: dict[str, dict[int, str]] = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {},
}
_NODE_DOMAIN, _EXTERNAL_DATA, _DATA_LOCATION, _MODEL_METADATA = 7, 13, 14, 14


def field_head(number: int, size: int) -> bytes:
    """What stands before `size` bytes of text or message."""
    return _varint(number << 3 | 2) + _varint(size)


def metadata_entry(key: str, value: str) -> bytes:
    """Appended to a model's bytes, this adds to its metadata."""
    name, text = key.encode(), value.encode()
    entry = field_head(1, len(name)) + name + field_head(2, len(text)) + text
    return field_head(_MODEL_METADATA, len(entry)) + entry


def check_self_contained(model: bytes) -> None:
    """Refuse a model that would make its reader open a file."""
    pending = [("model", memoryview(model))]
    try:
        while pending:
            message, data = pending.pop()
            for number, value in _fields(data):
                if message == "tensor" and number in (_EXTERNAL_DATA, _DATA_LOCATION) and value:
                    raise ValueError("it names a file")
                if isinstance(value, int):
                    continue
                if (message, number) == ("node", _NODE_DOMAIN) and str(
                    value, "utf-8"
                ) not in DOMAINS:
                    raise ValueError("it has an op that is not standard ONNX")
                if number in _NESTED[message]:
                    pending.append((_NESTED[message][number], value))
    except (ValueError, IndexError) as error:
        raise DeviceError("bad_plan", f"The job's graph is refused: {error}.") from error


def _varint(number: int) -> bytes:
    digits = bytearray()
    while number > 127:
        digits.append(number & 127 | 128)
        number >>= 7
    return bytes([*digits, number])


def _read_varint(data: memoryview, at: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        number |= (data[at] & 127) << shift
        at += 1
        if data[at - 1] < 128:
            return number, at
    raise ValueError("it is not ONNX")


def _fields(data: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    at = 0
    while at < len(data):
        tag, at = _read_varint(data, at)
        number, form = tag >> 3, tag & 7
        if tag >> 32 or form not in (0, 1, 2, 5):  # protobuf would cut a longer tag short
            raise ValueError("it is not ONNX")
        if form in (1, 5):
            at += 8 if form == 1 else 4
            continue
        value, at = _read_varint(data, at)
        if form == 0:
            yield number, value
        else:
            yield number, data[at : at + value]
            at += value
    if at > len(data):
        raise ValueError("it is cut short")
