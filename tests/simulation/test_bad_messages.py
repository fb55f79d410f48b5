"""Whatever is published on the fleet's topics, no role falls over."""

import json
from random import Random

import msgpack
import pytest

from fedbus_core import limits
from fedbus_core.machine.machine import Publish
from tests.simulation.fleet import TOPICS, Fleet

ODD = [
    None,
    True,
    -1,
    0,
    1,
    2**63 - 1,
    2**64 - 1,
    1e30,
    1e308,
    "",
    "x" * 70,
    "../é",
    b"\0" * 9,
    [],
    {},
]


def traffic(**settings):
    fleet, seen = Fleet(servers=2, coordinators=2), {}
    fleet.world.observers.append(lambda _, topic, payload: seen.update({topic: payload}))
    fleet.run(2, **settings)
    return seen


def test_garbage_oversized_and_other_versions_are_counted_and_dropped():
    junk = [
        b"\xc1\xff",
        b"{not json",
        b"[" * 5000,
        b'{"v":' + b"[" * 5000,
        b"\x91" * 5000,
        b"\xdd\xff\xff\xff\xff",
        b'{"v":1,"type":"state"}',
        b'{"v":1,"type":[]}',
        b'{"v":9,"type":"state"}',
        bytes(limits.MESSAGE_BYTES + 1),
    ]
    fleet = Fleet(servers=2, coordinators=2)
    fleet.start().submit(3)
    fleet.reach(2)
    for topic in traffic():
        for payload in junk:
            fleet.world.publish(None, Publish(topic, payload))
    assert [line["updates"] for line in fleet.finish()] == [4, 4, 4]
    for process in fleet.world.processes.values():
        assert {"malformed", "other_version", "oversized"} <= process.machine.dropped.keys()
    assert fleet.state.servers["s0"].dropped > 0


def test_a_message_from_the_wrong_kind_of_sender_is_dropped():
    fleet = Fleet().start()
    fleet.wait(lambda: fleet.state)
    forged = fleet.state.model_copy(update={"ballot": fleet.state.ballot._replace(term=99)})
    fleet.world.publish(None, Publish(TOPICS.round(1, "request", "s0", "d0"), forged.encode()))
    fleet.world.run(1)
    assert fleet["s0"].machine.dropped == {"wrong_sender": 1}
    assert fleet["s0"].machine.replica.vote.promised.term == 1


def mangle(value, random):
    if isinstance(value, dict | list) and value and random.random() < 0.9:
        at = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[at] = mangle(value[at], random)
        return value
    return random.choice(ODD)


@pytest.mark.parametrize("seed", [*range(12), 22])
def test_a_device_whose_messages_are_mangled_stops_nobody(seed):
    fleet, random = Fleet(servers=2, devices=5, seed=seed), Random(seed)

    def meddle(process, topic, payload):
        if process is fleet["d0"]:
            for _ in range(10):
                fields = json.loads(payload) if payload[:1] == b"{" else msgpack.unpackb(payload)
                if isinstance(fields, dict) and random.random() < 0.3:
                    fields[random.choice(["staleness", "scores", "pulls", "data", "failure"])] = 1
                fleet.world.publish(None, Publish(topic, msgpack.packb(mangle(fields, random))))

    fleet.world.observers.append(meddle)
    compression = {"upload": "topk", "topk_share": 1, "download": "int8"}  # loses nothing here
    settings = {"compression": compression} if seed % 2 else {}
    history = fleet.run(4, job=settings, max_staleness=seed % 3)
    assert [line["outcome"] for line in history] == ["committed"] * 4
    assert all(line["faults"].keys() <= {"d0"} for line in history)
    assert fleet.weights()["w"] == pytest.approx([4] * 4)  # every update adds one


def test_unknown_fields_are_ignored():
    fleet = Fleet(servers=2)
    publish = fleet.world.publish

    def from_a_later_release(sender, message):
        if message.payload[:1] == b"{":
            payload = json.dumps(json.loads(message.payload) | {"later": [1]}).encode()
        else:
            payload = msgpack.packb(msgpack.unpackb(message.payload) | {"later": [1]})
        publish(sender, Publish(message.topic, payload, message.retain))

    fleet.world.publish = from_a_later_release
    assert [line["updates"] for line in fleet.run(2)] == [4, 4]
