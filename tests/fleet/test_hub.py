"""`fleet up` keeps the broker, the servers and the coordinator running."""

import json
import re
import shutil
import socket

import psutil
import pytest

from fedbus.client.connection import ConnectionOptions
from fedbus.daemon.identity import default_state
from fedbus.fleet.kit import Kit
from fedbus_broker.local import start
from tests.end_to_end import toy
from tests.end_to_end.harness import wait_for
from tests.end_to_end.test_monitoring import get
from tests.stored.fleets import FleetWithKits

NAMES = ["The broker", "server-1", "server-2", "coordinator-1"]


@pytest.fixture
def fleet(tmp_path):
    if not start.find_mosquitto():
        pytest.skip("Mosquitto is not installed")
    with FleetWithKits(tmp_path) as fleet:
        fleet.port = start.free_port()
        fleet.command("fleet", "init", "fleet", "--host", "localhost", "--port", fleet.port)
        yield fleet


def started(hub):
    lines = (json.loads(line) for line in hub.log.splitlines() if '"pid"' in line)
    return {line["name"]: line["pid"] for line in lines}


def test_each_process_is_started_again_and_all_stop_with_the_hub(fleet):
    hub = fleet.start("hub", "fleet", "up", "fleet")
    wait_for(lambda: '"serving"' in hub.log)
    fleet.member("agent", "pump", "enrolment", "--trainer", toy.TRAINER)
    fleet.gathered(servers=2, devices=1)
    first = started(hub)
    assert list(first) == NAMES
    for pid in first.values():
        psutil.Process(pid).kill()
    wait_for(lambda: not {*started(hub).values()} & {*first.values()})
    wait_for(lambda: hub.log.count('"serving"') == 2)
    fleet.gathered(servers=2, devices=1)

    processes = [psutil.Process(pid) for pid in started(hub).values()]
    processes += processes[0].children()  # Mosquitto
    hub.stop()
    assert hub.process.returncode == 0
    wait_for(lambda: not any(p.is_running() and p.status() != "zombie" for p in processes))


def test_a_new_fleet_of_the_same_name_has_nothing_of_the_last(fleet):
    def run_hub(name):
        hub = fleet.start(name, "fleet", "up", "fleet")
        wait_for(lambda: '"serving"' in hub.log)
        fleet.gathered(servers=2, devices=0)
        return hub

    hub = run_hub("first")
    fleet.command("submit", toy.write_job(fleet.folder, 1, name="earlier"))
    hub.stop()
    hub = run_hub("again")
    assert "earlier" in fleet.command("status").stdout
    hub.stop()

    shutil.rmtree(fleet.folder / "fleet")
    fleet.command("fleet", "init", "fleet", "--host", "localhost", "--port", fleet.port)
    run_hub("new")
    assert "earlier" not in fleet.command("status").stdout


def test_a_state_folder_that_is_named_for_the_fleet_alone_stays_in_use(fleet, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(fleet.folder))
    (existing := fleet.folder / "fedbus/default/server-server-1").mkdir(parents=True)
    connection = ConnectionOptions(kit=Kit.read(fleet.folder / "fleet/kits/server-1"))
    assert default_state("server", connection, "server-1") == existing


def test_each_process_serves_its_metrics(fleet):
    hub = fleet.start("hub", "fleet", "up", "fleet", "--metrics-port", 0)
    wait_for(lambda: hub.log.count("/metrics") == len(NAMES))
    pages = [get(url)[1] for url in re.findall(r"http://[\d.:]+/metrics", hub.log)]
    own = "fedbus_enrolment_places{", "fedbus_server_round{", "fedbus_leader{"
    assert [sum(name in page for page in pages) for name in own] == [1, 2, 1]


def test_a_hub_that_cannot_start_ends_with_the_cause(fleet):
    with socket.create_server((start.HOST, fleet.port)):
        said = fleet.command("fleet", "up", "fleet", "server-1", status=2).stderr
    assert "already in use" in said and "The broker does not start" in said


def test_only_servers_and_coordinators_can_be_named(fleet):
    assert "operator" in fleet.command("fleet", "up", "fleet", "operator", status=2).stderr
    assert "nobody" in fleet.command("fleet", "up", "fleet", "nobody", status=2).stderr
