"""The commands of the deployment guide, and of its backups, run as they are written."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from fedbus_broker.local import start
from fedbus_broker.local.child_process import child
from tests.end_to_end import toy
from tests.end_to_end.harness import SECONDS, environment, wait_for
from tests.fleet.secure import InitFleet, admits

DOCS = Path(__file__).parents[2] / "docs"
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])


def steps(heading, page="deployment.md"):
    """The shell blocks under a heading."""
    section = (DOCS / page).read_text().split(f"# {heading}\n")[1].split("\n#")[0]
    return re.findall(r"```sh\n(.*?)```", section, re.DOTALL)


@pytest.mark.parametrize("apart", [False, True])
def test_from_fleet_init_to_a_trained_model_on_two_enrolled_agents(tmp_path, apart):
    if not start.find_mosquitto():
        pytest.skip("Mosquitto is not installed")
    script = "".join(steps("A secure fleet"))
    if apart:
        script = re.sub("fedbus fleet up .*\n", *steps("Several machines"), script)
    variables = environment(tmp_path, PATH=PATH, FEDBUS_PORT=str(start.free_port()))
    with (
        (log := tmp_path / "log").open("wb") as out,
        child(["sh", "-ec", script], cwd=tmp_path, env=variables, stdout=out, stderr=out) as shell,
    ):
        assert shell.wait(SECONDS) == 0, log.read_text()
        models = [tmp_path / state / "model.onnx" for state in ("pump-a", "pump-b")]
        wait_for(lambda: all(model.exists() for model in models))
    assert len(re.findall(r" device +valid .* enrolment\n", log.read_text())) == 2
    assert float(re.search(r"Finished after .* accuracy ([\d.]+)%", log.read_text())[1]) > 80
    sessions = [onnxruntime.InferenceSession(m) for m in (*models, tmp_path / "trained.onnx")]
    (given,) = sessions[0].get_inputs()
    x = np.random.default_rng(0).normal(size=(5, given.shape[1])).astype(np.float32)
    first, *others = (session.run(None, {given.name: x})[0] for session in sessions)
    assert all(np.array_equal(first, other) for other in others)


def test_a_fleet_is_extended_reissued_backed_up_and_restored(tmp_path):
    if not start.find_mosquitto():
        pytest.skip("Mosquitto is not installed")

    def run(script):
        variables = environment(tmp_path, PATH=PATH, FEDBUS_TIMEOUT=str(SECONDS))
        subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=variables, check=True)

    (back_up, restore), state = steps("Backups"), tmp_path / "state"
    pack, unpack = steps("The state folder", "failures.md")
    with InitFleet(tmp_path) as fleet:
        fleet.command("fleet", "init", "fleet", "--host", "localhost", "--port", start.free_port())
        fleet.start_hub()
        options = "--id", "pump-1", "--trainer", toy.TRAINER
        pump = fleet.member("agent", "pump-1", "enrolment", *options)
        run(*steps("Expiry"))
        fleet.gathered(servers=2, devices=1)

        for name in ("pump-1", "server-2"):
            fleet[name].stop()
            shutil.rmtree(state / name)
        run(*steps("Reissuing a name"))
        pump.start(), fleet["server-2"].start()
        fleet.gathered(servers=2, devices=1)
        fleet.command("submit", toy.write_job(tmp_path, 1, min_devices=1), "--wait")

        run(back_up)
        fleet.command("fleet", "revoke", "fleet", "viewer", "--timeout", SECONDS)
        fleet["server-1"].kill()
        run(pack)
        for name in ("serve", "server-2", "coordinator-1"):
            fleet[name].kill()
        for name in ("server-1", "server-2", "coordinator-1"):
            shutil.rmtree(state / name)
        run(unpack)
        assert not (state / "server-1" / "holder").exists()

        restored = fleet.start("restored", *restore.split()[1:])
        wait_for(lambda: '"connected"' in restored.log)
        fleet["server-1"].start(), fleet["coordinator-1"].start()
        fleet.until(lambda status: status["waiting_code"] == "quorum")
        fleet.command("recover")
        assert not admits(tmp_path / "fleet/kits/viewer")
        fleet.command("export", "model.npz")
        toy.check_model(tmp_path / "model.npz", ["pump-1"], [1])
        fleet.gathered(servers=1, devices=1)
