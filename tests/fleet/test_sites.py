"""Three sites, each with its own Mosquitto, bridged to a hub through a link that is measured."""

from contextlib import ExitStack

from fedbus.fleet.folder import FleetFolder
from fedbus_broker.local import start
from tests.end_to_end import toy
from tests.end_to_end.harness import wait_for
from tests.fleet.secure import ROOT, SecureFleet, Tool, devices
from tests.proxy import Proxy

SIZE = 100_000
UPDATE, AGGREGATE = 4 * SIZE, 8 * SIZE  # bytes
SITES = {"east": range(1, 9), "north": range(9, 10), "west": range(10, 11)}


def add_site(fleet, stack, name):
    """Returns its folder, and the link that its bridge goes through."""
    site = FleetFolder(fleet.hub.add_site(name, (start.HOST,), start.free_port()))
    link = stack.enter_context(Proxy(fleet.hub.settings.url))
    kit = site.path / "bridge" / "kit.toml"
    kit.write_text(kit.read_text().replace(fleet.hub.settings.url, link.url))
    fleet.start(f"serve-{name}", "fleet", "serve", site.path)
    fleet.member("server", f"{name}-1", site.kit(f"{name}-1"))
    stack.enter_context(devices([site.add("device", f"{name}.d{n}") for n in SITES[name]]))
    return site, link


def test_only_aggregates_cross_a_bridge_and_a_site_that_is_cut_off_catches_up(tmp_path):
    with SecureFleet(tmp_path, server="a-hub") as fleet, ExitStack() as stack:
        fleet.member("coordinator", "c1", fleet.hub.add("coordinator", "c1"))
        fleet.member("server", "a-hub", fleet.hub.kit("a-hub"))
        fleet.serve()
        sites = {name: add_site(fleet, stack, name) for name in SITES}
        (east, busy), (_, quiet), (_, weak) = sites.values()
        fleet.gathered(servers=4, devices=10)

        def traffic(action):
            before = [(link.bytes_up, link.bytes_down) for link in (busy, quiet)]
            action()
            after = [(link.bytes_up, link.bytes_down) for link in (busy, quiet)]
            return [(a[0] - b[0], a[1] - b[1]) for a, b in zip(after, before, strict=True)]

        with devices([east.add("device", f"east.idle{n}") for n in range(50)]):
            fleet.gathered(servers=4, devices=60)
            enough = quiet.bytes_up + 4000  # enough heartbeats that one more hardly counts
            idle = traffic(lambda: wait_for(lambda: quiet.bytes_up > enough))
        print("Bytes up and down, with 58 idle devices and with 1:", idle)
        assert all(many < 2 * one for many, one in zip(*idle, strict=True))
        fleet.gathered(servers=4, devices=10)

        job = toy.write_job(tmp_path, 3, SIZE, min_devices=10)
        (east_up, _), (north_up, _) = crossed = traffic(
            lambda: fleet.command("submit", job, "--wait")
        )
        print("Bytes up and down for three rounds, with 8 devices and with 1:", crossed)
        history = fleet.history()
        assert [(line["updates"], line["servers"]["east-1"]) for line in history] == [(10, 8)] * 3
        fleet.command("export", "model.npz")
        toy.check_model(tmp_path / "model.npz", [f"d{n}" for n in range(1, 11)], [1, 2, 3], SIZE)
        assert {line["primary"] for line in history} == {"a-hub"}
        assert 3 * AGGREGATE < east_up < 3 * AGGREGATE + UPDATE  # its 24 updates stayed at home
        assert abs(east_up - north_up) < UPDATE

        job = toy.write_job(tmp_path, 10_000, min_updates=2, min_seconds=0.2)
        fleet.command("submit", job)
        fleet.until(lambda status: status["servers"]["west-1"]["round"])
        weak.stall()
        cut = fleet.until(lambda status: "west-1" not in status["servers"])["round"]
        stored = {file.name: file.stat().st_mtime_ns for file in fleet["west-1"].state.iterdir()}
        fleet.until(lambda status: status["round"] > cut + 1)
        wait_for(lambda: "a leader" in fleet["west-1"].log)
        assert stored == {f.name: f.stat().st_mtime_ns for f in fleet["west-1"].state.iterdir()}
        weak.cut()
        weak.resume()
        fleet.until(lambda s: (s["servers"].get("west-1", {}).get("round") or 0) > cut + 1)
        fleet.command("stop")
        fleet.until(lambda s: [v["digest"] for v in s["servers"].values()] == [s["digest"]] * 4)
        line = next(line for line in fleet.history() if line["round"] == cut + 1)
        assert (line["outcome"], line["updates"]) == ("committed", 9)


def test_a_restart_renews_the_rules_by_which_a_coordinator_and_a_sites_server_talk(tmp_path):
    with SecureFleet(tmp_path) as fleet:
        hub = fleet.hub
        hub.add("coordinator", "c1")
        site = FleetFolder(hub.add_site("north", (start.HOST,), start.free_port()))
        for folder in hub, site:
            for file in folder.broker / "access.acl", folder.broker / "mosquitto.conf":
                lines = file.read_text().splitlines(keepends=True)
                file.write_text("".join(line for line in lines if "coordinator/" not in line))
            fleet.serve(folder)
        for folder, id in (hub, "s1"), (site, "north-2"):  # a daemon ends each broker's hold
            fleet.member("server", id, site.add("server", id) if folder is site else hub.kit(id))

        with Tool(hub.kit("c1")) as coordinator, Tool(site.kit("north-1")) as server:
            down, up = "to/server/north-1/coordinator/c1", "to/coordinator/c1/server/north-1"
            wait_for(lambda: coordinator.write(down) and ROOT + down in server.heard)
            wait_for(lambda: server.write(up) and ROOT + up in coordinator.heard)
