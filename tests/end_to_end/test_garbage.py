"""What no daemon of this version would send, on every topic."""

import json
from random import Random

import msgpack
from paho.mqtt import publish

from fedbus_core import limits
from tests.end_to_end import toy
from tests.end_to_end.harness import json_lines

TOPICS = (
    *("state", "status/device/d9", "status/server/s9", "status/coordinator/c9", "rollcall/s1"),
    *("report/server/s9", "command/op", "to/server/s1/device/d1", "to/device/d1/server/s1"),
    *("round/1/trigger/first", "round/x/trigger/second", "round/1/summary", "round/1/model/s1"),
    *("round/1/request/s1/d1", "round/1/update/s1/d1", "round/1/aggregate/s1/s9"),
    *("round/1/merged/s9", "status/device/no id"),
)
PAYLOADS = (
    Random(0).randbytes(300),
    b"{" * 5000,
    json.dumps({"v": 99, "type": "state"}).encode(),
    json.dumps({"v": 1, "type": "status", "online": []}).encode(),
    msgpack.packb({"v": 1, "type": "chunk", "offset": -1}),
    msgpack.packb([1, 2]),
    bytes(limits.MESSAGE_BYTES + 1),
)


def test_garbage_is_counted_and_dropped_and_the_job_is_right(stock_mosquitto, fleet_on):
    fleet = fleet_on(stock_mosquitto.url)
    daemons = [fleet.coordinator("c"), fleet.server("s1")]
    daemons += [fleet.agent(id, "--trainer", toy.TRAINER) for id in ("d1", "d2")]
    fleet.gathered(1, 2)
    job = toy.write_job(fleet.folder, 5, min_seconds=0.2)
    submit = fleet.start("submit", "submit", job, "--wait")
    fleet.until(lambda status: status["round"] > 1)

    messages = [(f"fedbus/default/{topic}", data, 1, True) for data in PAYLOADS for topic in TOPICS]
    publish.multiple(messages, "127.0.0.1", stock_mosquitto.port)

    assert submit.wait() == 0
    fleet.command("export", "model.npz")
    toy.check_model(fleet.folder / "model.npz", ["d1", "d2"], range(1, 6))
    fleet.until(lambda status: status["servers"]["s1"]["dropped"] >= len(PAYLOADS))
    for daemon in daemons:
        assert daemon.alive
        reasons = {line["reason"] for line in json_lines(daemon.log) if line["event"] == "dropped"}
        assert reasons >= {"malformed", "oversized", "other_version"}
