"""The commands of the deployment guide's first part, run as they are written."""

import os
import re
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from fedbus_broker.local import start
from fedbus_broker.local.child_process import child
from tests.end_to_end.harness import SECONDS, environment, wait_for

GUIDE = Path(__file__).parents[2] / "docs" / "deployment.md"


def test_from_fleet_init_to_a_trained_model_on_two_enrolled_agents(tmp_path):
    if not start.find_mosquitto():
        pytest.skip("Mosquitto is not installed")
    script = "".join(re.findall(r"```sh\n(.*?)```", GUIDE.read_text(), re.DOTALL))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = environment(tmp_path, PATH=path, FEDBUS_PORT=str(start.free_port()))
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
