"""Fleets on brokers that reorder, count messages, subscribe late or mangle topics."""

import json
import subprocess

import pytest

from fedbus.client.connection import ConnectionOptions
from tests.brokers import Mosquitto, mosquitto  # noqa: F401
from tests.end_to_end import toy
from tests.end_to_end.harness import Fleet, fedbus, json_lines
from tests.fleet.secure import password_file
from tests.hosted import AWS, Hosted, Quirks

DEVICES = ["d1", "d2", "d3"]


def run_job(fleet, size, rounds=3):
    fleet.server("s", "--coordinator")
    for id in DEVICES:
        fleet.agent(id, "--trainer", toy.TRAINER)
    job = toy.write_job(fleet.folder, rounds, size, min_devices=3)
    history = json_lines(fleet.command("submit", job, "--wait", "--json").stdout)[:-1]
    fleet.command("export", "model.npz")
    toy.check_model(fleet.folder / "model.npz", DEVICES, range(1, rounds + 1), size)
    return history


def test_reordering_and_late_subscriptions_cost_no_second_download(tmp_path, mosquitto):  # noqa: F811
    size = 500_000
    quirks = Quirks(jitter=0.002, subscription_lag=0.2)
    with Hosted(mosquitto.url, quirks) as proxy, Fleet(tmp_path, proxy.url) as fleet:
        history = run_job(fleet, size)
    moved = sum(line["bytes_up"] + line["bytes_down"] for line in history)
    assert moved < 1.15 * 2 * 4 * size * len(DEVICES) * len(history)


def test_with_its_limit_given_a_counting_broker_drops_nothing(tmp_path, mosquitto):  # noqa: F811
    limits = {"FEDBUS_MAX_MESSAGES": "100", "FEDBUS_MAX_THROUGHPUT": "500KB"}
    with Hosted(mosquitto.url, AWS) as proxy, Fleet(tmp_path, proxy.url, **limits) as fleet:
        history = run_job(fleet, 8, rounds=15)
    assert {line["updates"] for line in history} == {3}
    assert not proxy.dropped["up"] and not proxy.dropped["retained"]


def test_aws_needs_no_option():
    known = ConnectionOptions("mqtts://a1b2c3-ats.iot.eu-west-1.amazonaws.com")
    assert known.throttle().messages == 100 and ConnectionOptions().throttle() is None


@pytest.mark.parametrize(
    ("quirks", "options", "cause"),
    [
        (Quirks(dots_are_slashes=True), ["--fleet", "plant.north"], "'plant.north' cannot work"),
        (Quirks(refuses_dots=True), ["--fleet", "plant.north"], "refuses a dot in a topic"),
        (Quirks(levels=8), ["--topic-prefix", "a/b/c"], "9 levels"),
        (Quirks(reason="Tenant is suspended"), [], "Tenant is suspended"),
    ],
)
def test_doctor_names_the_true_cause(tmp_path, mosquitto, quirks, options, cause):  # noqa: F811
    with Hosted(mosquitto.url, quirks) as proxy:
        told = fedbus(tmp_path, "doctor", "--broker", proxy.url, *options, status=2).stdout
    assert cause in told and "identity" not in told and "password" not in told


@pytest.mark.parametrize("quirks", [Quirks(dots_are_slashes=True), Quirks(refuses_dots=True)])
def test_an_id_with_a_dot_is_refused_by_name_where_it_cannot_work(tmp_path, mosquitto, quirks):  # noqa: F811
    with Hosted(mosquitto.url, quirks) as proxy:
        agent = "agent", "--id", "hall.1", "--trainer", toy.TRAINER, "--broker", proxy.url
        assert "'hall.1' cannot work" in fedbus(tmp_path, *agent, status=2).stderr


def test_dots_work_where_only_client_ids_must_have_none(tmp_path, mosquitto):  # noqa: F811
    quirks = Quirks(refuses_dotted_clients=True)
    with Hosted(mosquitto.url, quirks) as proxy, Fleet(tmp_path, proxy.url) as fleet:
        fleet.server("hall.s1", "--coordinator")
        fleet.agent("hall.1", "--trainer", toy.TRAINER)
        fleet.gathered(servers=1, devices=1)


def test_on_a_shared_broker_nobody_takes_anothers_client_id_or_name(tmp_path):
    members = "--server", "s1", "--coordinator", "s1", "--operator", "ann,bob", "--device", "d1"
    (tmp_path / "acl").write_text(fedbus(tmp_path, "fleet", "acl", *members).stdout)
    users = ["s1@server", "ann@operator", "bob@operator", "d1"]
    password_file(tmp_path / "users", {user: f"secret-{user}" for user in users})
    settings = f"user root\npassword_file {tmp_path / 'users'}\nacl_file {tmp_path / 'acl'}"

    def login(user):
        return "--user", user, "--password", f"secret-{user}"

    with Mosquitto(settings) as broker, Fleet(tmp_path, broker.url) as fleet:
        server = fleet.server("s1", "--coordinator", *login("s1@server"))
        fleet.command("submit", toy.write_job(tmp_path, 1), *login("ann@operator"))
        publish = ["mosquitto_pub", "-p", str(broker.port), "-m"]
        guess = "-i", "fedbus:default:server:s1", "-t", "x", "-u", "d1", "-P", "secret-d1"
        subprocess.run([*publish, "", *guess], check=True)
        forged = json.dumps({"v": 2, "type": "command", "id": "x", "verb": "pause"})
        as_ann = (
            "-t",
            "fedbus/default/command/ann",
            "-u",
            "bob@operator",
            "-P",
            "secret-bob@operator",
        )
        denied = subprocess.run(
            [*publish, forged, "-V", "5", "-q", "1", *as_ann], capture_output=True
        )
        assert b"Not authorized" in denied.stderr
        fleet.command("stop", *login("bob@operator"))
        acts = json_lines(fleet.command("audit", "--json", *login("bob@operator")).stdout)
        assert [(act["who"], act["action"]) for act in acts] == [("ann", "submit"), ("bob", "stop")]
        assert "lost the broker" not in server.log
        told = fleet.command("doctor", "--client-id", "d1", *login("d1"), status=2).stdout
        assert "use_username_as_clientid" in told
