"""What a release has written to disk opens whole in today's Fedbus.

Each folder here holds archives of fleets that one release ran, and that were killed in mid-round.
`make_archives.py` tells their stories, and pins the next release. Never rewrite an archive.

The keys in `secure.tar.xz` are throwaway test keys, for a broker on loopback. They guard nothing.
That fleet and its enrolment kit `batch` were made with `--days 10000`, so the certificates in use
last 27 years: those of 0.1.0 from 2027 until May 2054. No clock is faked.

Two things differ from what the release wrote. `mosquitto.conf` names `/srv` in place of the folder
in which it was made, as if the fleet had been moved. And a test puts a free port in `fleet.toml`
and in each `kit.toml`.
"""

import json
import re
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import onnxruntime
import pytest

from fedbus.fleet import listing
from fedbus.fleet.backup import back_up
from fedbus.fleet.folder import FleetFolder
from tests.brokers import Mosquitto
from tests.end_to_end.harness import SECONDS, wait_for
from tests.fleet.secure import admits
from tests.stored import expected
from tests.stored.archives import RELEASES, change_port, unpack
from tests.stored.fleets import PUMPS, SITS_OUT, FleetWithKits, PlainFleet
from tests.stored.trainer import held, trained_in

pytestmark = pytest.mark.parametrize("release", RELEASES)


@pytest.fixture
def secure(release, tmp_path):
    unpack(release, "secure", tmp_path)
    change_port(tmp_path / "fleet", Mosquitto().port)
    with FleetWithKits(tmp_path) as fleet:
        yield fleet


@pytest.fixture
def plain(tmp_path):
    with Mosquitto() as broker, PlainFleet(tmp_path, broker.url) as fleet:
        yield fleet


def test_a_secure_fleet_keeps_its_members_its_release_and_its_jobs_and_goes_on(secure):
    fleet, stored_usage = secure, usage(secure)
    check_members(fleet)
    with held(fleet.notes, 3, "pump-2"):
        fleet.start_hub()
        fleet.start_pumps(*fleet.own_trainer)
        fleet.member("agent", "pump-5", "batch", "--id", "pump-5", *fleet.own_trainer)
        wait_for(lambda: trained_in(fleet.notes, 3))
        check_enrolment(fleet)
        check_onnx_release(fleet)
        check_earlier_jobs(fleet)

    fleet.finished()
    history = resumed_history(fleet, "adam")
    assert [(line["round"], line["updates"]) for line in history] == [(n, 3) for n in range(1, 6)]
    assert_close(exported(fleet), expected.fedadam(PUMPS, 5))
    assert trained_in(fleet.notes, 3) == ["pump-2"]  # the others had kept their updates
    assert stored_usage
    assert all(usage(fleet)[day] >= used for day, used in stored_usage.items())


def test_a_stored_fleet_folder_is_reissued_and_extended_and_learns_from_its_servers(secure):
    fleet, path = secure, secure.folder / "fleet"
    # As in a backup from before pump-4 was revoked, which the stored servers know by its name.
    with closing(sqlite3.connect(path / "register.sqlite")) as database, database:
        database.execute("UPDATE members SET revoked = 0")
    hub = FleetFolder(path)
    old = {id: shutil.copytree(hub.kit(id), fleet.folder / id) for id in ("operator", "server-2")}
    for id in (*old, "pump-1"):
        hub.reissue(id)
    assert hub.extend("enrolment", places=1, days=10_000) == hub.kit("enrolment")
    hub.add_hosts(("localhost",))
    for file in (fleet.folder / "state/pump-1").glob("*.pem"):
        file.unlink()

    fleet.start_hub()
    fleet.member("agent", "pump-1", "enrolment", *SITS_OUT, *fleet.own_trainer)
    fleet.member("agent", "pump-2", "batch", *SITS_OUT, *fleet.own_trainer)
    fleet.gathered(servers=2, devices=2)
    fleet.command("pause")
    assert [entry.id for entry in listing.members(hub) if entry.revoked] == ["pump-4"]
    assert not any(map(admits, old.values())) and admits(hub.kit("viewer"), host="localhost")
    refused = fleet.command("doctor", "--kit=fleet/kits/batch", "--state=state/pump-4", status=2)
    assert "revoked" in refused.stdout

    back_up(hub, fleet.folder / "backup")
    fleet.command("fleet", "revoke", "fleet", "viewer", "--timeout", SECONDS)
    acts = [(act["who"], act["action"], act["detail"]) for act in fleet.ask("audit")]
    assert ("operator", "pause", None) in acts and acts[-1][1:] == ("revoke", "viewer")
    fleet["serve"].stop()
    restored = fleet.start("restored", "fleet", "serve", "backup")
    wait_for(lambda: "open to all" in restored.log)
    assert not admits(hub.kit("viewer"))
    fleet.gathered(servers=2, devices=2)


def test_privacy_is_spent_on_from_the_stored_ledger_and_budget(release, plain):
    fleet = plain
    unpack(release, "private", fleet.folder)
    fleet.server("server-1", "--coordinator")
    fleet.pump("pump-1")
    fleet.pump("pump-2")

    wait_for(lambda: trained_in(fleet.notes, 4))
    fleet.finished()
    # Of the job's six rounds, the stored budget gives each device four.
    spent = [expected.epsilon(rounds, participations=4, budget=8) for rounds in (1, 2, 3, 4)]
    history = resumed_history(fleet, "private")
    assert [line["epsilon"] for line in history] == pytest.approx(spent, abs=1e-4)
    assert_close(exported(fleet, "--round", 2), weights(fleet.answers / "private.npz"))
    assert trained_in(fleet.notes, 3) == ["pump-2"]


