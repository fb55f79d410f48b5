"""A run from its submit to its final model, once everything has been started."""

import asyncio
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fedbus.client.callbacks import Watcher
from fedbus.client.client import Client
from fedbus.client.evaluation import read_scores
from fedbus.client.history import Follower, newest_metrics
from fedbus.client.status import confusions, status_of
from fedbus.job.submission import Submission
from fedbus.runner.devices import Devices
from fedbus.runner.local_fleet import LocalFleet
from fedbus.runner.results import Account
from fedbus.runner.watchdog import Watchdog, explain
from fedbus_core.blob import Blob, Buffer
from fedbus_core.errors import FedbusError
from fedbus_core.job_state import JobState
from fedbus_core.metrics.names import TEST
from fedbus_core.metrics.scored import Scored
from fedbus_core.protocol.control import Summary

if TYPE_CHECKING:
    from fedbus_fl_server.kinds.kind import Evaluate


@dataclass
class Session:
    """Submits a run's job, follows its rounds, and fetches its model."""

    fleet: LocalFleet
    devices: Devices
    submission: Submission
    watcher: Watcher
    evaluate: "Evaluate | None"  # a function of the caller's, which the servers cannot load
    account: Account | None = None  # from the submit on

    async def run(self) -> tuple[Buffer, Account]:
        """The final weights, and how they came about."""
        brief, weights = self.submission.brief, self.submission.weights
        watchdog = Watchdog(brief.job.round, self.fleet.daemons, self.devices.trainers)
        tags = brief.job.round.tags
        async with self.fleet.connect(self.devices, tags, watchdog, self.watcher) as client:
            id = await client.submit(brief, weights, len(self.devices.trainers))
            watchdog.started = True
            self.watcher.begin(client, brief.job.rounds)
            account = self.account = Account(status_of(client))
            try:
                job = await self._follow(client, id, watchdog, account.lines)
            finally:
                account.status = status_of(client)
            for notice in (*job.notices, *job.shares.describe()):
                self.watcher.note(notice)
            if job.held_back:
                self.watcher.note(f"A fleet would hold this model back: {job.held_back}.")
            model = await self._fetch(client, job.weights)
            scored = await self._test(model)
            if scored.tally:
                job = job.model_copy(update={"test_confusion": scored.tally.confusion(brief.job)})
            metrics = newest_metrics(job) | scored.metrics(brief.job, TEST)
            account.status = status_of(client) | {"metrics": metrics} | confusions(job)
            account.scores = await read_scores(client, job)
            return model, account

    async def _follow(
        self, client: Client, id: str, watchdog: Watchdog, lines: list[Summary]
    ) -> JobState:
        """Adds each round to `lines`, and returns the job once it has finished."""
        settings, size = self.submission.brief.job, len(self.submission.weights)
        follower, explained = Follower(client, id), set[str]()
        async for line in follower:
            if self.evaluate:
                model = await self._fetch(client, Blob(digest=line.digest, size=size))
                tested = (await self._test(model)).metrics(settings, TEST)
                line = line.model_copy(update={"metrics": line.metrics | tested})
            lines.append(line)
            self.watcher.line(line)
            watchdog.on_line(line)
            if line.outcome == "committed":
                self._explain_faults(line, explained)
        self.watcher.end()
        if follower.job.phase != "finished":
            raise FedbusError("The job was ended with `fedbus stop`.")
        return follower.job

    async def _test(self, model: Buffer) -> Scored:
        if self.evaluate is None:
            return Scored()
        return await asyncio.to_thread(self.evaluate, self.submission.brief, model)

    def _explain_faults(self, line: Summary, explained: set[str]) -> None:
        """Once for each kind. History has only the kind, since the text may quote data."""
        for device, fault in sorted(line.faults.items()):
            trainer = self.devices.trainers.get(device)
            if fault not in explained and trainer and (error := trainer.error):
                explained.add(fault)
                self.watcher.note(f"  device {device}: {explain(error)}")

    async def _fetch(self, client: Client, blob: Blob) -> Buffer:
        weights = await client.fetch(blob)
        if weights is None:
            raise FedbusError(
                "The run's servers have lost its model. Check the disk, and run again."
            )
        return weights
