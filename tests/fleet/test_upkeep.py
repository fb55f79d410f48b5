"""Keeping a fleet for years: reissuing a name, extending a kit, and adding a host name."""

import os
import shutil
import signal
import time
from dataclasses import replace

import pytest

from fedbus.fleet.enrolment import Application, Renewal
from fedbus.fleet.folder import FleetFolder
from fedbus.fleet.kit import Kit
from fedbus.fleet.listing import members, state
from fedbus.fleet.metrics import readings
from fedbus.fleet.registrar import EnrolmentPolicy
from fedbus.fleet.revocation.servers_copy import merge
from fedbus.fleet.serve import await_reload
from fedbus_broker.local import start
from fedbus_broker.security.certificates import DAY, new_key, signing_request
from fedbus_core.revoked import Revoked
from tests.end_to_end import toy
from tests.end_to_end.harness import SECONDS, json_lines, wait_for
from tests.end_to_end.test_monitoring import scrape
from tests.fleet.secure import SecureFleet, Tool, admits, bare_broker, new_fleet


@pytest.fixture
def hub(tmp_path):
    return new_fleet(tmp_path / "fleet")


def after(folder, days):
    return FleetFolder(folder.path, lambda: time.time() + days * DAY)


def states(folder):
    return {entry.id: state(entry, folder.clock()) for entry in members(folder)}


def apply(folder, id, key=None):
    application = Application(ticket="t", id=id, request=signing_request(key or new_key()))
    return EnrolmentPolicy(folder)("image@enrolment", application)


def test_a_reflashed_device_has_its_name_back_and_trains(tmp_path):
    with SecureFleet(tmp_path) as fleet:
        hub = fleet.hub
        image = hub.add("enrolment", "image", places=1)
        serve = fleet.serve(hub, "--metrics-port", 0)
        options = "--coordinator", "--metrics-port", 0
        server = fleet.member("server", "s1", hub.kit("s1"), *options)
        agent = fleet.member("agent", "d1", image, "--id", "d1")
        fleet.gathered(servers=1, devices=1)
        assert scrape(serve)["fedbus_enrolment_places image"] == 0
        agent.stop()
        shutil.rmtree(agent.state)
        assert "fleet reissue DIR d1" in apply(hub, "d1").refused

        assert "may now enrol again" in fleet.command("fleet", "reissue", hub.path, "d1").stdout
        assert states(hub)["d1"] == "reissued"
        agent.start()
        fleet.command("submit", toy.write_job(tmp_path, 1, min_devices=1), "--wait")
        fleet.command("export", "model.npz")
        toy.check_model(tmp_path / "model.npz", ["d1"], [1])
        assert states(hub)["d1"] == "valid"
        assert "taken" in apply(hub, "d1").refused

        wait_for(lambda: scrape(server).get("fedbus_server_release_installed model") == 1)
        assert scrape(server)["fedbus_server_release_devices model"] == 1
        assert scrape(server)["fedbus_server_devices_failing"] == 0


def test_a_server_that_lost_its_folder_after_its_kit_expired_is_reissued(hub):
    kit = after(hub, -366).add("server", "s2", coordinates=True, days=365)
    renewal = Renewal(certificate=(kit / "cert.pem").read_text())
    assert EnrolmentPolicy(hub)("s2@server", renewal).certificate
    assert [states(after(hub, days))["s2"] for days in (0, 2, 731)] == [
        "kit_expired",
        "silent",
        "expired",
    ]
    with bare_broker(hub):
        assert not admits(kit)
    hub.reissue("s2")
    assert states(hub)["s2"] == "valid"
    with bare_broker(hub), Tool(kit) as server:
        assert server.write("report/server/s2") and server.write("state")


@pytest.mark.parametrize(
    ("role", "name", "topic"),
    [
        ("device", "d" * 64, "status/device/"),
        ("coordinator", "c" * 48, "report/coordinator/"),
        ("operator", "o" * 48, "command/"),
    ],
)
def test_a_reissue_cuts_the_old_key_off_while_it_is_connected(hub, tmp_path, role, name, topic):
    stolen = shutil.copytree(hub.add(role, name), tmp_path / "stolen")
    with bare_broker(hub) as pid, Tool(stolen) as thief:
        assert thief.write(topic + name)
        kit = hub.reissue(name)
        os.kill(pid, signal.SIGHUP)
        wait_for(lambda: not thief.write(topic + name))
        with Tool(kit) as owner:
            assert owner.write(topic + name) and not admits(stolen)


def test_a_revoked_device_counts_again_with_a_new_key_only(hub):
    hub.add("enrolment", "image")
    assert apply(hub, "d1", key := new_key()).certificate
    hub.revoke(["d1"])
    theirs = merge(hub, Revoked.of([]))
    assert theirs.devices == {"d1"}
    assert hub.reissue("d1") is None
    assert "key is revoked" in apply(hub, "d1", key).refused
    assert apply(hub, "d1").certificate
    assert merge(hub, theirs).devices == set()


