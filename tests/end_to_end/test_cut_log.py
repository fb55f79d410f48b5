"""A log that is cut in place between two jobs, while its agent is not running."""

import numpy as np

from tests.end_to_end.harness import json_lines

TRAINER = """
import fedbus

def train(weights, task):
    rows = fedbus.load_data(task.data, task.data_settings, held_out=True).y
    return fedbus.Result(weights, 1, {"sum_of_rows": float(rows[rows > 400].sum())})
"""
JOB = """
rounds = 1
model.file = "w.npz"
release.when = "never"
round = { min_devices = 1, min_updates = 1 }
data = { target = "row", features = ["x"], window = 8, stride = 1 }
"""


def test_a_restarted_agent_holds_out_the_same_rows(fleet):
    np.savez(fleet.folder / "w.npz", w=np.zeros(1))
    (fleet.folder / "trainer.py").write_text(TRAINER)
    (fleet.folder / "job.toml").write_text(JOB)
    fleet.server("s", "--coordinator")
    sums = []
    for first in 0, 333:
        rows = "".join(f"{n},{n * n % 997}\n" for n in range(first, 900))
        (fleet.folder / "log.csv").write_text(f"row,x\n{rows}")
        agent = fleet.agent("d", "--trainer", "trainer.py", "--data", "log.csv")
        line, _ = json_lines(fleet.command("submit", "job.toml", "--wait", "--json").stdout)
        sums.append(line["metrics"]["sum_of_rows"])
        agent.kill()
    assert sums[0] == sums[1] > 0
