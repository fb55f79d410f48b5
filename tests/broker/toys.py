"""A machine that records its events, and ways to run it."""

import asyncio
import functools
import math
import time
from contextlib import asynccontextmanager, suppress

from fedbus_broker.mqtt.address import Broker
from fedbus_broker.shell.shell import Shell
from fedbus_core.machine.machine import Machine, Publish, Subscribe


class Toy(Machine):
    def __init__(self, *filters, will=None):
        super().__init__()
        self.filters = filters
        self.last_will = will
        self.events = []
        self.messages = []
        self.shell = None

    def do(self, *effects):
        self.shell.call(self, lambda: self.effects.extend(effects))

    async def sync(self):
        """Wait until the broker has acted on all that this machine has sent."""
        topic = f"sync/{id(self)}/{len(self.events)}"
        self.do(Subscribe(topic), Publish(topic, b""))
        await until(lambda: topic in self.events)

    def on_start(self):
        self.events.append("start")

    def will(self):
        self.events.append("will")
        return self.last_will

    def on_connect(self):
        self.events.append("connect")
        self.effects += [Subscribe(filter) for filter in self.filters]

    def on_disconnect(self):
        self.events.append("disconnect")

    def on_message(self, topic, payload, retained):
        if topic.startswith("sync/"):
            self.events.append(topic)
        else:
            self.messages.append((topic, payload, retained))

    def on_timer(self):
        self.events.append(("timer", self.now))
        self.deadline = math.inf

    def on_stop(self):
        self.events.append("stop")
        self.stopped = True


def in_loop(test):
    @functools.wraps(test)
    def run(*arguments, **keywords):
        asyncio.run(test(*arguments, **keywords))

    return run


async def until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.002)


def shell_for(url, *toys, client_id=None, patience=None, **options):
    broker = Broker.parse(url, **options)
    shell = Shell(toys, broker, client_id=client_id or f"toy-{id(toys[0])}", patience=patience)
    for toy in toys:
        toy.shell = shell
    return shell


@asynccontextmanager
async def running(url, *toys, connected=True, **options):
    """Gives the task that runs the shell. Leaving the block drops the connection."""
    task = asyncio.create_task(shell_for(url, *toys, **options).run())
    try:
        if connected:
            await until(lambda: "connect" in toys[0].events or task.done())
            assert not task.done(), task.exception()
            await toys[0].sync()
        yield task
    finally:
        if task.cancel():
            with suppress(asyncio.CancelledError):
                await task
