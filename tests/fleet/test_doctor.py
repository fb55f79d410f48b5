"""`fedbus doctor` names the cause of each fault."""

import asyncio
from contextlib import ExitStack

import pytest

from fedbus.cli.commands.doctor import _credentials
from fedbus.client.connection import ConnectionOptions
from fedbus.doctor.broker import Examination
from fedbus.doctor.data import examine_data
from fedbus.fleet.kit import Kit
from fedbus_broker.local import start
from fedbus_core.settings.data import DataSettings
from tests.brokers import Mosquitto
from tests.end_to_end.harness import fedbus
from tests.fleet.secure import bare_broker, new_fleet


@pytest.fixture(autouse=True)
def no_wait_for_a_leader(monkeypatch):
    monkeypatch.setattr("fedbus.doctor.broker.HEARTBEAT", 0.01)


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = new_fleet(tmp_path_factory.mktemp("fleet"))
    for role, id in [("device", "d1"), ("device", "gone"), ("enrolment", "image")]:
        folder.add(role, id)
    folder.add("operator", "old", days=1e-9)
    folder.revoke(["gone"])
    with bare_broker(folder):
        yield folder


def troubles(tmp_path, kit=None, **options):
    """All but the lack of a leader."""
    given = ConnectionOptions(kit=kit and Kit.read(kit), **options)

    async def examine(connection, member):
        examination = Examination(connection, connection.endpoint.addresses[0], member)
        return [finding async for finding in examination.findings()]

    with ExitStack() as stack:
        found = asyncio.run(examine(*_credentials(stack, given, None, tmp_path / "none")))
    return {
        f.check: f"{f.verdict}: {f.text}"
        for f in found
        if f.verdict != "ok" and f.check != "leader"
    }


@pytest.mark.parametrize("id", ["d1", "s1", "me", "image"])
def test_a_generated_broker_has_no_fault(hub, tmp_path, id):
    assert troubles(tmp_path, kit=hub.kit(id)) == {}


def test_a_wrong_port(hub, tmp_path):
    nobody = f"mqtt://{start.HOST}:{start.free_port()}"
    assert "Nothing listens" in troubles(tmp_path, broker=nobody)["port"]
    assert "scheme" in troubles(tmp_path, broker=f"mqtt://{start.HOST}:{hub.settings.port}")["port"]
    with Mosquitto() as plain:
        assert "scheme" in troubles(tmp_path, broker=plain.url.replace("mqtt", "mqtts"))["port"]


def test_a_wrong_certificate(hub, tmp_path):
    url, kit = hub.settings.url, hub.kit("d1")
    stranger = new_fleet(tmp_path / "other").kit("s1")
    for options, cause in [
        ({"broker": url}, "--ca"),
        ({"kit": kit, "broker": url.replace(start.HOST, "localhost")}, "mismatch"),
        ({"broker": url, "ca": kit / "ca.pem"}, "--cert"),
        ({"kit": stranger, "broker": url, "ca": kit / "ca.pem"}, "authority"),
        ({"kit": hub.kit("gone")}, "revoked"),
        ({"kit": hub.kit("old")}, "expired"),
    ]:
        assert cause in troubles(tmp_path, **options)["certificate"]


def test_a_stock_broker_is_slow_and_open(tmp_path):
    with Mosquitto(stock=True) as broker:
        found = troubles(tmp_path, broker=broker.url, user="d1")
    assert found.keys() == {"delay", "isolation"}
    assert "set_tcp_nodelay" in found["delay"] and found["isolation"].startswith("fault")


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("max_packet_size 131072", "--chunk-size 120KiB"),
        ("message_size_limit 65536", "--chunk-size 60KiB"),
        ("max_packet_size 4096", "fault"),
    ],
)
def test_a_packet_limit(tmp_path, setting, cause):
    with Mosquitto(setting) as broker:
        assert cause in troubles(tmp_path, broker=broker.url)["packet limit"]


def test_a_missing_access_rule(tmp_path):
    rules = fedbus(tmp_path, "fleet", "acl", "--device", "d1").stdout.splitlines()
    (tmp_path / "acl").write_text("\n".join(line for line in rules if "/update/" not in line))
    with Mosquitto(f"user root\nacl_file {tmp_path / 'acl'}") as broker:
        found = troubles(tmp_path, broker=broker.url, user="d1")
    assert found.keys() == {"access"} and "/update/" in found["access"]


def test_rules_for_any_device_bind_it_to_its_name(tmp_path):
    rules = fedbus(tmp_path, "fleet", "acl", "--any-device", "--server", "s1").stdout
    (tmp_path / "acl").write_text(rules)
    with Mosquitto(f"user root\nacl_file {tmp_path / 'acl'}") as broker:
        for user in ("d9", "s1@server"):
            assert troubles(tmp_path, broker=broker.url, user=user) == {}


def test_unreadable_data(tmp_path):
    (good := tmp_path / "good.csv").write_text("b,a,label\n1,2,x\n3,4,y\n")
    (broken := tmp_path / "broken.npz").write_bytes(b"not a zip")
    assert examine_data(good, None)[1:] == ("ok", f"{good} gives 2 examples.")
    for path, settings, cause in [
        (tmp_path / "none.csv", None, "No such file"),
        (broken, None, "broken.npz"),
        (good, DataSettings(target="state", features=("a", "b")), "state"),
    ]:
        _, verdict, text = examine_data(path, settings)
        assert verdict == "fault" and cause in text
