"""Secure jobs under faults. Each must keep the other promises too, and hide every device's values.

A device's values are as easy to solve for as they can be: they follow from the model alone, so they
repeat whenever it does, and its examples of each class never change.
"""

import copy
import zlib
from functools import partial

import numpy as np

from fedbus_core.blob import Blob
from fedbus_core.metrics.scored import Scored
from fedbus_core.metrics.tally import Tally
from fedbus_edge_client.round.update import Update
from tests.simulation.agreement import compete
from tests.simulation.disk import Disk
from tests.simulation.eavesdropper import Eavesdropper
from tests.simulation.faults import MOMENTS, Faults, Moments
from tests.simulation.fleet import Fleet, number
from tests.simulation.personal import personal_models
from tests.simulation.referee import Referee, require
from tests.simulation.schedule import lose_for_good

DEVICES = 5
SECURE = {"secure": {}, "data": {"classes": ["a", "b", "c"]}, "release": {"when": "always"}}
FLEETS = (1, 2), (2, 1), (2, 2), (3, 1), (3, 2), (4, 1)  # servers and coordinators
UNMASKING = "/to/server/", "/to/coordinator/", "/merged/"


def evaluate(weights, task):
    device = number(task.device)
    chance = np.random.default_rng([device, zlib.crc32(weights["w"].tobytes())])
    examples = [10**7 * (3 + device), 5 * 10**7, 10**7 * (9 - device)]  # so that no cells coincide
    matrix = np.array([chance.multinomial(count, chance.dirichlet([1] * 3)) for count in examples])
    classes = np.array([matrix.sum(1), matrix.sum(0), matrix.diagonal()], float)
    total = sum(examples)
    return Scored({"loss": (chance.random(), total)}, total, Tally(total, classes, matrix * 1.0))


def garble(
    device, when, spoil=lambda data: bytes([*data[:3], data[3] ^ 0x55]) + data[4:], size=None
):
    """Whenever `when` says so of an invitation, the device spoils what it has masked."""
    build = device.build

    def build_faulty(disk, random):
        (agent,) = build(disk, random)
        local_update = agent._rounds._local_update
        run = local_update.run

        def run_badly(invite, *inputs):
            update = run(invite, *inputs)
            if not (update.data and when(invite)):
                return update
            data = spoil(bytes(update.data))
            blob = Blob(digest=Blob.of(data).digest, size=size or len(data))
            return Update(update.announcement.model_copy(update={"update": blob}), data)

        local_update.run = run_badly
        return [agent]

    device.build = build_faulty


