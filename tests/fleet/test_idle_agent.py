"""An agent that waits for a job has loaded none of the large libraries."""

from pathlib import Path

import psutil

from tests.deploy.trial import secure_fleet, train_alarm
from tests.end_to_end.harness import FEDBUS

LARGE = {"aiohttp", "cryptography", "numpy", "onnx", "onnxruntime"}


def packages_of_idle_agent(fleet, arguments):
    """Those with native code, which the process has mapped."""
    fleet.gathered(1, 0)
    agent = fleet.start("agent", *arguments)
    fleet.gathered(1, 1)
    maps = psutil.Process(agent.process.pid).memory_maps()
    agent.stop()
    return {part for map in maps for part in Path(map.path).parts}


def test_after_enrolling_and_after_a_restart_with_a_release(tmp_path):
    (data := tmp_path / "data").mkdir()
    kit, state = tmp_path / "fleet/kits/enrolment", tmp_path / "device"
    agent = ["agent", "--kit", kit, "--data", data, "--state", state]
    with secure_fleet(tmp_path) as fleet:
        fleet.variables["FEDBUS_KIT"] = "fleet/kits/operator"
        enrolled = packages_of_idle_agent(fleet, agent)
        train_alarm(fleet, [*FEDBUS, *agent], data, state)
        restarted = packages_of_idle_agent(fleet, agent)

    assert "pydantic_core" in enrolled & restarted
    assert not (enrolled | restarted) & LARGE
