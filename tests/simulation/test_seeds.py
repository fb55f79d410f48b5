"""Random schedules of faults. Replay one with `python -m tests.simulation SEED`."""

import itertools
import re

import pytest

from tests.simulation import sabotage
from tests.simulation.agreement import changing_voters, competing_proposals
from tests.simulation.personal import personal_models
from tests.simulation.referee import Broken, require
from tests.simulation.releases import releases_under_faults
from tests.simulation.schedule import SCHEDULES, play, unequal_devices
from tests.simulation.world import World

FORGOTTEN_DEVICE = 1274  # its server and the broker both restart while it is away
STALE_INVITATION = 527  # a server thaws, and invites a device to a job that has finished
STALE_REMINDERS = 963  # the same, with no leader to put that server right
UNKNOWN_DEVICE = 4552  # all servers and the broker restart while it is away
RARE = FORGOTTEN_DEVICE, UNKNOWN_DEVICE, STALE_INVITATION, STALE_REMINDERS


@pytest.mark.parametrize("seed", [*range(275), *RARE])
def test_the_promises_hold(seed):
    play(seed)  # the referee raises if one does not


def test_a_seed_replays_the_same_story():
    first, second = [], []
    play(3, first.append), play(3, second.append)
    assert first == second != []


def findings(schedule, monkeypatch, first):
    """A broken fleet may argue without end, so each seed gets only so many messages."""
    publish = World.publish

    def within_reason(*message):
        require(next(published) < 6000, "too many messages")
        publish(*message)

    monkeypatch.setattr(World, "publish", within_reason)
    for seed in range(first, 4000):
        if SCHEDULES[seed % len(SCHEDULES)] is not schedule:
            continue
        published = itertools.count()
        try:
            play(seed, patience=10)
        except Broken as broken:
            yield str(broken)


FORK = "two records|not committed"
FIRST_SEEDS = {sabotage.fencing: 289}  # few seeds catch it, so the search begins at one that has


@pytest.mark.parametrize(
    ("rule", "schedule", "finding"),
    [
        (sabotage.fencing, competing_proposals, FORK),
        (sabotage.majority, competing_proposals, "lacks a majority"),
        (sabotage.adoption, competing_proposals, FORK),
        (sabotage.highest_proposal, competing_proposals, FORK),
        (sabotage.new_voters, changing_voters, "majority of its new voters"),
        (sabotage.old_voters, changing_voters, "majority of its old voters"),
        (sabotage.once_only, changing_voters, "counted twice"),
        (sabotage.gate, releases_under_faults, "fell from"),
        (sabotage.audiences, releases_under_faults, "lacks its newest|fell from"),
        (sabotage.personal_choice, personal_models, "a copy that it should not"),
        (sabotage.patience, unequal_devices, "lost its share"),
        (sabotage.naming, unequal_devices, "unnamed"),
    ],
)
def test_the_simulator_catches_a_broken_rule(monkeypatch, rule, schedule, finding):
    rule(monkeypatch.setattr)
    found = findings(schedule, monkeypatch, FIRST_SEEDS.get(rule, 0))
    assert any(re.search(finding, text) for text in found)
