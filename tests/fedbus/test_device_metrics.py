"""A server's metrics of its devices, against a count of one device at a time."""

from random import Random

from fedbus.daemon.metrics import device_readings
from fedbus_core.blob import Blob
from fedbus_core.release import Edition, Release, releases_for
from fedbus_fl_server.devices.roster import Device, Roster


def release(round, model, **audience):
    blob = Blob.of(b"")
    edition = Edition(lineage="l", stamp=round, serial=round, record="r")
    return Release(
        model=model, job="j", round=round, brief=blob, weights=blob, edition=edition, **audience
    )


RELEASES = release(3, "a", share=0.3), release(2, "b", tags=("x",)), release(1, "a")


def roster_of(count):
    random, roster = Random(0), Roster(None)
    for number in range(count):
        held = random.sample(RELEASES, random.randrange(3))
        roster.online[f"d{number}"] = Device(
            key=number,
            heard=0,
            tags=random.choice([(), ("x",)]),
            error=random.choice([None, None, "no_data"]),
            fault=random.choice([None, None, "too_large"]),
            holds={release.model: release.holding for release in held},
        )
    return roster


def test_devices_are_counted_by_error_and_by_release():
    roster = roster_of(1000)
    found = {name: value for name, _, value in device_readings(roster, RELEASES)}
    failing = [device for device in roster.online.values() if device.error or device.fault]
    due = [
        (release.model, device.holds.get(release.model) == release.holding)
        for id, device in roster.online.items()
        for release in releases_for(RELEASES, id, device.tags, ())
    ]
    assert found == {
        "server_devices_failing": len(failing),
        "server_release_devices": ("model", {"a": 1000, "b": sum(m == "b" for m, _ in due)}),
        "server_release_installed": ("model", {m: due.count((m, True)) for m in "ab"}),
    }