def test_a_site_gets_a_new_bridge_or_a_whole_new_folder(hub, tmp_path):
    moved = shutil.move(hub.add_site("north", (start.HOST,), 1), tmp_path / "north")
    bridge = hub.reissue("north")
    with bare_broker(hub), Tool(bridge) as site:
        assert site.write("report/server/north-1") and not admits(moved / "bridge")
    new = FleetFolder(hub.reissue("north", hosts=(start.HOST,)))
    with bare_broker(hub), Tool(new.bridge) as site:
        assert site.write("report/server/north-1") and not admits(bridge)


def test_an_enrolment_kit_that_has_shipped_is_extended_and_topped_up(tmp_path):
    def doctor():
        done = fleet.command("doctor", "--kit", shipped, "--json", status=2)
        return next(f["text"] for f in json_lines(done.stdout) if f["check"] == "enrolment")

    with SecureFleet(tmp_path) as fleet:
        hub = fleet.hub
        shipped = shutil.move(after(hub, -31).add("enrolment", "image", places=1), tmp_path / "sd")
        assert apply(after(hub, -30), "d1").certificate
        fleet.serve()
        assert "has expired" in doctor()
        assert hub.extend("image", days=10) is None
        assert "all the devices" in apply(hub, "d2").refused
        said = fleet.command("fleet", "extend", hub.path, "image", "--devices", 2).stdout
        assert "room for 2 more devices" in said
        agent = fleet.member("agent", "d2", shipped)
        wait_for(lambda: '"enrolled"' in agent.log)
        assert "expired" in apply(after(hub, 10.1), "d3").refused


def test_an_operators_kit_expires_after_a_year_and_can_be_extended(hub):
    young, old = (after(hub, -days).add("operator", f"of-{days}") for days in (364, 366))
    with bare_broker(hub):
        assert admits(young) and not admits(old)
        assert hub.extend("of-366", days=1) == old
        with Tool(old) as operator:
            assert operator.write("command/of-366")


def test_an_operator_who_stays_connected_is_shut_out_while_the_kit_has_expired(tmp_path):
    with SecureFleet(tmp_path) as fleet:
        hub, echo = fleet.hub, "echo/operator/guest"
        fleet.serve()
        kit = hub.add("operator", "guest")
        await_reload(hub)
        with Tool(kit) as guest:
            assert guest.write(echo)
            with hub.members_db(write=True) as db:
                db.save(replace(db.find("guest"), expires=time.time(), kit_expires=time.time()))
            wait_for(lambda: not guest.write(echo))
            fleet.command("fleet", "extend", hub.path, "guest", "--days", 1)
            assert guest.write(echo)

            after(hub, 2).follow_clock()  # the clock is ahead for a moment
            await_reload(hub)
            wait_for(lambda: guest.write(echo))


def test_the_broker_takes_another_name_and_keeps_the_first(hub, tmp_path):
    moved = shutil.copytree(hub.kit("me"), tmp_path / "moved")
    with bare_broker(hub) as pid:
        assert not admits(moved, host="localhost")
        hub.add_hosts(("localhost",))
        os.kill(pid, signal.SIGHUP)
        wait_for(lambda: admits(moved, host="localhost"))
        assert admits(moved)
    for kit in (hub.kit("me"), FleetFolder(hub.path).add("viewer", "tool")):
        assert Kit.read(kit).broker.endswith(f",mqtts://localhost:{hub.settings.port}")


def test_the_broker_listens_on_each_loopback_host(hub, tmp_path):
    stolen = shutil.copytree(hub.kit("me"), tmp_path / "stolen")
    with bare_broker(hub) as pid:
        hub.add_hosts(("127.0.0.2", "localhost"))
        kit = hub.reissue("me")
        os.kill(pid, signal.SIGHUP)  # which adds no listener, and must still load the rest
        wait_for(lambda: not admits(stolen))
        assert admits(kit)
    with bare_broker(hub):
        for host in hub.settings.hosts:
            assert admits(kit, host=host) and not admits(stolen, host=host)


def test_the_audit_trail_tells_a_reissue_from_a_revocation(tmp_path):
    with SecureFleet(tmp_path) as fleet:
        hub = fleet.hub
        hub.add("viewer", "gone"), hub.add("viewer", "lost")
        hub.revoke(["gone"]), hub.reissue("lost")
        fleet.serve()
        fleet.member("server", "s1", hub.kit("s1"), "--coordinator")
        fleet.command("fleet", "revoke", hub.path, "gone", "--timeout", SECONDS)
        acts = json_lines(fleet.command("audit", "--json").stdout)
        assert [act["detail"] for act in acts] == ["gone lost (reissued)"]


def test_metrics_count_what_is_about_to_expire(hub):
    def read(days):
        found = {name: value for name, _, value in readings(after(hub, days))}
        expiring = {role for role, count in found["certificates_expiring"][1].items() if count}
        return expiring, found["enrolment_places"][1]

    hub.add("enrolment", "image", places=7), hub.add("viewer", "gone", days=30)
    hub.revoke(["gone"])
    assert read(22) == (set(), {"image": 7})
    assert read(23) == ({"enrolment"}, {"image": 7})
    assert [read(days) for days in (334, 336, 701)] == [
        (set(), {}),
        ({"operator"}, {}),
        ({"server"}, {}),
    ]
