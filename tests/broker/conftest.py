import subprocess

import pytest

from fedbus_broker.local.start import free_port, local_broker
from tests.brokers import Mosquitto, embedded, mosquitto  # noqa: F401


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """Self-signed, for 127.0.0.1: `good`, `stranger` and `expired`, each .pem with its .key."""
    folder = tmp_path_factory.mktemp("certificates")
    for name, days in (("good", 2), ("stranger", 2), ("expired", -1)):
        for command in (
            "req -new -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes "
            f"-subj /CN={name} -keyout {name}.key -out request",
            f"x509 -req -in request -signkey {name}.key -days {days} -extfile uses -out {name}.pem",
        ):
            (folder / "uses").write_text("subjectAltName=IP:127.0.0.1")
            subprocess.run(
                ["openssl", *command.split()], cwd=folder, check=True, capture_output=True
            )
    return folder


def tls_settings(certificates, name):
    # Started as root, Mosquitto would become a user who cannot read these files.
    return f"user root\ncertfile {certificates / name}.pem\nkeyfile {certificates / name}.key\n"


@pytest.fixture(params=["5", "3.1.1", "amqtt", "mqtts", "ws", "wss"])
def way(request, certificates):
    """A URL and its options, for each way to reach a broker."""
    kind = request.param
    if kind == "amqtt":
        with local_broker(embedded=True) as broker:
            yield broker.url, {}
    elif kind in ("5", "3.1.1"):
        with Mosquitto() as broker:
            yield broker.url, {"version": kind}
    else:
        port, options = free_port(), {}
        settings = f"listener {port} 127.0.0.1\nsocket_domain ipv4\n"
        if kind != "mqtts":
            settings += "protocol websockets\n"
        if kind != "ws":
            settings += tls_settings(certificates, "good")
            options = {"ca": certificates / "good.pem"}
        with Mosquitto(settings):
            yield f"{kind}://127.0.0.1:{port}", options
