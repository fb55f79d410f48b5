"""`fleet up` keeps the broker, the servers and the coordinator running."""

import json
import re
import socket

import psutil
import pytest

from fedbus.fleet.folder import FleetFolder
from fedbus_broker.local import start
from tests.end_to_end import toy
from tests.end_to_end.harness import wait_for
from tests.end_to_end.test_monitoring import get
from tests.fleet.secure import InitFleet

NAMES = ["The broker", "server-1", "server-2", "coordinator-1"]


@pytest.fixture
def fleet(tmp_path):
    if not start.find_mosquitto():
        pytest.skip("Mosquitto is not installed")
    with InitFleet(tmp_path) as fleet:
        fleet.port = start.free_port()
        fleet.command("fleet", "init", "fleet", "--host", "localhost", "--port", fleet.port)
        yield fleet


def started(hub):
    lines = (json.loads(line) for line in hub.log.splitlines() if '"pid"' in line)
    return {line["name"]: line["pid"] for line in lines}


def test_each_process_is_started_again_and_all_stop_with_the_hub(fleet):
    hub = fleet.start("hub", "fleet", "up", "fleet")
    wait_for(lambda: '"serving"' in hub.log)
    fleet.member("agent", "pump", "enrolment", "--id", "pump-1", "--trainer", toy.TRAINER)
    fleet.gathered(servers=2, devices=1)
    fleet.command("submit", toy.write_job(fleet.folder, 1, min_devices=1), "--wait")
    first = started(hub)
    assert list(first) == NAMES
    for pid in first.values():
        psutil.Process(pid).kill()
    wait_for(lambda: not {*started(hub).values()} & {*first.values()})
    wait_for(lambda: hub.log.count('"serving"') == 2)
    assert fleet.gathered(servers=2, devices=1)["job"]["committed"] == 1

    processes = [psutil.Process(pid) for pid in started(hub).values()]
    processes += processes[0].children()  # Mosquitto
    hub.stop()
    assert hub.process.returncode == 0
    wait_for(lambda: not any(p.is_running() and p.status() != "zombie" for p in processes))


def test_each_process_serves_its_metrics_and_a_revoked_member_is_not_started(fleet):
    FleetFolder(fleet.folder / "fleet").revoke(["server-2"])
    hub = fleet.start("hub", "fleet", "up", "fleet", "--metrics-port", 0)
    wait_for(lambda: hub.log.count("/metrics") >= 3)
    assert list(started(hub)) == ["The broker", "server-1", "coordinator-1"]
    pages = [get(url)[1] for url in re.findall(r"http://[\d.:]+/metrics", hub.log)]
    own = "fedbus_enrolment_places{", "fedbus_server_round{", "fedbus_leader{"
    assert [sum(name in page for page in pages) for name in own] == [1, 1, 1]


def test_a_hub_that_cannot_start_ends_with_the_cause(fleet):
    with socket.create_server((start.HOST, fleet.port)):
        said = fleet.command("fleet", "up", "fleet", "server-1", status=2).stderr
    assert "already in use" in said and "The broker does not start" in said


def test_only_servers_and_coordinators_can_be_named(fleet):
    assert "operator" in fleet.command("fleet", "up", "fleet", "operator", status=2).stderr
    assert "nobody" in fleet.command("fleet", "up", "fleet", "nobody", status=2).stderr
