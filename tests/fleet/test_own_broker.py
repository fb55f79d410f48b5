"""A fleet as a guest on a broker that has other users."""

import subprocess
import time

import pytest

from fedbus.client.connection import ConnectionOptions
from fedbus_broker.local import start
from fedbus_broker.local.child_process import child
from fedbus_core.errors import FedbusError
from tests.brokers import Mosquitto
from tests.end_to_end import toy
from tests.end_to_end.harness import Fleet, fedbus, wait_for
from tests.fleet.secure import new_fleet, password_file
from tests.proxy import Proxy

# A `ConnectionOptions` connects to nothing until it is given a role.
ELSEWHERE = [
    "mqtt://broker.invalid",
    "ws://192.0.2.1",
    "mqtt://localhost.invalid",
    "mqtt://127.0.0.1.invalid",
    "mqtt://localhost@broker.invalid",
    "mqtts://broker.invalid,mqtt://[2001:db8::1]",
]


@pytest.mark.parametrize("url", ELSEWHERE)
def test_plain_mqtt_beyond_loopback_needs_insecure(url):
    with pytest.raises(FedbusError, match=r"not encrypted.*--insecure"):
        ConnectionOptions(url)
    assert ConnectionOptions(url, insecure=True).endpoint.addresses


def test_loopback_and_tls_need_no_option():
    urls = "mqtt://localhost,ws://127.0.0.2,mqtt://[::1],mqtts://a.invalid,wss://a.invalid"
    assert len(ConnectionOptions(urls).endpoint.addresses) == 5


@pytest.mark.parametrize("saved", [b"p w", b"p w\n", b"\xef\xbb\xbfp w\r\n\r\n"])
def test_a_password_file_as_editors_save_it(tmp_path, saved):
    (tmp_path / "password").write_bytes(saved)
    connection = ConnectionOptions(user="me", password_file=tmp_path / "password")
    assert connection.endpoint.password == "p w"
    assert "p w" not in repr((ConnectionOptions(user="me", password="p w"), connection.endpoint))


def test_a_stray_space_in_a_password_file_is_named(tmp_path):
    (tmp_path / "password").write_bytes(b"secret \r\n")  # as cmd.exe's `echo secret > FILE` saves
    with pytest.raises(FedbusError, match="ends with a space"):
        ConnectionOptions(user="me", password_file=tmp_path / "password")


def test_a_capped_job_over_websockets_with_passwords_costs_other_users_nothing(tmp_path):
    size, rate, readings = 100_000, 1_000_000, 2000
    tls, port = new_fleet(tmp_path / "pki").broker, start.free_port()
    members = ["--server", "s1", "--coordinator", "s1", "--operator", "me", "--device", "d1,d2"]
    rules = fedbus(tmp_path, "fleet", "acl", *members).stdout
    (tmp_path / "acl").write_text(f"user meter\ntopic meters/#\n{rules}")
    users = ["s1@server", "me@operator", "d1", "d2", "meter"]
    password_file(tmp_path / "users", {user: f"secret-{user}" for user in users})
    (tmp_path / "d1.password").write_text("secret-d1\n")
    settings = f"""
        user root
        password_file {tmp_path / "users"}
        acl_file {tmp_path / "acl"}
        listener {port} {start.HOST}
        socket_domain ipv4
        protocol websockets
        certfile {tls / "cert.pem"}
        keyfile {tls / "key.pem"}"""
    with (
        Mosquitto(settings.replace("    ", ""), stock=True) as broker,
        Proxy(broker.url) as link,
        Fleet(tmp_path, broker.url) as fleet,
    ):
        secure = ("--broker", f"wss://{start.HOST}:{port}", "--ca", tls / "ca.pem")
        fleet.agent(
            "d1", *secure, "--user=d1", "--password-file=d1.password", "--trainer", toy.TRAINER
        )
        fleet.variables |= {"FEDBUS_USER": "d2", "FEDBUS_PASSWORD": "secret-d2"}
        fleet.agent("d2", "--trainer", toy.TRAINER)
        fleet.variables |= {"FEDBUS_USER": "s1@server", "FEDBUS_PASSWORD": "secret-s1@server"}
        capped = ("--max-rate", "1MB", "--chunk-size", "30KiB")
        fleet.server("s1", "--coordinator", "--broker", link.url, *capped)
        fleet.variables |= {"FEDBUS_USER": "me@operator", "FEDBUS_PASSWORD": "secret-me@operator"}

        meter = ["-h", start.HOST, "-p", str(broker.port), "-u", "meter", "-P", "secret-meter"]
        subprocess.run(["mosquitto_pub", *meter, "-t", "meters/a", "-r", "-m", "ready"], check=True)
        with (
            (heard := tmp_path / "heard").open("wb") as out,
            child(["mosquitto_sub", *meter, "-t", "#"], stdout=out),
            subprocess.Popen(
                ["mosquitto_pub", *meter, "-t", "meters/a", "-l"], stdin=subprocess.PIPE, bufsize=0
            ) as sender,
        ):
            wait_for(heard.read_text)
            submit = fleet.start("submit", "submit", toy.write_job(tmp_path, 2, size), "--wait")
            wait_for(lambda: link.bytes_down > 4 * size)
            began, before, sent = time.monotonic(), link.bytes_up + link.bytes_down, 0
            while submit.alive and sent < readings:
                sender.stdin.write(b"%d\n" % sent)
                sent += 1
                time.sleep(0.01)
            assert submit.wait() == 0, fleet.logs()
            moved, seconds = link.bytes_up + link.bytes_down - before, time.monotonic() - began
            wait_for(lambda: heard.read_text().split()[-1] == str(sent - 1))
        assert heard.read_text().split() == ["ready", *map(str, range(sent))]
        # A round moves the model once, and two updates. The last pull is paid for afterwards.
        assert all(line["seconds"] > 2 * 4 * size / rate for line in fleet.history())
        assert 6 * 4 * size < moved < rate * (seconds + 0.5)
        fleet.command("export", "model.npz")
        toy.check_model(tmp_path / "model.npz", ["d1", "d2"], [1, 2], size)
        assert "secret-" not in fleet.logs()