def test_late_updates_the_best_model_and_a_release_for_a_tag_are_kept(release, plain):
    fleet = plain
    unpack(release, "late", fleet.folder)
    with held(fleet.notes, 4, "pump-2"):
        fleet.server("server-1", "--coordinator")
        fleet.pump("pump-1", "--tag", "north")
        fleet.pump("pump-2", "--tag", "north")
        untagged = fleet.pump("pump-3", *SITS_OUT)
        wait_for(lambda: trained_in(fleet.notes, 4))
        newcomer = fleet.pump("pump-5", "--tag", "north", *SITS_OUT)
        wait_for((newcomer.state / "model.npz").exists)
        assert_close(weights(newcomer.state / "model.npz"), expected.fedavg(PUMPS[:2], 1))
        assert holders_of_the_release(fleet, 3) == ["pump-1", "pump-2", "pump-5"]
        assert not (untagged.state / "model.npz").exists()

    fleet.finished()
    # Round 1 made the best model. It was unbeaten once, and the job has patience for four times.
    assert [line["updates"] for line in resumed_history(fleet, "late")] == [2, 2, 3, 2, 2, 2]
    assert_close(exported(fleet, "--round", 6), expected.fair_share(6))
    assert_close(exported(fleet), expected.fedavg(PUMPS[:2], 1))
    assert trained_in(fleet.notes, 4) == ["pump-2"]


def check_members(fleet):
    members = {member["id"]: member for member in fleet.ask("fleet", "list", "fleet")}
    for stored in answer(fleet, "members"):
        if stored["id"] == "enrolment":  # the kit from `fleet init` lasts 30 days, and is not used
            del stored["state"]
        assert_holds(members.pop(stored["id"]), stored)
    assert not members


def check_enrolment(fleet):
    """The enrolled connect as they are, the revoked cannot, and the kit lets a new device in."""
    wait_for(lambda: '"connected"' in fleet["pump-5"].log and '"enrolled"' in fleet["pump-5"].log)
    assert [id for id in (*PUMPS, "pump-5") if '"enrolling"' in fleet[id].log] == ["pump-5"]
    members = fleet.ask("fleet", "list", "fleet")
    assert {m["id"]: (m["state"], m["via"]) for m in members if m["role"] == "device"} == {
        "pump-1": ("valid", "batch"),
        "pump-2": ("valid", "batch"),
        "pump-3": ("valid", None),
        "pump-4": ("revoked", "batch"),
        "pump-5": ("valid", "batch"),
    }
    assert [m["places_left"] for m in members if m["id"] == "batch"] == [6]
    revoked = fleet.command("doctor", "--kit=fleet/kits/batch", "--state=state/pump-4", status=2)
    assert "revoked" in revoked.stdout + revoked.stderr


def check_onnx_release(fleet):
    """The old devices know that they have it, and the servers can give it to a new one."""
    (status,), (stored,) = fleet.ask("status", "--kit=fleet/kits/viewer"), answer(fleet, "status")
    assert_holds(status, {key: stored[key] for key in ("job", "round", "digest", "released")})
    assert holders_of_the_release(fleet, 4) == [*PUMPS, "pump-5"]
    assert [id for id in (*PUMPS, "pump-5") if "model released" in fleet[id].log] == ["pump-5"]
    for id in (*PUMPS, "pump-5"):
        assert_same_predictions(fleet[id].state / "model.onnx", fleet.answers / "onnx.onnx")


def check_earlier_jobs(fleet):
    assert_holds(fleet.ask("jobs"), answer(fleet, "jobs"))
    for job in ("first", "onnx"):
        assert_holds(fleet.ask("history", "--job", job), answer(fleet, f"history-{job}"))
    assert_close(exported(fleet, "--job", "first"), expected.fedavg(PUMPS, 2))
    fleet.command("export", "--job", "onnx", "exported.onnx")
    assert_same_predictions(fleet.folder / "exported.onnx", fleet.answers / "onnx.onnx")


def answer(fleet, name):
    return json.loads((fleet.answers / f"{name}.json").read_text())


def resumed_history(fleet, job):
    """All of its lines, of which the first must be the stored ones."""
    history, stored = fleet.history(), answer(fleet, f"history-{job}")
    assert_holds(history[: len(stored)], stored)
    return history


def holders_of_the_release(fleet, count):
    """The devices that report the stored release, once there are that many."""
    release = answer(fleet, "status")[0]["released"]

    def holders():
        reports = {device["id"]: device["released"] or {} for device in fleet.ask("devices")}
        ids = [id for id, report in reports.items() if report.get("job") == release["job"]]
        return len(ids) >= count and ids

    return wait_for(holders)


def usage(fleet):
    """The bytes that pump-1 has booked against its --daily-bytes, by day. No command shows them."""
    booked = (fleet.folder / "state/pump-1/usage").read_bytes()
    return {day: int(used) for day, used in re.findall(rb'"(\d+)": ?(\d+)', booked)}


def weights(file):
    with np.load(file) as saved:
        return saved["w"]


def exported(fleet, *options):
    fleet.command("export", "exported.npz", *options)
    return weights(fleet.folder / "exported.npz")


def assert_close(actual, wanted):
    np.testing.assert_allclose(actual, wanted, rtol=0, atol=2e-6)


def assert_same_predictions(file, reference):
    def predictions(model):
        session = onnxruntime.InferenceSession(model)
        return session.run(None, {"x": np.float32([[0, 0], [1, 0], [0, 1]])})[0]

    assert_close(predictions(file), predictions(reference))


def assert_holds(actual, stored):
    """Today's answer has all that the release's had. It may have gained keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(actual[key], value)
    elif isinstance(stored, list):
        for pair in zip(actual, stored, strict=True):
            assert_holds(*pair)
    else:
        assert actual == stored
