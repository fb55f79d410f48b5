"""The protocol page is enough to write an agent."""

import time

import numpy as np

from tests.end_to_end.harness import SECONDS, json_lines
from tests.end_to_end.plain_agent import PlainAgent

JOB = 'rounds = 2\nmodel.file = "w.npz"\n'
TRAINER = """
import fedbus

def train(weights, task):
    moved = {name: w + 2 * len(name) for name, w in weights.items() if name != "mask"}
    return fedbus.Result(weights | moved, examples=10)
"""


def initial():
    """Listed in another order than they travel in. No two names are equally long."""
    random = np.random.default_rng(0)
    return {
        "mask": np.array([True, False, True]),
        "h": np.arange(5, dtype=np.float16),
        "bn.running_mean": np.arange(3, dtype=np.float32),
        "steps": np.array(7, np.int64),
        "weight": random.normal(size=(300, 400)).astype(np.float32),
        "by": np.arange(4, dtype=np.uint8),
        "big": random.normal(size=(2, 3)),
        "offsets": np.arange(6, dtype=np.float32),
    }


def moved(weights, by):
    return {name: w if name == "mask" else w + by * len(name) for name, w in weights.items()}


def test_an_agent_written_from_the_protocol_page_counts_and_gets_the_release(fleet, mosquitto):
    np.savez(fleet.folder / "w.npz", **initial())
    (fleet.folder / "job.toml").write_text(JOB)
    (fleet.folder / "trainer.py").write_text(TRAINER)
    fleet.server("s1", "--coordinator")
    fleet.agent("d1", "--trainer", "trainer.py:train")
    submit = fleet.start("submit", "submit", "job.toml", "--wait", "--json")

    deadline = time.monotonic() + SECONDS
    with PlainAgent("plain", mosquitto.port, lambda w, _: (moved(w, 6), 30)) as agent:
        while agent.released is None:
            assert time.monotonic() < deadline
            agent.step()

    assert submit.wait() == 0
    *lines, result = json_lines(submit.output)
    assert [(line["updates"], line["examples"], line["faults"]) for line in lines] == [
        (2, 40, {})
    ] * 2
    assert result["metrics"]["plain"] == 0.25
    assert min(agent.chunks_in, agent.chunks_out) > 2 * len(lines)
    expected = moved(initial(), 2 * (10 * 2 + 30 * 6) // 40)
    assert agent.released.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(agent.released[name], array, atol=1e-4, strict=True)
