"""What each kit can do on a real Mosquitto with the generated files."""

import os
import shutil
import signal
from contextlib import ExitStack

import pytest

from fedbus.fleet.folder import FleetFolder
from fedbus_broker.local import start
from tests.end_to_end.harness import wait_for
from tests.fleet.secure import ROOT, Tool, admits, bare_broker, new_fleet

# A topic, who may write it, and who receives it. s1 may coordinate, and s2 may not. The site's
# bridge is "north", and "image" is an enrolment kit.
WATCHERS = "s1 s2 me tool"
TOPICS = [
    ("status/device/d1", "d1", WATCHERS),
    ("round/1/request/s1/d1", "d1", "s1"),
    ("round/1/update/s1/d1", "d1", "s1"),
    ("round/1/update/s2/d2", "d2", "s2"),
    ("to/server/s1/device/d1", "d1", "s1"),
    ("to/device/d1/server/s2", "s2", "d1"),
    ("round/1/model/s1", "s1", "d1 d2"),
    ("rollcall/s1", "s1", "d1 d2"),
    ("state", "s1 c1", f"{WATCHERS} c1 north"),
    ("round/1/trigger/first", "s1 c1", f"{WATCHERS} north"),
    ("round/1/trigger/second", "s1 c1", f"{WATCHERS} north"),
    ("round/1/summary", "s1 c1", WATCHERS),
    ("report/server/s2", "s2", "s1 c1"),
    ("report/coordinator/c1", "c1", "s1 c1"),
    ("report/server/north-1", "north", "s1 c1"),
    ("round/1/aggregate/s1/s2", "s2", "s1"),
    ("round/1/merged/s2", "s2", "s1 s2 north"),
    ("to/server/s1/server/s2", "s2", "s1"),
    ("to/server/north-1/server/s1", "s1", "north"),
    ("to/coordinator/c1/server/s2", "s2", "c1"),
    ("to/coordinator/c1/server/north-1", "north", "c1"),
    ("to/coordinator/s1/server/s2", "s2", ""),
    ("to/server/s2/coordinator/c1", "c1", "s2"),
    ("to/server/north-1/coordinator/c1", "c1", "north"),
    ("to/operator/me/server/s1", "s1", "me"),
    ("to/server/s1/operator/me", "me", "s1"),
    ("to/viewer/tool/server/s1", "s1", "tool"),
    ("to/server/s1/viewer/tool", "tool", "s1"),
    ("to/server/north-1/viewer/tool", "tool", "north"),
    ("echo/viewer/tool", "tool", "tool"),
    ("command/me", "me", "s1 c1"),
    ("echo/server/s2", "s2", "s2"),
    ("census/s1", "s1", "me tool"),
    ("certify/d1", "d1", ""),
    ("certify/image@enrolment", "image", ""),
    ("kept/s2@server", "s2", ""),
    ("revoked/north", "north", "d1 d2 s1 s2 c1 north"),
    *((topic, "", "") for topic in ("revoked/hub", "keep/s2@server", "kept/d1")),
    # Nobody can take another role under a name of their own, or pass for the registrar.
    *((topic, "", "") for topic in ("certified/d1", "certified/image@enrolment", "command/d1")),
    *((topic, "", "") for topic in ("report/server/d1", "rollcall/d1", "round/1/model/d1")),
    *((topic, "", "") for topic in ("to/device/d2/server/d1", "to/device/d2/device/d1")),
    *((topic, "", "") for topic in ("to/server/s1/server/d1", "status/coordinator/s2")),
    *((topic, "", "") for topic in ("to/server/s2/coordinator/s1", "to/coordinator/c1/device/d1")),
    *((topic, "", "") for topic in ("to/device/d1/coordinator/c1", "to/coordinator/c1/server/d1")),
    *((topic, "", "") for topic in ("status/device/s1", "status/device/s1@server")),
    *((topic, "", "") for topic in ("status/device/image", "status/device/image@enrolment")),
    *((topic, "", "") for topic in ("to/server/s1/operator/tool", "to/server/s1/viewer/d1")),
    *((topic, "", "") for topic in ("command/tool", "certify/tool@viewer", "elsewhere")),
]


