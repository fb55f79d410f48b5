"""A fleet folder is restored from an older backup, and no revoked key works again."""

import asyncio
import random
import shutil

import pytest

from fedbus.client.client import Client
from fedbus.fleet.backup import back_up
from fedbus.fleet.enrolment import Application, Renewal
from fedbus.fleet.folder import FleetFolder
from fedbus.fleet.listing import members
from fedbus.fleet.registrar import EnrolmentPolicy
from fedbus.fleet.revocation.collector import Copies
from fedbus.fleet.revocation.keeper import PAGE_BYTES, Page, Pages, pages
from fedbus.fleet.revocation.servers_copy import merge
from fedbus_broker.local import start
from fedbus_broker.security.certificates import new_key, signing_request
from fedbus_core.protocol import wire
from fedbus_core.revoked import Revoked
from tests.end_to_end.harness import SECONDS, wait_for
from tests.fleet.secure import SecureFleet, Tool, admits, bare_broker, new_fleet

NOTHING = Revoked.of([])


@pytest.fixture
def hub(tmp_path):
    return new_fleet(tmp_path / "fleet")


def copy(folder, name):
    back_up(folder, path := folder.path.with_name(name))
    return FleetFolder(path)


def revoked(folder):
    return {entry.id for entry in members(folder) if entry.revoked}


def test_the_servers_give_back_the_revocations_of_every_role(tmp_path):
    with SecureFleet(tmp_path) as fleet:
        hub, roles = fleet.hub, ("operator", "device", "server", "viewer", "enrolment")
        kits = {f"old-{role}": hub.add(role, f"old-{role}") for role in roles}
        backup = copy(hub, "backup")
        kits |= {f"new-{role}": hub.add(role, f"new-{role}") for role in roles}
        serve = fleet.serve()
        server = fleet.member("server", "s1", hub.kit("s1"), "--coordinator")
        fleet.command("fleet", "revoke", hub.path, *kits, "--timeout", SECONDS)
        trail = fleet.command("audit").stdout
        assert [trail.count(name) for name in kits] == [1] * len(kits)
        serve.stop(), server.stop()

        fleet.serve(backup)
        server.start()
        wait_for(lambda: revoked(backup) == set(kits))
        wait_for(lambda: not admits(kits["old-operator"]))
        assert not any(map(admits, kits.values()))
        fleet.command("fleet", "revoke", backup.path, "new-operator", "--timeout", SECONDS)
        assert "has no job" in fleet.command("pause", status=2).stderr  # operators are heard again

        # An operator who replaces the servers' list revokes nobody, and frees nobody.
        async def replace_list():
            async with Client(fleet.connection(), timeout=SECONDS) as client:
                await client.revoke(forged := Revoked.of(["innocent"]))

                def is_put_right():
                    state = client.state
                    return state and state.committed.revoked.size > len(forged.encode())

                assert await client.until(is_put_right, SECONDS)
                return await client.fetch(client.state.committed.revoked)

        assert Revoked.decode(asyncio.run(replace_list())).devices == {"old-device", "new-device"}
        assert revoked(backup) == set(kits)


def test_a_revoked_server_that_answers_first_gains_nothing(tmp_path):
    with SecureFleet(tmp_path) as fleet:
        hub = fleet.hub
        stolen, device = hub.add("server", "s2", coordinates=True), hub.add("device", "d1")
        backup = copy(hub, "backup")
        serve, server = fleet.serve(), fleet.member("server", "s1", hub.kit("s1"))
        wait_for(lambda: "open to all" in serve.log)
        said = fleet.command("fleet", "revoke", hub.path, "s2", "--timeout", 0).stdout
        assert "keep a copy" in said  # though the fleet has no leader, and has had no job
        serve.stop(), server.stop()

        serve = fleet.serve(backup)
        with Tool(stolen) as thief, Tool(device) as d1:
            assert thief.write("kept/s2@server", next(pages(b"")))
            wait_for(lambda: "the revocations that s1 keep" in serve.log)
            assert not thief.write("to/device/d1/server/s2") and not thief.write("state")
            assert d1.write("round/1/update/s2/d1")
            server.start()
            wait_for(lambda: any("rollcall/s1" in topic for topic in d1.heard))
            assert not thief.write("state")
            assert {topic.split("/")[2] for topic in thief.heard} <= {"keep", "revoked"}
        assert not admits(stolen)


