"""From sensor topics to live predictions in a secure fleet, with a server killed on the way."""

import json
import queue
import subprocess
import sys
import tomllib
from collections import Counter
from contextlib import contextmanager

import pytest
from paho.mqtt import client as mqtt
from xxhash import xxh3_64_intdigest

import fedbus
from fedbus_broker.local import start
from fedbus_broker.local.child_process import child
from tests.brokers import Mosquitto
from tests.end_to_end.harness import SECONDS, wait_for
from tests.end_to_end.test_monitoring import scrape
from tests.examples.test_examples import EXAMPLES
from tests.stored.fleets import FleetWithKits

MACHINES = [sys.executable, EXAMPLES / "sensors/machines.py"]
GATEWAYS = "east", "north", "west"
STATES = {"pump-1": "ok", "pump-2": "worn", "pump-3": "blocked"}  # while they send no labels
ROWS = 3 * 3 * 160  # gateways, pumps, and the readings of four seconds


@pytest.fixture
def fleet(tmp_path):
    """Its `ports` are those of each gateway's own sensor broker."""
    with FleetWithKits(tmp_path) as fleet:
        fleet.ports = {id: fleet.running.enter_context(Mosquitto()).port for id in GATEWAYS}
        where = "--host", "localhost", "--port", start.free_port()
        fleet.command("fleet", "init", "fleet", *where, "--secure-only")
        fleet.variables["FEDBUS_METRICS_PORT"] = "0"
        fleet.start_hub()
        for id, port in fleet.ports.items():
            sensors = "--sensor-broker", f"mqtt://{start.HOST}:{port}", "--record", "plant/+/#"
            options = "--id", id, "--data", f"data-{id}", *sensors, "--predict"
            fleet.member("agent", id, "enrolment", *options)
        fleet.gathered(servers=2, devices=3)
        yield fleet
        print(fleet.logs(), file=sys.stderr)


@contextmanager
def heard(port, filter):
    messages = queue.Queue()
    client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
    client.on_message = lambda _, __, message: messages.put(json.loads(message.payload))
    client.connect(start.HOST, port)
    client.subscribe(filter)
    client.loop_start()
    yield lambda: messages.get(timeout=SECONDS)
    client.disconnect()


def predicted(port, model, job):
    """The share of right answers among 30 live predictions, once they come from that job."""
    with heard(port, f"predictions/{model}/#") as next_one:
        wait_for(lambda: next_one()["job"] == job)
        predictions = [next_one() for _ in range(30)]
    assert {own["job"] for own in predictions} == {job}
    return sum(own["prediction"] == STATES[own["series"]] for own in predictions) / 30


def job_from_fleet(operator, folder, template, **changes):
    operator.init(folder, template, target="state")
    job = tomllib.loads((folder / "job.toml").read_text())
    if template == "onnx":
        job["model"]["file"] = str(folder / job["model"]["file"])
    return job | changes


def holders(operator):
    return {row["job"]: set(row["devices"]) for row in operator.releases() if row["devices"]}


@pytest.mark.timeout(300)
def test_a_secure_fleet_records_learns_survives_holds_back_releases_and_predicts(fleet):
    operator = fedbus.connect(kit=fleet.folder / "fleet/kits/operator", timeout=SECONDS)
    ports = [str(port) for port in fleet.ports.values()]

    # Recording and statistics.
    subprocess.run([*MACHINES, *ports, "--labelled", "--seconds", "4"], check=True)
    stats = wait_for(lambda: (s := operator.stats("state"))["rows"] >= 0.99 * ROWS and s)
    # On a busy machine, a pause in the midst of a row's readings may split it in two.
    assert (stats["devices"], stats["rows"]) == (3, pytest.approx(ROWS, rel=0.1))
    counts = dict.fromkeys(STATES.values(), ROWS / 3)
    assert stats["columns"]["state"]["values"] == pytest.approx(counts, rel=0.1)
    assert stats["columns"]["flow"]["mean"] == pytest.approx(40, abs=1.5)

    # A network and trees at once, and the primary dies.
    paced = {"round": {"min_seconds": 0.1}, "rounds": 30}
    network = job_from_fleet(operator, fleet.folder / "network", "onnx", secure={}, **paced)
    trees = job_from_fleet(operator, fleet.folder / "trees", "trees", **paced)
    jobs = {"model": network, "forest": trees | {"model": {"name": "forest"}}}
    ids = {model: operator.submit(job)["job"] for model, job in jobs.items()}

    def primary_with_both_under_way():
        status = operator.status(ids["forest"])
        return sum(job["committed"] > 1 for job in status["jobs"]) == 2 and status["primary"]

    victim = fleet[wait_for(primary_with_both_under_way)]
    victim.kill()
    killed_at = {id: operator.status(id)["job"]["committed"] for id in ids.values()}
    wait_for(lambda: all(len(operator.history(id)) > at + 1 for id, at in killed_at.items()))
    victim.start()
    for id in ids.values():
        assert operator.wait(id)["released"]
        lines = [line for line in operator.history(id) if line["outcome"] == "committed"]
        assert Counter(line["updates"] for line in lines) == {3: len(lines)}
        assert len({line["primary"] for line in lines}) == 2
    assert all(job["secure"] for job in operator.jobs())
    fleet.running.enter_context(child([*MACHINES, *ports, "--seconds", "250"]))
    for model, id in ids.items():
        assert predicted(fleet.ports["east"], model, id) >= 0.9

    # A job that hardly learns is held back.
    worse = network | {"name": "worse", "rounds": 1, "train": {"learning_rate": 1e-6}}
    end = operator.submit(worse, wait=True)
    assert end["held_back"] and not end["released"]
    metrics = scrape(fleet["coordinator-1"])
    assert [metrics[f"fedbus_model_held_back {model}"] for model in ("model", "forest")] == [1, 0]
    assert holders(operator) == {id: set(GATEWAYS) for id in ids.values()}

    # On the operator's word it goes to a share of the fleet, which is one gateway.
    places = sorted((xxh3_64_intdigest(f"model/{id}".encode()) / 2**64, id) for id in GATEWAYS)
    (low, chosen), (high, other), _ = places
    operator.release(end["job"], share=(low + high) / 2)
    wait_for(lambda: holders(operator).get(end["job"]) == {chosen})
    assert holders(operator)[ids["model"]] == set(GATEWAYS) - {chosen}
    assert predicted(fleet.ports[chosen], "model", end["job"]) < 0.9
    assert predicted(fleet.ports[other], "model", ids["model"]) >= 0.9
    assert [act["action"] for act in operator.audit()][-2:] == ["submit", "release"]
