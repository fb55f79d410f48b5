"""Secure jobs under access rules, where a coordinator must give its sum in chunks."""

import re

from fedbus.fleet.folder import FleetFolder
from fedbus_broker.local import start
from tests.brokers import Mosquitto
from tests.end_to_end import toy
from tests.end_to_end.harness import fedbus, wait_for
from tests.end_to_end.watched import WatchedFleet
from tests.fleet.secure import SecureFleet, password_file

SIZE = 300_000  # so that a sum is larger than the largest chunk
DEVICES = [f"north.d{n}" for n in range(1, 5)]


def make_secure_only(file):
    """As `fleet init --secure-only` does with all kits."""
    file.write_text(file.read_text().replace("format = 1", "format = 2\nsecure_only = true"))


def finish_without(fleet, victim, job):
    """Round 1 has all key holders, and round 2 loses one. Returns those holders."""
    (hold := fleet.folder / "hold-2").touch()
    submit = fleet.start("submit", "submit", job, "--wait")
    wait_for(lambda: len(toy.trainings(fleet.folder)) == 2 * len(DEVICES) or not submit.alive)
    fleet[victim].kill()
    hold.unlink()
    assert submit.wait() == 0
    fleet.command("export", "model.npz")
    toy.check_model(fleet.folder / "model.npz", DEVICES, [1, 2], SIZE)
    return fleet.status()["key_holders"]


def test_devices_with_kits_decline_a_plain_job_and_trust_holders_across_a_bridge(tmp_path):
    with SecureFleet(tmp_path, server="a-hub") as fleet:
        hub = fleet.hub
        site = FleetFolder(hub.add_site("north", (start.HOST,), start.free_port()))
        fleet.member("coordinator", "c1", hub.add("coordinator", "c1"))
        fleet.member("server", "a-hub", hub.kit("a-hub"))
        fleet.member("server", "north-1", site.kit("north-1"))
        fleet.start("serve-north", "fleet", "serve", site.path)
        fleet.serve()
        fleet.variables["PYTHONPROFILEIMPORTTIME"] = "1"  # logs each import
        (tmp_path / "agent.toml").write_text("secure_only = true")
        kits = [site.add("device", id) for id in DEVICES]
        make_secure_only(kits[2] / "kit.toml")
        options = ["--secure-only"], ["--config", "agent.toml"], [], []
        for id, kit, own in zip(DEVICES, kits, options, strict=True):
            fleet.member("agent", id, kit, "--data", tmp_path, *own)
        del fleet.variables["PYTHONPROFILEIMPORTTIME"]
        fleet.gathered(servers=2, devices=len(DEVICES))

        plain = toy.write_job(tmp_path, 1, min_updates=2)
        done = fleet.command("submit", plain, "--wait", status=2)
        assert "It is not secure" in done.stdout
        assert "3 secure_only. The agents take part in secure jobs only" in done.stderr
        fleet.command("stop")
        assert {id for id, _ in toy.trainings(tmp_path)} == {"north.d4"}
        assert not re.search(r"\| +cryptography", fleet["north.d4"].log)

        (tmp_path / "trained").unlink()
        job = toy.write_job(tmp_path, 2, SIZE, secure=True, seconds=60)
        holders = finish_without(fleet, "a-hub", job)
        assert holders == ["server a-hub", "server north-1", "coordinator c1"]
        assert re.search(r"\| +cryptography", fleet["north.d4"].log)


def test_a_revoked_key_holder_is_in_no_new_job_whichever_folder_revokes_it(tmp_path):
    with SecureFleet(tmp_path) as fleet:
        hub, ids = fleet.hub, ["d1", "d2", "north.d3"]
        site = FleetFolder(hub.add_site("north", (start.HOST,), start.free_port()))
        serve = fleet.serve()
        fleet.serve(site)
        fleet.member("coordinator", "c1", hub.add("coordinator", "c1"))
        fleet.member("server", "s1", hub.kit("s1"))
        s2 = fleet.member("server", "s2", hub.add("server", "s2"))
        for id in "north-1", "north-2":
            fleet.member("server", id, site.kit(id) if id == "north-1" else site.add("server", id))
        for id in ids:
            fleet.member("agent", id, (site if "." in id else hub).add("device", id))
        fleet.gathered(servers=4, devices=3)

        def refusals():
            return [fleet[id].log.count("has been revoked") for id in ids]

        job = toy.write_job(tmp_path, 10_000, secure=True, min_seconds=0.2)
        fleet.command("submit", job)
        assert fleet.status()["key_holders"] == ["server north-1", "server s1", "server s2"]
        fleet.until(lambda status: status["round"] > 1)
        assert refusals() == [0, 0, 0]

        serve.stop()  # so that the site's list finds the hub on hold
        fleet.command("fleet", "revoke", site.path, "north-1")
        hub.add("server", "never-runs")
        serve.start()
        wait_for(lambda: all(refusals()))
        fleet.command("stop")

        key = (s2.state / "holder").read_bytes().partition(b'"key"')[2][:70]
        s2.stop()
        assert "refuse any secure job" in fleet.command("fleet", "reissue", hub.path, "s2").stdout
        s2.start()
        fleet.gathered(servers=3, devices=3)
        assert key not in (s2.state / "holder").read_bytes()
        fleet.command("submit", toy.write_job(tmp_path, 1, secure=True), "--wait")
        assert fleet.status()["key_holders"] == ["server north-2", "server s1", "server s2"]
        fleet.command("export", "model.npz")
        toy.check_model(tmp_path / "model.npz", ids, [1])


def test_the_rules_for_a_users_own_broker_let_a_coordinator_give_its_sum(tmp_path):
    members = ["--server", "s1,s2", "--coordinator", "c1", "--operator", "me", "--any-device"]
    (tmp_path / "acl").write_text(fedbus(tmp_path, "fleet", "acl", *members).stdout)
    users = ["s1@server", "s2@server", "c1@coordinator", "me@operator", *DEVICES]
    password_file(tmp_path / "users", dict.fromkeys(users, "secret"))
    settings = f"user root\npassword_file {tmp_path / 'users'}\nacl_file {tmp_path / 'acl'}"
    operator = {"FEDBUS_USER": "me@operator", "FEDBUS_PASSWORD": "secret"}
    with (
        Mosquitto(f"{settings}\nmax_packet_size 100000", stock=True) as broker,
        WatchedFleet(tmp_path, broker.url, **operator) as fleet,
    ):
        for role, id in ("server", "s1"), ("server", "s2"), ("coordinator", "c1"):
            fleet.daemon(role, id, "--user", f"{id}@{role}")
        for id in DEVICES:
            fleet.agent(id, "--user", id, "--trainer", toy.TRAINER, "--data", tmp_path)
        fleet.gathered(servers=2, devices=len(DEVICES))

        job = toy.write_job(tmp_path, 2, SIZE, secure=True, seconds=60)
        assert finish_without(fleet, "s2", job) == ["server s1", "server s2", "coordinator c1"]