def test_a_sites_folder_gets_its_revocations_back_from_its_own_servers(tmp_path):
    with SecureFleet(tmp_path) as fleet:  # the hub is never reached
        site = FleetFolder(fleet.hub.add_site("north", (start.HOST,), start.free_port()))
        kits = {"north.d1": site.add("device", "north.d1"), "enrolment": site.kit("enrolment")}
        kits["north-2"], honest = site.add("server", "north-2"), site.add("device", "north.d2")
        site.add("server", "north-3")
        backup = copy(site, "backup")
        serve = fleet.serve(site)
        server = fleet.member("server", "north-1", site.kit("north-1"))
        wait_for(lambda: '"connected"' in server.log)
        assert "keep a copy" in fleet.command("fleet", "revoke", site.path, *kits).stdout
        serve.stop()

        fleet.serve(backup)
        wait_for(lambda: revoked(backup) == set(kits))
        fleet.command("fleet", "revoke", backup.path, "north-3")  # it never ran
        with Tool(honest) as device:
            server.stop(), server.start()
            wait_for(lambda: any("rollcall/north-1" in topic for topic in device.heard))
        assert not any(map(admits, kits.values()))


def test_the_hold_ends_when_all_daemons_or_after_a_wait_enough_have_shown_their_copy(hub):
    def is_held(folder, *ids, gathered):
        folder.configure(on_hold=True)
        return bool(Copies(folder).merge({f"{id}@server": b"" for id in ids}, gathered).awaited)

    hub.add("server", "s2"), hub.add("server", "s3")
    assert is_held(hub, gathered=True) and is_held(hub, "stranger", gathered=True)
    assert is_held(hub, "s1", "s2", gathered=False)
    assert not is_held(hub, "s1", "s2", "s3", gathered=False)
    assert not is_held(hub, "s1", gathered=True)
    backup = copy(hub, "backup")
    assert is_held(backup, "s1", gathered=True)
    backup.configure()  # as when `fleet serve` stops
    assert is_held(backup, "s1", gathered=True)
    assert not is_held(backup, "s1", "s2", gathered=True)
    assert not is_held(backup, "s1", gathered=True)  # it has caught up


@pytest.mark.parametrize("size", [0, 1, PAGE_BYTES, 3 * PAGE_BYTES + 1])
def test_a_list_of_any_length_arrives_whole_or_not_at_all(size):
    data, receiver = random.Random(size).randbytes(size), Pages()
    sent = [wire.decode(page, {Page.type: Page}) for page in pages(data)]
    assert not any(receiver.add(page) for page in [*sent[:1], *sent[2:]] if len(sent) > 2)
    assert [receiver.add(page) for page in sent] == [None] * (len(sent) - 1) + [data]


@pytest.mark.parametrize(
    ("role", "topic"),
    [
        ("operator", "command/x"),
        ("server", "report/server/x"),
        ("coordinator", "state"),
        ("enrolment", "certify/x@enrolment"),
    ],
)
def test_a_name_that_is_added_anew_gives_the_earlier_key_no_right(hub, role, topic):
    backup = copy(hub, "backup")
    earlier, later = hub.add(role, "x"), backup.add(role, "x")
    with bare_broker(backup), Tool(earlier) as old, Tool(later) as new, Tool(hub.kit("s1")) as s1:
        assert s1.write("round/1/model/s1") and new.write(topic)
        assert not old.write(topic)
        assert old.heard == []


