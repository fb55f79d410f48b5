"""Runs state machines (`fedbus_core.machine.machine`) on one MQTT connection, in any role."""

import asyncio
import math
import signal
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any

import structlog
from paho.mqtt.matcher import MQTTMatcher

from fedbus_broker.mqtt.address import Broker
from fedbus_broker.mqtt.connection import Connection
from fedbus_broker.mqtt.reconnect import Reconnector
from fedbus_broker.shell.process_tuning import prepare_process
from fedbus_broker.shell.throttle import Throttle
from fedbus_broker.shell.workers import Lane, Workers
from fedbus_core.machine.machine import Machine, Publish, Subscribe, Work

log = structlog.get_logger()

STOP_SECONDS = 5.0  # for each machine


class Shell:
    """Feeds messages, timers and work results to state machines, and carries out their effects.

    Call its methods only on the event loop's thread. A machine that has stopped gets no events.
    """

    def __init__(
        self,
        machines: Sequence[Machine],
        broker: Broker,
        *,
        client_id: str,
        workers: Workers | None = None,
        patience: float | None = None,
        throttle: Throttle | None = None,
    ) -> None:
        """With `patience`, `run` gives up after that many seconds without a connection."""
        self._machines = list(machines)  # those that have not stopped
        self._first = machines[0]
        self._workers = workers or Workers()
        self._lanes: dict[tuple[Machine, str], Lane] = {}
        self._reconnector = Reconnector(broker, client_id, self, self._will, patience)
        self._connection: Connection | None = None
        self._throttle = throttle
        self._routes = _Routes() if len(machines) > 1 else None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self._started = False
        self._stopping: Machine | None = None
        self._stop_timer: asyncio.TimerHandle | None = None
        self._over = asyncio.Event()
        self._error: BaseException | None = None

    async def run(self) -> None:
        """Returns when every machine has stopped.

        If a machine raises, the connection is dropped, so that the broker publishes the will, and
        the exception is raised here.
        """
        self._start()
        connecting = asyncio.create_task(self._keep_connected())
        try:
            await self._over.wait()
            connecting.cancel()
            if self._error:
                raise self._error
            if self._connection:
                if self._throttle:
                    self._throttle.flush()
                await self._connection.close()
        finally:
            connecting.cancel()
            self._finish()
            if self._connection:
                self._connection.abort()

    @property
    def why_unconnected(self) -> str:
        return self._reconnector.cause

    def stop(self) -> None:
        """Stop the machines one after another, in their order."""
        self._start()
        if not self._stopping:
            self._stop_next()

    def start_over(self) -> None:
        """Have the machines begin as on a new connection, once the present event is over."""

        def again() -> None:
            if connection := self._connection:
                self.disconnected()
                self.connected(connection)

        asyncio.get_running_loop().call_soon(again)

    def call(self, machine: Machine, event: Callable[..., object], *arguments: Any) -> None:
        """Hand `machine` an event: set its time, call `event`, and carry out the effects."""
        if not self._started:
            self._start()
        if machine not in self._machines:
            return
        machine.now = monotonic()
        if throttle := self._throttle:
            machine.most_messages, machine.is_held_up = throttle.messages, throttle.holds_up
        try:
            event(*arguments)
            if machine.effects:
                self._carry_out(machine)
        except Exception as error:
            self._finish(error)
            return
        if machine.stopped:
            self._retire(machine)
        elif machine.deadline < self._timer_at:
            self._arm(machine.deadline)

    # What the connection reports

    def connected(self, connection: Connection) -> None:
        self._connection = connection
        if self._throttle:
            self._throttle.use(connection)
        if not self._machines:  # `run` ended while the connection was being made
            connection.abort()
        for machine in self._machines:
            self.call(machine, machine.on_connect)

    def received(self, topic: str, payload: bytes, retained: bool) -> None:
        machines = self._machines
        if self._throttle:
            self._throttle.received(topic, len(payload))
        if self._routes:
            wanting = self._routes.match(topic)
            machines = [machine for machine in machines if machine in wanting]
        for machine in machines:
            self.call(machine, machine.on_message, topic, payload, retained)

    def disconnected(self) -> None:
        self._connection = None
        if self._throttle:
            self._throttle.use(None)
        if self._routes:
            self._routes = _Routes()
        for machine in self._machines:
            self.call(machine, machine.on_disconnect)

    def _start(self) -> None:
        if not self._started:
            self._started = True
            for machine in self._machines:
                self.call(machine, machine.on_start)

    async def _keep_connected(self) -> None:
        try:
            if self._machines:
                await self._reconnector.run()
        except Exception as error:
            self._finish(error)

    def _will(self) -> Publish | None:
        wills: dict[Machine, Publish | None] = {}
        for machine in self._machines:
            self.call(machine, lambda asked: wills.update({asked: asked.will()}), machine)
        return wills.get(self._first)

    def _carry_out(self, machine: Machine) -> None:
        effects = machine.effects.copy()
        machine.effects.clear()
        connection, routes = self._connection, self._routes
        for effect in effects:
            if isinstance(effect, Work):
                self._workers.submit(self._lane(machine, effect.lane), effect)
            elif connection is None:
                continue
            elif isinstance(effect, Publish) and self._throttle:
                self._throttle.publish(effect)
            elif isinstance(effect, Publish):
                connection.publish(effect.topic, effect.payload, effect.retain)
            elif isinstance(effect, Subscribe):
                # Even if another machine holds the filter: this one needs the retained messages.
                connection.subscribe(effect.filter)
                if routes:
                    routes.add(effect.filter, machine)
            elif not routes or routes.remove(effect.filter, machine):
                connection.unsubscribe(effect.filter)

    def _arm(self, deadline: float) -> None:
        """Sets the timer. It only moves earlier: a postponed deadline costs one idle wake-up."""
        if self._timer:
            self._timer.cancel()
        self._timer_at = deadline
        delay = max(0.0, deadline - monotonic())
        self._timer = asyncio.get_running_loop().call_later(delay, self._on_timer)

    def _on_timer(self) -> None:
        self._timer, self._timer_at = None, math.inf
        for machine in self._machines:
            if machine.deadline <= monotonic():
                self.call(machine, machine.on_timer)
            elif machine.deadline < self._timer_at:
                self._arm(machine.deadline)

    def _stop_next(self) -> None:
        if self._stop_timer:
            self._stop_timer.cancel()
        if self._machines:
            machine = self._stopping = self._machines[0]
            loop = asyncio.get_running_loop()
            self._stop_timer = loop.call_later(STOP_SECONDS, self._abandon, machine)
            self.call(machine, machine.on_stop)

    def _abandon(self, machine: Machine) -> None:
        log.warning("did not stop in time", role=type(machine).__name__)
        self._retire(machine)

    def _lane(self, machine: Machine, name: str) -> Lane:
        if (lane := self._lanes.get((machine, name))) is None:
            lane = self._lanes[machine, name] = Lane(partial(self.call, machine))
        return lane

    def _retire(self, machine: Machine) -> None:
        for (owner, _), lane in self._lanes.items():
            lane.closed |= owner is machine
        # A new list, since a caller may be going through the old one.
        self._machines = [other for other in self._machines if other is not machine]
        if not self._machines:
            self._finish()
        elif machine is self._stopping:
            self._stop_next()

    def _finish(self, error: BaseException | None = None) -> None:
        self._error = self._error or error
        self._machines = []
        for lane in self._lanes.values():
            lane.closed = True
        for timer in (self._timer, self._stop_timer):
            if timer:
                timer.cancel()
        self._over.set()


class _Routes:
    """Which machines hold which filters, where several share a connection."""

    def __init__(self) -> None:
        self._holders: dict[str, set[Machine]] = {}
        self._tree: Any = MQTTMatcher()  # type: ignore[no-untyped-call]

    def add(self, filter: str, machine: Machine) -> None:
        self._tree[filter] = holders = self._holders.setdefault(filter, set())
        holders.add(machine)

    def remove(self, filter: str, machine: Machine) -> bool:
        """True if that was the filter's last holder."""
        holders = self._holders.get(filter, set())
        if holders != {machine}:
            holders.discard(machine)
            return False
        del self._holders[filter], self._tree[filter]
        return True

    def match(self, topic: str) -> set[Machine]:
        return set().union(*self._tree.iter_match(topic))


def run_daemon(*shells: Shell) -> None:
    """Run shells as the main job of this process. SIGTERM and SIGINT stop them cleanly."""
    prepare_process()

    def stop() -> None:
        for shell in shells:
            shell.stop()

    async def main() -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop)
        await asyncio.gather(*(shell.run() for shell in shells))

    asyncio.run(main())
