"""Processes and a broker in one thread, on a virtual clock, driving machines as the shell does."""

import heapq
import itertools
import math
from collections import defaultdict, deque
from functools import cache, partial
from random import Random

import structlog

from fedbus_core.machine.machine import Publish, Subscribe, Work
from tests.simulation.disk import Disk, Killed


def quiet():
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("critical"))


@cache
def matches(filter, topic):
    wanted, levels = filter.split("/"), topic.split("/")
    return len(wanted) == len(levels) and all(map(lambda w, v: w in ("+", v), wanted, levels))


class World:
    def __init__(self, seed=0):
        self.random = Random(seed)
        self.now = 0.0
        self.processes = {}
        self.observers = []  # called with (process, topic, payload) as a process publishes
        self.filters = []  # (receiver, topic, payload) -> False to lose that delivery
        self.loss = self.repeat = self.late = 0.0  # chances for each delivery
        self.packet_limit = math.inf
        self.broker_up = True
        self.retained = {}
        self._events = []
        self._order = itertools.count()

    def at(self, when, action):
        heapq.heappush(self._events, (when, next(self._order), action))

    def after(self, seconds, action):
        self.at(self.now + seconds, action)

    def run(self, seconds, until=lambda: False):
        """Returns whether the condition came true in time."""
        end = self.now + seconds
        while not until():
            if not self._events or self._events[0][0] > end:
                self.now = end
                return False
            self.now, _, action = heapq.heappop(self._events)
            action()
        return True

    def stop_broker(self, *, forget=False):
        self.broker_up = False
        if forget:
            self.retained.clear()
        for process in self.processes.values():
            process.cut(will=False)

    def start_broker(self):
        self.broker_up = True

    def publish(self, sender, message):
        if len(message.payload) > self.packet_limit:
            return
        if message.retain:
            self.retained[message.topic] = message.payload
        for process in self.processes.values():
            if process.link and (sender is None or process.side == sender.side):
                if process.link.wants(message.topic):
                    self._deliver(process, message.topic, message.payload)

    def _deliver(self, process, topic, payload):
        chance = self.random.random
        if chance() < self.loss or not all(f(process, topic, payload) for f in self.filters):
            return
        receive = partial(process.receive, process.link, topic, payload, False)
        if chance() < self.late:
            self.after(self.random.expovariate(1.0), receive)
        else:
            self.at(process.link.arrival(self, "down", len(payload)), receive)
        if chance() < self.repeat:
            self.after(self.random.expovariate(2.0), receive)


class Link:
    """One connection. It keeps order each way."""

    def __init__(self, will, rate, latency):
        self.will, self.rate, self.latency = will, rate, latency
        self.subscriptions = {}  # filter to machines
        self._free = {"up": 0.0, "down": 0.0}
        self._wanted = {}
        self.end = math.inf  # what is on its way when a link is cut may or may not arrive

    def arrival(self, world, way, size):
        latency = self.latency + 0.004 * world.random.random()
        self._free[way] = max(self._free[way], world.now + latency) + size / self.rate + 1e-6
        return self._free[way]

    def change(self, filter, machine, subscribe):
        holders = self.subscriptions.setdefault(filter, set())
        (holders.add if subscribe else holders.discard)(machine)
        self._wanted.clear()

    def wants(self, topic):
        if topic not in self._wanted:
            held = [ms for filter, ms in self.subscriptions.items() if matches(filter, topic)]
            self._wanted[topic] = set().union(*held)
        return self._wanted[topic]