@pytest.fixture
def hub(made, tmp_path):
    """A fleet folder works wherever it is moved to."""
    return FleetFolder(shutil.copytree(made.path, tmp_path / "the fleet"))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = new_fleet(tmp_path_factory.mktemp("fleet"))
    for role, id in [("device", "d1"), ("device", "d2"), ("server", "s2"), ("coordinator", "c1")]:
        folder.add(role, id)
    folder.add("viewer", "tool")
    folder.add("enrolment", "image")
    folder.add_site("north", (start.HOST,), start.free_port())
    return folder


def traffic(hub, on_hold=False):
    """For each of the topics, who may write it and who receives it."""
    kits = {kit.name: kit for kit in (hub.path / "kits").iterdir()}
    kits["north"] = hub.site("north") / "bridge"
    with start.mosquitto(hub.configure(on_hold=on_hold).read_text()), ExitStack() as stack:
        tools = {name: stack.enter_context(Tool(kit)) for name, kit in kits.items()}
        writers = [{n for n, tool in tools.items() if tool.write(topic)} for topic, *_ in TOPICS]
        for tool in tools.values():
            tool.write("elsewhere")
    return [
        (topic, wrote, {name for name, tool in tools.items() if ROOT + topic in tool.heard})
        for (topic, *_), wrote in zip(TOPICS, writers, strict=True)
    ]


def test_each_kit_writes_and_reads_only_what_its_role_needs(hub):
    assert traffic(hub) == [(topic, set(w.split()), set(r.split())) for topic, w, r in TOPICS]


def test_on_hold_nothing_passes_between_members(hub):
    found = traffic(hub, on_hold=True)
    assert not [topic for topic, writers, readers in found if readers - writers]
    assert not [topic for topic, writers, _ in found if writers & {"north", "me"}]


def test_a_client_id_does_not_push_another_member_off(hub):
    with bare_broker(hub), Tool(hub.kit("s1"), client_id="s1@server") as server:
        with Tool(hub.kit("d1"), client_id="s1@server") as device:
            assert device.write("status/device/d1")
        assert server.write("rollcall/s1")


def test_a_revoked_member_is_cut_off_while_connected_and_cannot_return(hub):
    with bare_broker(hub) as pid, ExitStack() as stack:
        s1, s2, me, d1 = (stack.enter_context(Tool(hub.kit(n))) for n in ("s1", "s2", "me", "d1"))
        hub.revoke(["s2", "me", "d1"])
        os.kill(pid, signal.SIGHUP)
        wait_for(lambda: not d1.write("status/device/d1"))
        assert s1.write("state") and s1.write("round/1/model/s1")
        assert not s2.write("report/server/s2") and not me.write("command/me")
        assert not d1.write("round/1/update/s1/d1")
        assert not {ROOT + "state", ROOT + "round/1/model/s1"} & {*s2.heard, *me.heard, *d1.heard}
        assert [admits(hub.kit(name)) for name in ("s2", "me", "d1", "d2")] == [0, 0, 0, 1]


def test_a_kit_opens_the_broker_of_its_own_site_only(hub):
    kit = FleetFolder(hub.site("north")).add("device", "north.d3")
    (kit / "ca.pem").write_text(hub.authority.certificate)
    with bare_broker(hub):
        assert not admits(kit, hub.settings.port)


def test_only_the_owner_can_read_any_file(hub):
    files = [file for file in hub.path.rglob("*") if file.is_file()]
    assert sum("PRIVATE KEY" in file.read_text("latin-1") for file in files) > 10
    assert {file.stat().st_mode & 0o777 for file in files} == {0o600}
    assert hub.path.stat().st_mode & 0o777 == 0o700
