"""Whatever bytes a decoder is given, it returns a value or raises its own error."""

import zlib
from contextlib import suppress

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedbus_core import limits
from fedbus_core.brief import Brief
from fedbus_core.errors import DeviceError, FedbusError
from fedbus_core.machine import stored
from fedbus_core.onnx.protobuf import check_self_contained, field_head
from fedbus_core.protocol import wire
from fedbus_core.settings.job import Job
from fedbus_core.tensors import sketch
from fedbus_core.tensors.update_codec import Malformed
from fedbus_core.tensors.weights import Manifest
from tests.core.protocol.examples import EXAMPLES, TYPES
from tests.damage import VALUES, damaged, memory_cap, with_wrong_value
from tests.networks import mlp

WEIGHTS = {"w": np.linspace(-1, 1, 200, dtype=np.float32), "steps": np.array([3])}
MANIFEST = Manifest.of(WEIGHTS)
BRIEF = Brief(job=Job(rounds=1, model={"file": "w.npz"}), manifest=MANIFEST)
SKETCH = sketch.draw(MANIFEST, "int8", MANIFEST.pack(WEIGHTS))
many = settings(max_examples=100)


def assert_dropped_or_can_be_sent_on(payload):
    try:
        message = wire.decode(payload, TYPES)
    except wire.Dropped as reason:
        assert str(reason) in ("malformed", "other_version", "unexpected")
    else:
        assert wire.decode(message.encode(), TYPES) == message


@pytest.mark.parametrize("name", TYPES)
@given(data=st.data())
def test_spoilt_message_is_dropped_or_can_be_sent_on(name, data):
    good = {"v": TYPES[name].v, "type": name} | EXAMPLES[name]
    spoilt = with_wrong_value(good).map(wire.pack) | damaged(TYPES[name](**good).encode())
    assert_dropped_or_can_be_sent_on(data.draw(spoilt))


@many
@given(VALUES.map(msgpack.packb))
def test_any_value_is_dropped_or_can_be_sent_on(payload):
    assert_dropped_or_can_be_sent_on(payload)


PAST_LIMITS = {
    "size": bytes(limits.MESSAGE_BYTES + 1),
    "nested msgpack": b"\x91" * 500_000,
    "nested JSON": b'{"v":' * 100_000,
    "claimed length": b"\xdd\xff\xff\xff\xff",
}


@pytest.mark.parametrize("name", PAST_LIMITS)
def test_payload_past_a_limit_is_dropped_in_little_memory(name):
    with memory_cap(limits.MIB), pytest.raises(wire.Dropped):
        wire.decode(PAST_LIMITS[name], TYPES)


@many
@given(damaged(b"".join(stored.frame(b"the\ncontent"))))
def test_state_file_gives_its_own_content_or_none(data):
    with suppress(stored.Damaged, FedbusError):
        assert stored.unframe("vote", data) == b"the\ncontent"


@many
@given(damaged(BRIEF.encode()) | with_wrong_value(BRIEF.model_dump()).map(msgpack.packb))
def test_brief_is_refused_or_can_be_sent_on(data):
    with suppress(FedbusError):
        brief = Brief.decode(data)
        assert Brief.decode(brief.encode()) == brief


@many
@given(damaged(sketch.pack(SKETCH, None)))
def test_sketch_unpacks_unchanged_or_not_at_all(data):
    with suppress(Malformed):
        assert sketch.unpack(MANIFEST, "int8", data, None) == SKETCH


def test_sketch_that_inflates_is_refused_in_little_memory():
    bomb = zlib.compress(bytes(16 * limits.MIB), 1)
    with memory_cap(limits.MIB), pytest.raises(Malformed):
        sketch.unpack(MANIFEST, "int8", bomb, None)


@many
@given(damaged(mlp([1, 1])))
def test_graph_that_names_a_file_is_refused_whatever_follows(rest):
    graph = field_head(5, 2) + b"\x70\x01"  # an initializer whose data_location is EXTERNAL
    with pytest.raises(DeviceError):
        check_self_contained(field_head(7, len(graph)) + graph + rest)
    with suppress(DeviceError):
        check_self_contained(rest)
