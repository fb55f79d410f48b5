"""Random schedules of faults. Replay one with `python -m tests.simulation SEED`."""

import re
from functools import partial

import pytest

from tests.simulation import sabotage
from tests.simulation.referee import Broken
from tests.simulation.schedule import play


@pytest.mark.parametrize("seed", range(250))
def test_the_promises_hold(seed):
    play(seed)  # the referee raises if one does not


def test_a_seed_replays_the_same_story():
    first, second = [], []
    play(3, first.append), play(3, second.append)
    assert first == second != []


def findings():
    for seed in range(1, 3000, 5):
        try:
            play(seed, patience=3)
        except Broken as broken:
            yield str(broken)


@pytest.mark.parametrize(
    ("rule", "finding"),
    [
        (sabotage.fencing, "two records|not committed"),
        (sabotage.majority, "two records|not committed"),
        (sabotage.adoption, "two records|not committed"),
        (sabotage.once_only, "counted twice"),
    ],
)
def test_the_simulator_catches_a_broken_rule(monkeypatch, rule, finding):
    rule(partial(monkeypatch.setattr, raising=False))
    assert any(re.search(finding, found) for found in findings())
