"""Real daemons on a fleet's own broker, from a device's first boot to its revocation."""

import os
import shutil
import signal
import time

import pytest

from fedbus.client.connection import ConnectionOptions
from fedbus.fleet.kit import Kit
from fedbus_broker.local import start
from fedbus_broker.security.certificates import DAY, public_key
from fedbus_core.errors import FedbusError
from tests.end_to_end import toy
from tests.end_to_end.harness import json_lines, wait_for
from tests.fleet.secure import SecureFleet, bare_broker, devices


def test_one_image_gives_each_device_its_own_identity_and_a_copy_is_reported(tmp_path):
    with SecureFleet(tmp_path) as fleet:
        image = fleet.hub.add("enrolment", "image", places=2)
        before = {file: file.read_bytes() for file in image.iterdir()}
        agents = [fleet.member("agent", name, image) for name in "ab"]
        fleet.member("server", "s1", fleet.hub.kit("s1"), "--coordinator")
        fleet.serve()
        wait_for(lambda: all('"enrolled"' in agent.log for agent in agents))
        ids = [(agent.state / "id").read_text().strip() for agent in agents]
        keys = [next(agent.state.glob("key-*.pem")) for agent in agents]
        assert len(set(ids)) == len({key.read_text() for key in keys}) == 2
        assert {key.stat().st_mode & 0o777 for key in keys} == {0o600}
        assert {file: file.read_bytes() for file in image.iterdir()} == before

        late = fleet.member("agent", "late", image)
        shutil.copytree(agents[0].state, tmp_path / "state" / "copy")
        copy = fleet.member("agent", "copy", image)
        assert late.wait() == 2 and "all the devices that it may" in late.log
        (warning,) = fleet.until(lambda status: status["warnings"])["warnings"]
        assert ids[0] in warning and ids[1] not in warning
        assert "enrolling" not in copy.log
        assert "PRIVATE" not in fleet.logs()


def test_a_revoked_device_stops_counting_in_the_open_round(tmp_path):
    with SecureFleet(tmp_path) as fleet:
        kits = [fleet.hub.add("device", f"d{n}") for n in (1, 2, 3)]
        (tmp_path / "hold-1").touch()
        fleet.member("server", "s1", fleet.hub.kit("s1"), "--coordinator")
        fleet.member("agent", "d1", kits[0], "--data", tmp_path)
        fleet.serve()
        with devices(kits[1:]):
            job = toy.write_job(tmp_path, 1, min_devices=3, min_updates=1, seconds=60)
            submit = fleet.start("submit", "submit", job, "--wait")
            # `status` shares the kit with `submit`.
            fleet.until(lambda status: (status["progress"] or {}).get("updates") == 2)
            assert "running" in fleet.command("status").stdout
            said = fleet.command("fleet", "revoke", fleet.hub.path, "d3").stdout
            assert "passes nothing more" in said and "no longer count" in said
            (tmp_path / "hold-1").unlink()
            fleet.until(lambda status: status["job"]["committed"])
            assert "lost the broker" not in submit.log
        fleet.command("export", "model.npz")
        toy.check_model(tmp_path / "model.npz", ["d1", "d2"], [1])
        listed = json_lines(fleet.command("fleet", "list", fleet.hub.path, "--json").stdout)
        assert [member["id"] for member in listed if member["state"] == "revoked"] == ["d3"]


def test_revoking_says_what_is_left_when_the_fleet_is_down(tmp_path):
    with SecureFleet(tmp_path) as fleet:
        fleet.hub.add("device", "d1")
        done = fleet.command("fleet", "revoke", fleet.hub.path, "d1", status=2)
        assert "next start" in done.stdout and "have not been told" in done.stderr
        assert "user d1\ntopic deny #" in (fleet.hub.broker / "access.acl").read_text()


def test_a_device_outlives_its_first_certificate(tmp_path):
    with SecureFleet(tmp_path, days=10 / DAY) as fleet:  # half of that is left for a restart
        serve = fleet.serve()
        agent = fleet.member("agent", "d1", fleet.hub.add("enrolment", "image"))
        wait_for(lambda: agent.log.count("renewed") >= 2)  # by when the first has expired
        assert serve.stop() == 0
        serve.start()
        wait_for(lambda: agent.log.count('"connected"') == 3)


def test_a_device_whose_clock_is_behind_says_so_and_connects_once_it_has_caught_up(tmp_path):
    with SecureFleet(tmp_path) as fleet:
        hub, certificate = fleet.hub, fleet.hub.broker / "cert.pem"
        kit, right = hub.add("device", "d1"), certificate.read_text()
        # To the device, a certificate from the future is the same as a clock in the past.
        key, future = (
            public_key((hub.broker / "key.pem").read_text()),
            time.time() + 4 * DAY,
        )
        certificate.write_text(
            hub.authority.issue("broker", key, future, future + DAY, [start.HOST]).pem
        )
        with bare_broker(hub) as pid:
            agent = fleet.member("agent", "d1", kit)
            found = json_lines(fleet.command("doctor", "--json", status=2).stdout)
            assert [(f["check"], f["verdict"]) for f in found] == [("clock", "fault")]
            wait_for(lambda: "check this machine's clock" in agent.log)
            certificate.write_text(right)
            os.kill(pid, signal.SIGHUP)
            wait_for(lambda: '"connected"' in agent.log)


def test_commands_on_one_kit_take_different_seats_and_give_them_back(tmp_path):
    with SecureFleet(tmp_path) as fleet:
        connection = ConnectionOptions(kit=Kit.read(fleet.hub.kit("me") / "kit.toml"))
        seats = [connection.seat() for _ in range(8)]
        assert (
            len({seat.id for seat in seats})
            == len({s.connection.endpoint.cert for s in seats})
            == 8
        )
        with pytest.raises(FedbusError, match="8 commands are already using"):
            connection.seat()
        seats[3].leave()
        assert connection.seat().id == seats[3].id
