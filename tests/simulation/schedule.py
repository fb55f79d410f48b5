"""One seed's fleet and faults."""

from contextlib import suppress
from functools import partial

from tests.simulation.agreement import changing_voters, competing_proposals
from tests.simulation.faults import MOMENTS, Faults, Moments
from tests.simulation.fleet import Fleet
from tests.simulation.personal import personal_models
from tests.simulation.referee import FoundedTwice, Referee, require
from tests.simulation.releases import releases_under_faults
from tests.simulation.turns import three_jobs


def one_death(seed, log, patience):
    """One server or coordinator goes for good. No round and no device's work is lost."""
    fleet = Fleet(servers=2 + seed % 3, coordinators=2, devices=5, seed=seed)
    referee, random = Referee(fleet, 5), fleet.world.random
    fleet.seconds = lambda device, round: random.random() * 0.2
    fleet.start().submit(3, {"w": referee.initial}, min_devices=5)
    fleet.reach(1)
    victim = random.choice(fleet.servers + fleet.coordinators)
    lose_for_good(fleet, referee, victim, MOMENTS, log)


def lose_for_good(fleet, referee, victim, moments, log):
    """Ends a daemon at one of these moments. All three rounds must still have all five devices."""
    random = fleet.world.random
    how = random.choice([victim.kill, victim.kill, victim.freeze, victim.stop])
    Moments(fleet).after(random.choice(moments), random.randint(1, 3), how)
    log(f"{how.__name__} {victim.name}")
    finished = fleet.world.run(60, lambda: fleet.state.phase == "finished")
    require(finished, f"the job did not finish; waiting for {fleet.state.waiting}")
    victim.kill()
    fleet.finish()
    history = referee.check_history()
    require([line["updates"] for line in history] == [5, 5, 5], "a device's work was lost")
    referee.check_nobody_trained_twice()


def storm(seed, log, patience, *, rivals=False):
    """Anything goes for a while. Then all is mended, and the job must finish.

    With `rivals` it begins with two coordinators that cannot hear each other, so both lead.
    """
    hosted = seed % 7 == 1
    servers = (1, 2, 2, 3, 3, 3, 4)[seed // 7 % 7]
    coordinators = 0 if hosted else 1 + (rivals or seed % 3 > 0)
    fleet = Fleet(servers=servers, coordinators=coordinators, devices=4, hosted=hosted, seed=seed)
    referee, world, random = Referee(fleet, 4), fleet.world, fleet.world.random
    fleet.seconds = lambda device, round: random.random() * 0.1
    faults = Faults(fleet, log)
    settings = {"devices": 2} if random.random() < 0.3 else {}
    if random.random() < 0.25:
        settings |= {"max_staleness": 3, "fair_share": False}
        fleet.seconds = lambda device, round: random.random() * (0.7 if device == "d0" else 0.1)
    if random.random() < 0.15:
        settings["job"] = {"privacy": {"epsilon": 8, "clip": 1, "participations": 3}}
        referee.noisy = True
    fleet.start()
    answers = fleet.begin_submit(4, {"w": referee.initial}, **settings)
    if random.random() < 0.9:  # else the faults meet the submit itself
        fleet.reach(1)
    if random.random() < 0.5:
        world.loss, world.repeat, world.late = (random.random() * 0.1 for _ in range(3))
    if rivals:
        faults.make_rivals()
    faults.strike_later(random.randint(1, 7))
    world.run(40, lambda: not faults.left and not faults.open)
    faults.mend_all()

    require(world.run(patience, lambda: answers), "the submit got no answer")
    # It is refused if a second leader saw the first submit.
    require(answers[0] is None or fleet.state.committed, "the submit was refused")
    referee.check_ending(4, patience)


def unknown_devices(fleet):
    """By device, the rounds that closed while no running server had heard of it.

    That takes a restart of all servers, and of a broker that keeps nothing, while it is away.
    """
    rounds = {device.name: set() for device in fleet.devices}

    def note(process, topic, payload):
        if topic.endswith("/trigger/first"):
            known = {id for s in fleet.servers if s.alive for id in s.machine.roster.devices}
            for id in rounds.keys() - known:
                rounds[id].add(topic)

    fleet.world.observers.append(note)
    return rounds


def unequal_devices(seed, log, patience):
    """Devices up to 20 times slower have their share. One that faults keep from it is named."""
    fleet = Fleet(servers=2 + seed % 2, coordinators=2, devices=6, seed=seed)
    referee, world, random = Referee(fleet, 6), fleet.world, fleet.world.random
    slowness, rounds = {"d3": 3, "d4": 10, "d5": 20}, 6
    fleet.seconds = lambda device, round: slowness.get(device, 1) * random.uniform(0.25, 0.35)
    faults, unknown = Faults(fleet, log), unknown_devices(fleet)
    fleet.start().submit(rounds, {"w": referee.initial}, min_devices=6)
    fleet.reach(1)
    if one_fault := random.random() < 0.5:
        victim = random.choice(fleet.servers + fleet.coordinators)
        how = random.choice([victim.kill, victim.freeze, victim.stop])
        world.after(random.uniform(0, 30), how)
        log(f"{how.__name__} {victim.name}")
    else:
        faults.strike_later(random.randint(2, 7))
        if random.random() < 0.5:
            world.after(random.uniform(0, 20), partial(faults.take_away, fleet.devices[-1]))
    world.run(50, lambda: fleet.state.phase == "finished")
    faults.mend_all()
    referee.check_ending(rounds, patience)
    named = {short.device for short in fleet.job.shares.short}
    for device in fleet.devices:
        missed = rounds - referee.times_counted(device.name)
        require(not (one_fault and missed), f"{device.name} lost its share to a daemon's death")
        seen = missed - len(unknown[device.name])
        require(seen < 2 or device.name in named, f"{device.name} missed {missed}, unnamed")
        require(missed or device.name not in named, f"{device.name} is named for nothing")


SCHEDULES = (
    one_death,
    partial(storm, rivals=True),
    storm,
    competing_proposals,
    storm,
    changing_voters,
    storm,
    releases_under_faults,
    personal_models,
    unequal_devices,
    three_jobs,
)


def play(seed, log=lambda text: None, patience=600):
    """Raises `Broken` if a promise does not hold. `patience` is the seconds to finish the job."""
    with suppress(FoundedTwice):
        SCHEDULES[seed % len(SCHEDULES)](seed, log, patience)
