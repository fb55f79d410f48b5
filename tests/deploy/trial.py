"""A device's whole life against a secure fleet: it enrols, trains, and gets the released model."""

import runpy
import shutil
from contextlib import chdir, contextmanager
from pathlib import Path

import numpy as np

from fedbus_broker.local.child_process import child
from fedbus_broker.local.start import HOST, free_port
from fedbus_core.onnx.session import open_session
from tests.end_to_end.harness import Fleet, environment, fedbus, wait_for

REPOSITORY = Path(__file__).parents[2]
DEPLOY, EXAMPLE = REPOSITORY / "deploy", REPOSITORY / "examples/anomaly"


@contextmanager
def secure_fleet(folder):
    """A broker and a server. The enrolment kit is `folder`/fleet/kits/enrolment."""
    port = free_port()
    fedbus(folder, "fleet", "init", "fleet", "--host", HOST, "--port", port)
    with Fleet(folder, f"mqtts://{HOST}:{port}") as fleet:
        broker = fleet.start("broker", "fleet", "serve", "fleet")
        fleet.start("server", "server", "--coordinator", "--kit", "fleet/kits/server-1")
        wait_for(lambda: '"serving"' in broker.log)  # a command does not wait for its broker
        yield fleet


def readings(seed, rows=2000):
    """A healthy pump's, as in the anomaly example."""
    random = np.random.default_rng(seed)
    flow = random.uniform(20, 60, rows)
    x = np.stack([flow, 6 - 0.05 * flow, 4 + 0.1 * flow, 42 + 0.3 * flow], axis=1)
    return random.normal(x, [0, 0.05, 0.1, 0.5]).astype(np.float32)


def train_alarm(fleet, command, data, state):
    """`command` starts an agent, with these folders for data and state. Returns its log."""
    header = "flow,pressure,current,temperature"
    np.savetxt(data / "log.csv", readings(0), "%.3f", ",", header=header, comments="")
    with chdir(fleet.folder):
        runpy.run_path(EXAMPLE / "make_model.py")
    with shutil.copy(EXAMPLE / "job.toml", fleet.folder / "job.toml").open("a") as job:
        job.write("[round]\nmin_devices = 1\n")

    model, log = state / "model.onnx", fleet.folder / "agent.log"
    with log.open("wb") as file, child(command, env=environment(fleet.folder), stderr=file) as run:
        fleet.command("submit", "job.toml", "--kit", "fleet/kits/operator")
        wait_for(lambda: model.exists() or run.poll() is not None)
    assert model.exists(), log.read_text()

    session = open_session(model.read_bytes())
    threshold = float(session.get_modelmeta().custom_metadata_map["anomaly_threshold"])
    for fault, share in (0, 0.01), (np.float32([0, 1.2, 0, 0]), 1):
        [scores] = session.run(["anomaly_score"], {"readings": readings(1) + fault})
        assert abs(np.mean(scores > threshold) - share) < 0.02
    return log.read_text()
