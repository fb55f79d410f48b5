"""Every message comes back from its bytes, and those that others read keep their form.

`release-0.1.0.json` holds what that release made of the same examples: JSON as text, and msgpack
as hex. It is never written again. Later releases may add fields, and change none of these.
"""

import json
from pathlib import Path

import msgpack
import pytest

from fedbus_core.protocol import wire
from fedbus_core.protocol.transfer import Chunk
from tests.core.protocol.examples import EXAMPLES, TYPES

PINNED = {
    name: text.encode() if text.startswith("{") else bytes.fromhex(text)
    for name, text in json.loads(Path(__file__).with_name("release-0.1.0.json").read_text()).items()
}
# The rest of a state is for daemons, which are upgraded together.
WATCHED = (
    "v type job phase round digest waiting warnings leader devices_online servers coordinators"
)
IGNORED = {
    "announcement": {"seconds"},  # optional then, and no longer sent or read
    "census": {"devices"},  # for the `fedbus` command, which is upgraded with the daemons
}


def plain(payload):
    return json.loads(payload) if payload.startswith(b"{") else msgpack.unpackb(payload)


def pinned_fields(name):
    fields = plain(PINNED[name])
    kept = WATCHED.split() if name == "state" else fields.keys() - IGNORED.get(name, set())
    return {key: fields[key] for key in kept}


def known_part(found, known):
    """`found` without the fields that `known` lacks, at any depth."""
    if isinstance(found, dict) and isinstance(known, dict):
        return {key: known_part(found[key], known[key]) for key in known if key in found}
    if isinstance(found, list) and isinstance(known, list) and len(found) == len(known):
        return list(map(known_part, found, known))
    return found


def assert_has(payload, fields):
    # By their text, since 1, 1.0 and True are equal in Python and not on the wire.
    assert repr(known_part(plain(payload), fields)) == repr(fields)


def example(name):
    return TYPES[name].model_validate(EXAMPLES[name])


def descendants(kind):
    return [found for child in kind.__subclasses__() for found in (child, *descendants(child))]


def test_every_message_type_has_an_example():
    own = [kind for kind in descendants(wire.Message) if kind.__module__.startswith("fedbus")]
    assert sorted(kind.type for kind in own if "type" in vars(kind)) == sorted(EXAMPLES)


@pytest.mark.parametrize("name", TYPES)
def test_a_message_comes_back_from_its_bytes(name):
    payload = example(name).encode()
    assert_has(payload, {"type": name} | EXAMPLES[name])
    assert wire.decode(payload, TYPES) == example(name)


def test_a_chunk_made_without_copies_is_the_same_message():
    assert wire.decode(Chunk.payload(**EXAMPLES["chunk"]), TYPES) == example("chunk")


@pytest.mark.parametrize("name", sorted(PINNED.keys() - {"state"}))
def test_the_first_releases_bytes_decode_to_the_same_values(name):
    assert_has(wire.decode(PINNED[name], TYPES).encode(), pinned_fields(name))


@pytest.mark.parametrize("name", PINNED)
def test_a_reader_of_the_first_release_finds_all_that_it_knows(name):
    payload = example(name).encode()
    assert payload.startswith(b"{") == PINNED[name].startswith(b"{")
    assert_has(payload, pinned_fields(name))
