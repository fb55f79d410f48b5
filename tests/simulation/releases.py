"""A schedule of jobs and releases under faults, in which no device may end up worse off.

A model is one number, which is also its accuracy on every device. No two jobs have the same.
"""

from typing import NamedTuple

import numpy as np

from fedbus import Result
from fedbus_core.release import Candidate
from tests.simulation.faults import Faults
from tests.simulation.fleet import Fleet
from tests.simulation.referee import require

TAGS = {"d0": ["pump"], "d1": ["pump"], "d2": ["pump"], "d3": ["fan"], "d4": ["fan"]}
PERCENTS = range(20, 100, 10)


def stay(weights, task):
    return Result(weights, 100)


def accuracy_is_the_weight(weights, task):
    return {"accuracy": float(weights["w"][0]), "examples": 250}


class Given(NamedTuple):
    """A release, as the operator understands it."""

    percent: int
    devices: set
    asked: bool


class ReleaseReferee:
    """Watches the file that each device's application reads."""

    def __init__(self, fleet):
        self.given = []  # the oldest first
        self._fleet, self._files, self._holds = fleet, {}, {}
        fleet.world.observers.append(lambda process, *_: self.look_at(process))

    def look_at(self, device):
        file = device.disk.files.get("model.npz")
        if file is self._files.get(device.name):
            return
        require(file, f"{device.name} has lost its model")
        self._files[device.name] = file
        old = self._holds.get(device.name, 0)
        new = self._holds[device.name] = round(100 * self._fleet.released(device.name)["w"][0])
        own = [given for given in self.given if device.name in given.devices]
        percents = [given.percent for given in own]
        require(new in percents, f"{device.name} got a model that is not meant for it")
        # A device that was away may skip a rollback, and go straight to what has followed that.
        since = own[percents.index(old) + 1 :] if old else []
        allowed = any(given.asked and given.percent <= new for given in since)
        require(new >= old or allowed, f"{device.name} fell from {old}% to {new}%")

    def all_have_their_newest(self):
        for device in self._fleet.devices:
            self.look_at(device)
        return self._holds == {id: given.percent for given in self.given for id in given.devices}


def releases_under_faults(seed, log, patience):
    """Jobs for all and for tags, and an operator's releases to all, to tags and to shares."""
    options = {"train": stay, "evaluate": accuracy_is_the_weight, "tags": TAGS, "seed": seed}
    fleet = Fleet(servers=2 + seed % 2, coordinators=2, devices=6, **options)
    world, random, referee = fleet.world, fleet.world.random, ReleaseReferee(fleet)
    faults, jobs = Faults(fleet, log), {}

    def audience(tags):
        return {d.name for d in fleet.devices if set(tags) <= set(TAGS.get(d.name, ()))}

    def run_job(percent, tags):
        faults.log(f"a job of {percent}% for {tags}")
        referee.given.append(Given(percent, audience(tags), asked=False))
        before = fleet.state.job
        weights = {"w": np.array([percent / 100], np.float32)}
        # It is refused if a second leader saw it first, and then it runs all the same.
        fleet.submit(1, weights, tags=tags, min_updates=1)
        ended = world.run(patience, lambda: fleet.state.job != before and finished())
        require(ended, f"the job did not finish; waiting for {fleet.state.waiting}")
        jobs[percent] = fleet.job
        if fleet.job.held_back:
            faults.log(fleet.job.held_back)
            referee.given.pop()

    def finished():
        return fleet.state.phase == "finished" and fleet.state.settled

    def release(percent, tags, share):
        faults.log(f"the operator releases {percent}% to {share} of {tags}")
        job = jobs[percent]
        trial = Candidate.of(job, 1, job.weights, {}).model_copy(update={"share": share})
        devices = {id for id in audience(tags) if trial.meant_for(id, job.settings.tags, ())}
        referee.given.append(Given(percent, devices, asked=True))
        refusal = fleet.release(job, tags=tuple(tags), share=share)
        newest = fleet.state.committed.releases[0]
        require(not refusal or newest.job == job.id, f"the release was refused: {refusal}")

    first, *later = random.sample(PERCENTS, 4)
    fleet.start().wait(lambda: fleet.state)
    run_job(first, [])
    faults.revive_every(15)
    if random.random() < 0.5:
        world.loss, world.repeat, world.late = (random.random() * 0.1 for _ in range(3))
    for percent in later:
        if not faults.left:
            faults.strike_later(random.randint(1, 3))
        if random.random() < 0.3:
            faults.take_away(random.choice(fleet.devices))
        run_job(percent, random.choice([[], [], ["pump"], ["fan"]]))
        if random.random() < 0.6:
            tags, share = random.choice([([], 1), (["pump"], 1), ([], 0.5), (["pump"], 0.5)])
            release(random.choice(list(jobs)), tags, share)
    faults.mend_all()
    require(world.run(patience, referee.all_have_their_newest), "a device lacks its newest release")
