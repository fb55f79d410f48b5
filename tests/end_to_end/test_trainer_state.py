"""The folder in which the user's trainer keeps its state."""

import numpy as np

import fedbus
from tests.end_to_end.harness import json_lines

TRAINER = """
import fedbus

def train(weights, task):
    with (task.state / "rounds").open("a") as file:
        file.write("|")
    return fedbus.Result(weights, 1, {"remembered": (task.state / "rounds").stat().st_size})
"""


def test_each_device_of_a_run_has_a_folder_of_its_own(tmp_path):
    np.savez(tmp_path / "w.npz", w=np.zeros(1))
    (tmp_path / "trainer.py").write_text(TRAINER)
    job = {"rounds": 2, "model": {"file": str(tmp_path / "w.npz")}}
    result = fedbus.run(job, devices=3, trainer=tmp_path / "trainer.py")
    assert [line["metrics"]["remembered"] for line in result.history] == [1, 2]


def test_trainer_finds_what_it_kept_before_the_agent_started(stock_mosquitto, fleet_on):
    fleet = fleet_on(stock_mosquitto.url)
    np.savez(fleet.folder / "w.npz", w=np.zeros(1))
    (fleet.folder / "trainer.py").write_text(TRAINER)
    job = 'rounds = 1\n[model]\nfile = "w.npz"\n[round]\nmin_devices = 1\nmin_updates = 1'
    (fleet.folder / "job.toml").write_text(job)
    fleet.server("s", "--coordinator")
    (kept := fleet.folder / "state/d/trainer").mkdir(parents=True)
    (kept / "rounds").write_text("||")
    fleet.agent("d", "--trainer", "trainer.py")
    [line, _] = json_lines(fleet.command("submit", "job.toml", "--wait", "--json").stdout)
    assert line["metrics"]["remembered"] == 3