def test_a_device_that_is_added_anew_shuts_out_the_earlier_key_and_no_other(hub):
    backup = copy(hub, "backup")
    earlier = [hub.add("device", id) for id in ("d1", "d2")]
    later = [backup.add("device", id) for id in ("d1", "d2")]
    hub.revoke(["d1"])
    assert merge(backup, merge(hub, NOTHING)).devices == set()
    renewal = Renewal(certificate=(earlier[1] / "cert.pem").read_text())
    assert EnrolmentPolicy(backup)("d2", renewal) is None
    with bare_broker(backup):
        assert not any(map(admits, earlier))
        for kit in later:
            with Tool(kit) as device:
                assert device.write(f"status/device/{kit.name}")


def test_a_key_that_was_replaced_after_the_backup_stays_revoked(hub):
    stolen = shutil.copytree(hub.add("device", "d1"), hub.path.with_name("stolen"))
    backup = copy(hub, "backup")
    hub.reissue("d1")
    merge(backup, theirs := merge(hub, NOTHING))
    assert revoked(backup) == {"d1"}
    kit = backup.reissue("d1")
    merge(backup, theirs)
    with bare_broker(backup), Tool(kit) as device:
        assert device.write("status/device/d1") and not admits(stolen)


def test_a_device_that_a_revoked_kit_lets_in_before_the_servers_answer_is_revoked(hub):
    def enrol(folder, kit, id):
        application = Application(ticket="t", id=id, request=signing_request(new_key()))
        assert EnrolmentPolicy(folder)(f"{kit}@enrolment", application).certificate

    hub.add("enrolment", "leaked"), hub.add("enrolment", "image")
    enrol(hub, "leaked", "from-before")
    backup = copy(hub, "backup")
    hub.revoke(["leaked"])
    backup.configure(on_hold=True)
    enrol(backup, "leaked", "stranger"), enrol(backup, "image", "honest")
    assert merge(backup, merge(hub, NOTHING)).devices == {"stranger"}
    assert revoked(backup) == {"leaked", "stranger"}


def test_only_a_list_that_the_authority_has_signed_revokes(hub, tmp_path):
    backup, stranger = copy(hub, "backup"), new_fleet(tmp_path / "other")
    hub.revoke(["me"]), stranger.revoke(["s1"])
    true = merge(hub, NOTHING)
    altered = true._replace(keys=true.keys.replace(b'"me"', b'"s1"'))
    for theirs in (altered, merge(stranger, NOTHING), Revoked.of(["s1", "d1"], b"\xff")):
        merge(backup, Revoked.decode(theirs.encode()))
    assert revoked(backup) == set()
    assert merge(backup, Revoked.decode(true.encode())) is None
    assert revoked(backup) == {"me"}


def test_folders_that_know_the_same_revocations_give_the_same_bytes(hub):
    backup = copy(hub, "backup")
    with hub.members_db(write=True) as db:  # in the order in which the migration of 0.1.0 left them
        db._run("INSERT INTO revocations VALUES ('d1', 'device', 'key', '', 'b a')")
    theirs = merge(hub, NOTHING)
    assert merge(backup, theirs).keys == theirs.keys == merge(hub, NOTHING).keys


def test_a_kit_that_is_newer_than_the_backup_is_told_why_nobody_answers(tmp_path):
    with SecureFleet(tmp_path) as fleet:
        backup = copy(fleet.hub, "backup")
        kit = fleet.hub.add("operator", "late")
        backup.revoke(["me"])
        with bare_broker(backup):
            assert "checks this kit's rights" in fleet.command("status", "--kit", kit).stdout
            assert "a backup from before" in fleet.command("doctor", "--kit", kit, status=2).stdout
            refused = fleet.command("status", status=2).stderr
        assert "revoked" in refused and "fedbus doctor" in refused and "--broker" not in refused
