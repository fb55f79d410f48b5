"""A run's devices: agents in this process, each on a connection of its own."""

import asyncio
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from fedbus.client.connection import ConnectionOptions
from fedbus.runner.caches import Copies, SharingCache
from fedbus.runner.trainers import Trainers
from fedbus_broker.shell.shell import Shell
from fedbus_broker.shell.workers import Workers
from fedbus_edge_client.agent import Agent

AT_ONCE = 50  # connection attempts; one that overflows the listen queue waits a second
BROKER_SECONDS = 10.0


class Devices:
    """Connects an agent for each device of a run, and stops them all when the block ends."""

    def __init__(
        self,
        connection: ConnectionOptions,
        data: Mapping[str, Path | None],
        trainers: Trainers,
        states: Path,
    ) -> None:
        self.trainers = trainers.for_devices(list(data), states)
        self._connection, self._data = connection, data
        self._workers = Workers(1 if trainers.is_function else None)
        self._shells: list[Shell] = []
        self._running: list[asyncio.Task[None]] = []
        self._failure: BaseException | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for shell in self._shells:
            shell.stop()
        await asyncio.gather(*self._running, return_exceptions=True)

    async def connect(self, tags: Sequence[str]) -> None:
        connecting: list[Agent] = []
        copies, addresses = Copies(), self._connection.endpoint.addresses
        on_loopback = all(address.loopback for address in addresses)
        for id, trainer in self.trainers.items():
            while len(connecting) >= AT_ONCE:
                await asyncio.sleep(0.001)
                self.check()
                connecting = [agent for agent in connecting if not agent.connected]
            topics, data = self._connection.topics, self._data[id]
            cache = SharingCache(copies, on_loopback=on_loopback)
            agent = Agent(
                id, topics, trainer, data=data, tags=tags, on_error=trainer.note_error, cache=cache
            )
            connecting.append(agent)
            self._shells.append(
                self._connection.shell(connecting[-1:], self._workers, BROKER_SECONDS)
            )
            self._running.append(asyncio.create_task(self._run(self._shells[-1])))

    def check(self) -> None:
        if self._failure:
            raise self._failure

    async def _run(self, shell: Shell) -> None:
        try:
            await shell.run()
        except Exception as error:
            self._failure = self._failure or error