class Process:
    def __init__(self, world, name, build):
        """`build(disk, random)` makes the machines of one life."""
        self.world, self.name, self.build = world, name, build
        self.disk = Disk()
        self.side = 0  # of a split network
        self.rate = math.inf  # bytes a second
        self.latency = 0.001  # seconds each way
        self.work_seconds = lambda work: 0.0005 + 0.005 * world.random.random()
        self.machines, self.link = [], None
        self.lives = 0
        self.received_bytes = 0
        self.plugged = True
        self._backlog = None  # events that wait, while it is frozen
        world.processes[name] = self

    @property
    def alive(self):
        return bool(self.machines)

    @property
    def frozen(self):
        return self._backlog is not None

    @property
    def machine(self):
        return self.machines[0]

    def start(self):
        if self.alive:
            return self
        self.lives += 1
        self.disk.fuse = self._backlog = None
        self._epoch = self.world.random.uniform(0, 1e5)  # no two clocks agree
        self._timers, self._stopping = {}, False
        self.machines = self.build(self.disk, Random(self.world.random.getrandbits(64)))
        self._lanes = defaultdict(deque)
        for machine in self.machines:
            self.call(machine, machine.on_start)
        self._later(0.01, self._connect)
        return self

    def kill(self, *, will=True):
        """Without its will, it has lost power."""
        self.machines = []
        if not will:
            self.disk.cut_power()
        self.cut(will=will)

    def stop(self):
        if self.alive and not self._stopping:
            self._stopping = True
            self._later(0, lambda: self.call(self.machine, self.machine.on_stop))

    def freeze(self):
        if self.alive and self._backlog is None:
            self._backlog = []

    def thaw(self):
        backlog, self._backlog = self._backlog or [], None
        # Timers fire before the socket is read, which is the worst order.
        for _, action in sorted(backlog, key=lambda entry: entry[0]):
            action()

    def cut(self, *, will=True):
        link, self.link = self.link, None
        if link is None:
            return
        link.end = self.world.now + 0.005 * self.world.random.random()
        if will and link.will:
            self.world.at(link.end + 0.001, partial(self._reach_broker, link.will))
        if self.alive:
            self._later(0, self._disconnected)

    def call(self, machine, event, *arguments):
        if machine not in self.machines:
            return
        machine.now = self.world.now + self._epoch
        event(*arguments)
        effects, machine.effects = machine.effects, []
        for effect in effects:
            if isinstance(effect, Publish):
                for observer in self.world.observers:
                    observer(self, effect.topic, effect.payload)
            self._carry_out(machine, effect)
        if machine.stopped:
            self.machines = [other for other in self.machines if other is not machine]
            if self.machines:
                self.call(self.machine, self.machine.on_stop)
            else:
                self.link = None
        elif machine.deadline < self._timers.get(machine, math.inf):
            self._timers[machine] = machine.deadline
            delay = max(0, machine.deadline - machine.now) + 1e-6
            self._later(delay, partial(self._on_timer, machine, machine.deadline))

    def receive(self, link, topic, payload, retained):
        if self._backlog is not None:
            self._backlog.append((1, partial(self.receive, link, topic, payload, retained)))
        elif link is self.link:
            self.received_bytes += len(payload)
            for machine in self.machines:
                if machine in link.wants(topic):
                    self.call(machine, machine.on_message, topic, payload, retained)

    def _later(self, seconds, action):
        self.world.after(seconds, partial(self._act, self.lives, action))

    def _act(self, life, action):
        if life != self.lives or not self.alive:
            return
        if self._backlog is None:
            action()
        else:
            self._backlog.append((0, partial(self._act, life, action)))

    def _on_timer(self, machine, deadline):
        if self._timers.get(machine) == deadline:
            del self._timers[machine]
            self.call(machine, machine.on_timer)

    def _connect(self):
        wills = [machine.will() for machine in self.machines]
        if not (self.world.broker_up and self.plugged):
            self._later(self.world.random.uniform(0.1, 2.0), self._connect)
            return
        self.link = Link(wills[0], self.rate, self.latency)
        for machine in self.machines:
            self.call(machine, machine.on_connect)

    def _disconnected(self):
        for machine in self.machines:
            self.call(machine, machine.on_disconnect)
        self._later(self.world.random.uniform(0.02, 0.3), self._connect)

    def _reach_broker(self, message):
        if self.world.broker_up:
            self.world.publish(self, message)

    def _carry_out(self, machine, effect):
        link, world = self.link, self.world
        if isinstance(effect, Work):
            (lane := self._lanes[machine, effect.lane]).append(effect)
            if len(lane) == 1:
                self._later(self.work_seconds(effect), partial(self._run_work, machine, lane))
        elif link is None:
            pass
        elif isinstance(effect, Publish):
            arrival = link.arrival(world, "up", len(effect.payload))
            world.at(arrival, partial(self._sent, link, effect))
        else:
            link.change(effect.filter, machine, isinstance(effect, Subscribe))
            stored = world.retained if isinstance(effect, Subscribe) else {}
            for topic, payload in stored.items():
                if matches(effect.filter, topic):
                    arrival = link.arrival(world, "down", len(payload))
                    world.at(arrival, partial(self.receive, link, topic, payload, True))

    def _sent(self, link, message):
        if self.world.now <= link.end:
            self._reach_broker(message)

    def _run_work(self, machine, lane):
        work = lane[0]
        try:
            outcome = work.done, work.run()
        except Killed:
            self.kill()
            return
        except Exception as error:
            outcome = work.failed, error
        # The result is an event of its own, so a crash can come between write and report.
        self._later(
            0.0005 * self.world.random.random(), partial(self._report, machine, lane, outcome)
        )

    def _report(self, machine, lane, outcome):
        lane.popleft()
        if lane:
            self._later(self.work_seconds(lane[0]), partial(self._run_work, machine, lane))
        self.call(machine, *outcome)
