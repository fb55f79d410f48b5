"""One seed's fleet and faults. Faults strike at steps of the protocol, where they do most harm."""

from contextlib import suppress
from functools import partial

from tests.simulation.fleet import Fleet
from tests.simulation.referee import FoundedTwice, Referee, require

MOMENTS = (
    "/request/",
    "/update/",
    "/first",
    "/aggregate/",
    "/merged/",
    "/report/",
    "/second",
    "/state",
)


def play(seed, log=lambda text: None, patience=600):
    """Raises `Broken` if a promise does not hold."""
    if seed % 5 == 0:
        one_death(seed, log)
    else:
        with suppress(FoundedTwice):
            storm(seed, log, patience, rivals=seed % 5 == 1)


def one_death(seed, log):
    """One server or coordinator goes for good. No round and no device's work is lost."""
    fleet = Fleet(servers=2 + seed // 5 % 3, coordinators=2, devices=5, seed=seed)
    referee, random = Referee(fleet, 5), fleet.world.random
    fleet.seconds = lambda device, round: random.random() * 0.2
    fleet.start().submit(3, {"w": referee.initial}, min_devices=5)
    fleet.reach(1)
    victim = random.choice(fleet.servers + fleet.coordinators)
    how = random.choice([victim.kill, victim.kill, victim.freeze, victim.stop])
    Moments(fleet).after(random.choice(MOMENTS), random.randint(1, 3), how)
    log(f"{how.__name__} {victim.name}")
    finished = fleet.world.run(60, lambda: fleet.state.phase == "finished")
    require(finished, f"the job did not finish; waiting for {fleet.state.waiting}")
    victim.kill()
    fleet.finish()
    history = referee.check_history()
    require([line["updates"] for line in history] == [5, 5, 5], "a device's work was lost")
    referee.check_nobody_trained_twice()


def storm(seed, log, patience, *, rivals):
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

    def done():
        if answers and answers.pop():  # refused, as when a second leader saw the first submit
            require(fleet.state.committed, "the submit was refused")
        return fleet.state.phase == "finished" and fleet.state.settled

    require(world.run(patience, done), f"the job did not finish; waiting for {fleet.state.waiting}")

    def at_rest():
        if not all(process.alive for process in world.processes.values()):
            return False
        agents = [device.machine.installer.release for device in fleet.devices]
        servers = [server.machine.replica.has(fleet.state.committed) for server in fleet.servers]
        return all(servers) and all(r and r.weights == fleet.job.weights for r in agents)

    require(world.run(patience, at_rest), "not every server and device got the final model")
    history = referee.check_history()
    committed = sum(line["outcome"] == "committed" for line in history)
    require(committed == 4 or "budget" in fleet.job.notice, "wrong number of rounds")
    referee.check_nobody_trained_twice()
    referee.check_copies()


class Moments:
    def __init__(self, fleet):
        self._world, self._waiting = fleet.world, []
        self.sender = None  # of the message that set off the last action
        fleet.world.observers.append(self._observe)

    def after(self, moment, count, action):
        """Act just after the count-th such message from now."""
        self._waiting.append([moment, count, action])

    def _observe(self, process, topic, payload):
        for entry in [entry for entry in self._waiting if entry[0] in topic]:
            entry[1] -= 1
            if not entry[1]:
                self._waiting.remove(entry)
                self.sender = process
                random = self._world.random
                self._world.after(random.choice([0, 0.012]) * random.random(), entry[2])


class Faults:
    def __init__(self, fleet, log):
        self.left, self.open = 0, 0
        self._fleet, self._world, self._random = fleet, fleet.world, fleet.world.random
        self._moments = Moments(fleet)
        self._log = lambda text: log(f"{fleet.world.now:9.4f} {text}")
        self._over = False
        self._daemons = fleet.servers + fleet.coordinators

    def strike_later(self, count):
        self.left, struck = count, []

        def once():
            if not struck and not self._over:
                struck.append(True)
                self._strike()
                self.left -= 1
                if self.left:
                    self.strike_later(self.left)

        self._moments.after(self._random.choice(MOMENTS), self._random.randint(1, 4), once)
        self._world.after(self._random.uniform(1, 7), once)

    def make_rivals(self):
        fleet, world, quick = self._fleet, self._world, self._fleet.seconds
        leaders = fleet.coordinators or fleet.servers
        if self._random.random() < 0.5:
            self._log("the coordinators are deaf to each other")
            world.filters.append(
                lambda p, topic, _: p not in leaders or not topic.endswith("/state")
            )
        else:
            away = [leaders[-1], *fleet.servers[1::2], *fleet.devices[::2]]
            self._log(f"split off {[process.name for process in away]}")
            self._move(away, 1)
        begin = world.now + 5.2  # when the standby has taken over
        fleet.seconds = lambda *which: quick(*which) + max(0, begin - world.now)
        world.run(4.9)
        self._undo("rivals", self._reunite)

    def _reunite(self):
        self._world.filters.clear()
        self._move(self._world.processes.values(), 0)

    def mend_all(self):
        world, self._over = self._world, True
        self._log("all is mended")
        world.loss = world.repeat = world.late = 0
        world.start_broker()
        self._reunite()
        for process in world.processes.values():
            process.disk.full, process.disk.fuse = False, None
            process.thaw()
        self._revive()

    def _revive(self):
        for process in self._world.processes.values():
            process.start()
        self._world.after(1, self._revive)

    def _undo(self, what, action):
        def undo():
            self.open -= 1
            if not self._over:
                self._log(f"undo: {what}")
                action()

        self._log(what)
        self.open += 1
        self._world.after(
            self._random.choice([0.05, 0.5, 2, 6, 8]) * self._random.uniform(0.8, 1.3), undo
        )

    def _strike(self):
        random, world = self._random, self._world
        everyone = self._daemons + self._fleet.devices
        sender = self._moments.sender
        target = random.choice([*self._daemons, *self._daemons, random.choice(everyone)])
        if sender in self._daemons and random.random() < 0.4:
            target = sender
        kind = random.choice(
            [
                "kill",
                "kill",
                "vanish",
                "crash",
                "crash",
                "freeze",
                "freeze",
                "stop",
                "cut",
                "full",
                "split",
                "split",
                "deaf",
                "broker",
                "blackout",
            ]
        )
        what = f"{kind} {target.name}"
        if kind in ("kill", "vanish"):
            target.kill(will=kind == "kill")
            self._undo(what, target.start)
        elif kind == "crash":
            target.disk.fuse = random.randint(0, 3)
            self._undo(what, target.start)
        elif kind == "freeze":
            target.freeze()
            self._undo(what, target.thaw)
        elif kind == "stop":
            target.stop()
            self._undo(what, target.start)
        elif kind == "cut":
            self._log(what)
            target.cut()
        elif kind == "full":
            target.disk.full = True
            self._undo(what, partial(setattr, target.disk, "full", False))
        elif kind == "split":
            away = [p for p in everyone if p is target or random.random() < 0.35]
            self._move(away, 1)
            self._undo(f"split off {[p.name for p in away]}", partial(self._move, away, 0))
        elif kind == "deaf":
            moment, deaf = random.choice(MOMENTS), [target]
            world.filters.append(lambda p, topic, _: p not in deaf or moment not in topic)
            self._undo(f"{what} to {moment}", deaf.clear)
        elif kind == "broker":
            world.stop_broker(forget=random.random() < 0.5)
            self._undo("broker down", world.start_broker)
        else:
            for process in self._daemons:
                process.kill(will=False)
                self._undo(f"blackout {process.name}", process.start)

    @staticmethod
    def _move(processes, side):
        for process in processes:
            process.side = side