def begin(seed, log, fleets=FLEETS, devices=DEVICES):
    servers, coordinators = fleets[seed // len(SCHEDULES) % len(fleets)]
    options = {"devices": devices, "evaluate": evaluate, "seed": seed}
    fleet = Fleet(servers=servers, coordinators=coordinators, **options)
    fleet.seconds = lambda device, round: fleet.world.random.random() * 0.1
    return fleet, Referee(fleet, devices), Eavesdropper(fleet), Faults(fleet, log)


def drop_out_now_and_then(fleet, faults, moments=("/merged/", "/second")):
    """So that the sets of two sums differ by one device."""
    world, watcher = fleet.world, Moments(fleet)

    def drop_out():
        device = world.random.choice(fleet.devices[-2:])
        if device.link and not faults.over:
            faults.log(f"{device.name} leaves")
            device.stop()
            world.after(world.random.uniform(0.1, 8), device.start)

    for _ in range(world.random.randint(1, 3)):
        watcher.after(world.random.choice(moments), world.random.randint(1, 8), drop_out)


def one_holder_dies(seed, log, patience):
    """For good, at any step. No round and no device's work is lost."""
    fleet, referee, eavesdropper, _ = begin(seed, log, ((2, 2), (3, 2), (4, 2)))
    random = fleet.world.random
    fleet.start().submit(3, {"w": referee.initial}, job=SECURE, min_devices=DEVICES)
    fleet.reach(1)
    victim = fleet[random.choice(fleet.job.secure.holders).id]
    lose_for_good(fleet, referee, victim, MOMENTS + UNMASKING, log)
    eavesdropper.check()
    require(eavesdropper.solved, "the eavesdropper cannot even unmask a round")


def secure_storm(seed, log, patience, *, repeats=False):
    """Anything goes for a while. With `repeats`, devices are asked for the same values again."""
    devices = (DEVICES, 7)[repeats and seed % 2]  # of which some can be left out of a sum
    fleet, referee, eavesdropper, faults = begin(seed, log, devices=devices)
    world, random, job = fleet.world, fleet.world.random, dict(SECURE)
    settings = {"devices": 3, "over_select": 1} if random.random() < 0.25 else {}
    if repeats and random.random() < 0.5:
        job["stop"] = {"metric": "loss"}  # the best model is scored again at the end
    elif repeats:
        spoilt = random.sample(range(5), random.randint(1, 2))
        garble(fleet.devices[0], lambda invite: invite.masking.sum in spoilt)
    elif random.random() < 0.15:
        job["privacy"], referee.noisy = {"epsilon": 8, "clip": 1, "participations": 30}, True
    fleet.start().submit(3, {"w": referee.initial}, job=job, **settings)
    fleet.reach(1)
    if random.random() < 0.4:
        world.loss, world.repeat, world.late = (random.random() * 0.1 for _ in range(3))
    drop_out_now_and_then(fleet, faults, ("/state", "/report/") if repeats else ("/merged/",))
    if repeats:
        drop_out_now_and_then(fleet, faults, ("/second",))
    elif len(fleet.coordinators) > 1 and random.random() < 0.3:
        faults.make_rivals()
    faults.strike_later(random.randint(1, 2 if repeats else 6))
    world.run(40, lambda: not faults.left and not faults.open)
    faults.mend_all()
    try:
        world.run(patience, lambda: fleet.state.phase in ("paused", "finished"))
        if repeats and fleet.job.paused_by_itself:  # too few devices for a sum that is far enough
            notice, last = fleet.job.notice, referee.check_history()[-3:]
            near = "nearly the same" in notice or any(
                "too_near" in line["refused"] for line in last
            )
            require(near, notice)
        else:
            referee.check_ending(3, patience)
    finally:
        eavesdropper.check()


def competing_sets(seed, log, patience):
    """Attempts are cut short and a device drops out, so voters hold two sets for one round."""
    fleet, referee, eavesdropper, faults = begin(seed, log, ((2, 2), (3, 2), (4, 2)))
    fleet.start().submit(3, {"w": referee.initial}, job=SECURE)
    fleet.reach(2)
    Moments(fleet).after("/merged/", 1, fleet.devices[-1].stop)
    compete(fleet, referee, faults)
    try:
        referee.check_ending(3, patience)
    finally:
        eavesdropper.check()


def lost_rounds(seed, log, patience):
    """The fleet goes back in time, and a device leaves. The job ends, and another goes on from it.

    Either servers lose their disks and the fleet is recovered, or all daemons are restored from a
    backup, which leaves out the key holders' files.
    """
    fleet, referee, eavesdropper, faults = begin(seed, log, FLEETS[:3])
    world, random = fleet.world, fleet.world.random
    world.observers.remove(referee._observe)  # rounds are lost, which it does not allow
    fleet.train = referee.change
    fleet.start().submit(20, {"w": referee.initial}, job=SECURE)
    fleet.reach(2)
    daemons = fleet.servers + fleet.coordinators
    backups = {process: copy.deepcopy(process.disk) for process in daemons}
    fleet.wait(lambda: fleet.job.masked)
    world.run(random.choice([0.04, 0.04, 0.3]) * random.random())
    for process in daemons:
        process.kill(will=False)
    fleet.devices[-1].stop()
    if len(fleet.servers) > 1 and random.random() < 0.5:
        faults.log("all but an old copy of one server is lost")
        backups = {p: backups[p] if p is fleet.servers[0] else Disk() for p in daemons}
    for process, backup in backups.items():
        if backup.files:
            backup.files["holder"] = process.disk.files["holder"]
        process.disk = backup
        world.after(0.1, process.start)
    world.run(30)
    if fleet.state.reason and fleet.state.reason.needs_recovery:
        require(fleet.command("recover") is None, "the recovery was refused")
        require(fleet.job.phase == "stopped", "a secure job goes on after a recovery")
        require(fleet.command("extend", rounds=1), "a recovered secure job was extended")
    eavesdropper.check()
    if not fleet.job.over:
        fleet.command("stop")
    require(fleet.submit(1, fleet.weights(), job=SECURE, seed=1) is None, "no job can follow")
    ended = world.run(patience, lambda: fleet.state.phase == "finished")
    require(ended, f"the next job did not finish; waiting for {fleet.state.waiting}")
    eavesdropper.check()


repeated_values = partial(secure_storm, repeats=True)
SCHEDULES = (
    one_holder_dies,
    secure_storm,
    repeated_values,
    competing_sets,
    partial(personal_models, secure=True),
    lost_rounds,
    repeated_values,
)


def play(seed, log=lambda text: None, patience=600):
    SCHEDULES[seed % len(SCHEDULES)](seed, log, patience)
