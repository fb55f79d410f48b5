"""A fleet as Python sees it. The commands are thin over this, and print what it returns.

Each method imports what it needs, so that a command which only asks starts without numpy.
"""

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import fields
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import structlog

from fedbus.client.callbacks import Watcher
from fedbus.client.client import WAIT_SECONDS, Client
from fedbus.client.connection import ConnectionOptions
from fedbus.client.history import flat, read_history
from fedbus.client.jobs import all_jobs, find_job, focus
from fedbus.client.status import describe, describe_job, describe_with, read_status
from fedbus.daemon import logs
from fedbus.fleet.kit import Kit
from fedbus.runner.loop import run_on_own_loop
from fedbus_core.blob import Buffer
from fedbus_core.errors import FedbusError
from fedbus_core.protocol.control import Summary
from fedbus_core.protocol.operator import Verb
from fedbus_core.protocol.reasons import WaitCode, Waiting

if TYPE_CHECKING:
    from fedbus.init.scaffold import TemplateName
    from fedbus_core.brief import Brief  # which loads numpy

BROKER_SECONDS = 5.0  # for a broker that is started together with a submit

T = TypeVar("T")
Place = str | PathLike[str]
Row = dict[str, Any]


def connect(
    broker: str | None = None,
    *,
    kit: Place | None = None,
    timeout: float = WAIT_SECONDS,
    **options: Any,
) -> "Fleet":
    """The fleet on this broker, or that of this kit. `options` are the commands' shared ones.

    It raises `FedbusError` if the broker does not answer. Each call then waits up to `timeout`
    seconds for a leader and servers.
    """
    known = [field.name for field in fields(ConnectionOptions)]
    if unknown := [name for name in options if name not in known]:
        raise FedbusError(f"`connect` has no option {unknown[0]!r}. It has {', '.join(known)}.")
    connection = ConnectionOptions(broker, kit=Kit.read(kit) if kit else None, **options)
    fleet = Fleet(connection, timeout=timeout)
    fleet._call(lambda client: client.look(0))
    return fleet


class Fleet:
    """Returns plain dicts and lists, and raises `FedbusError`. It works inside an event loop too.

    `job` is an id or a name. It may be left out unless several jobs are active.
    """

    def __init__(
        self,
        connection: ConnectionOptions,
        watcher: Watcher | None = None,
        timeout: float = WAIT_SECONDS,
    ) -> None:
        self._connection, self._watcher, self._timeout = connection, watcher or Watcher(), timeout

    def __repr__(self) -> str:
        return f"<Fleet {self._connection.fleet_name!r} at {self._connection.endpoint}>"

    def status(self, job: str | None = None) -> Row:
        async def read(client: Client) -> Row:
            await focus(client, job)
            return await read_status(client)

        return self._call(read)

    def jobs(self, on_job: Callable[[Row], None] = lambda _: None) -> list[Row]:
        """The newest first. `on_job` gets each, even if an older one cannot be fetched."""

        async def read(client: Client) -> list[Row]:
            rows = []
            async for job in all_jobs(client):
                rows.append(describe_job(job))
                on_job(rows[-1])
            return rows

        return self._call(read)

    def devices(self, job: str | None = None) -> list[Row]:
        """Each with its `scores` of that job's model, or else from the newest scoring."""
        from fedbus.client.device_scores import with_scores
        from fedbus.client.devices import read_devices

        async def read(client: Client) -> list[Row]:
            return await with_scores(client, await read_devices(client), job)

        return self._call(read)

    def stats(
        self,
        count: str | Sequence[str] = (),
        *,
        tags: str | Sequence[str] = (),
        plain: bool = False,
        **data: Any,
    ) -> Row:
        """What the devices hold. `data` are keys of [data] for reading files, such as `missing`."""
        from fedbus.client.statistics import statistics

        ask = partial(
            statistics, count=_several(count), tags=_several(tags), plain=plain, data=data
        )
        return self._call_to_submit(partial(ask, patience=self._timeout))

    def init(
        self,
        folder: Place,
        template: "TemplateName" = "onnx",
        *,
        tags: str | Sequence[str] = (),
        plain: bool = False,
        **options: Any,
    ) -> str:
        """As `fedbus init --from-fleet` with these options. Returns what that prints."""
        from fedbus.init.from_fleet import init_from_fleet
        from fedbus.init.options import options_from

        write = partial(
            init_from_fleet,
            folder=Path(folder),
            options=options_from(options),
            template=template,
            tags=_several(tags),
            plain=plain,
            patience=self._timeout,
        )
        return self._call_to_submit(write)

    def evaluate(
        self, job_file: Place | Mapping[str, Any] | None = None, *, job: str | None = None
    ) -> Row:
        """Scores the model of a job file, or else that of the fleet's `job`, on the devices."""
        from fedbus.client.evaluation import evaluate
        from fedbus.job.file import job_and_folder
        from fedbus.job.submission import prepare

        if job_file is None:
            brief, weights = self.model(job)
        elif job is None:
            submission = prepare(*job_and_folder(job_file), to_train=False)
            brief, weights = submission.brief, submission.weights
        else:
            raise FedbusError("Name one model: that of a job file, or that of a job of the fleet.")
        return self._call(lambda client: evaluate(client, brief, weights, patience=self._timeout))

    def model(self, job: str | None = None) -> tuple["Brief", Buffer]:
        """The job's newest model as typed values: its brief, and its packed weights."""
        from fedbus.client.evaluation import model_of

        return self._call(lambda client: model_of(client, job))

    def history(self, job: str | None = None) -> list[Row]:
        """A row for each round, with the columns of `fedbus history --csv`."""
        return [flat(line) for line in self.summaries(job)]

    def summaries(self, job: str | None = None) -> list[Summary]:
        """The same rounds as typed values."""

        async def read(client: Client) -> list[Summary]:
            return await read_history(client, await find_job(client, job))

        return self._call(read)

    def submit(
        self, job: Place | Mapping[str, Any], *, wait: bool = False, start_from: str | None = None
    ) -> Row:
        """`job` is a job file, or a mapping with its tables. With `wait`, as `wait` returns."""
        from fedbus.client.submitting import submit_job
        from fedbus.job.file import job_and_folder
        from fedbus.job.submission import prepare

        submission = prepare(*job_and_folder(job))
        submitted = self._call_to_submit(
            lambda client: submit_job(client, submission, start_from, self._watcher)
        )
        return submitted | self.wait(submitted["job"]) if wait else submitted

    def wait(self, job: str | None = None) -> Row:
        """How the job ends. It waits through any outage, and leaves the job running on Ctrl-C."""
        from fedbus.client.submitting import follow_job

        return self._call(lambda client: follow_job(client, job, self._watcher), None, math.inf)

    def export(self, file: Place, job: str | None = None, round: int | None = None) -> Row:
        """Saves a model as .onnx, .npz or .safetensors."""
        from fedbus.client.models import export_model

        return self._call(lambda client: export_model(client, Path(file), job, round))

    def release(
        self,
        job: str | None = None,
        round: int | None = None,
        tags: str | Sequence[str] = (),
        share: float = 1,
    ) -> Row:
        """Hands a model to the devices, and compares nothing."""
        from fedbus.client.releases import check_release, release_model

        wanted = check_release(_several(tags), share)
        found, model = self._call(lambda client: release_model(client, job, round, wanted, share))
        known = model.model_dump(mode="json", include={"model", "job", "round", "tags", "share"})
        return known | {"name": found.name, "digest": model.weights.digest}

    def releases(self) -> list[Row]:
        from fedbus.client.releases import read_releases

        return self._call(read_releases)

    def audit(self) -> list[Row]:
        """A row for each command that the fleet has carried out, the oldest first."""
        from fedbus.client.audit import read_audit

        return self._call(read_audit)

    def pause(self, job: str | None = None) -> Row:
        return self._steer("pause", job)

    def resume(self, job: str | None = None) -> Row:
        return self._steer("resume", job)

    def stop(self, job: str | None = None) -> Row:
        return self._steer("stop", job)

    def extend(self, rounds: int, job: str | None = None) -> Row:
        if rounds < 1:
            raise FedbusError(f"A job cannot be extended by {rounds} rounds. Give 1 or more.")
        return self._steer("extend", job, rounds=rounds)

    def recover(self) -> Row:
        return describe(self._call(lambda client: client.command("recover")))

    def _steer(self, verb: Verb, wanted: str | None, **content: int) -> Row:
        """Returns the status, with the details of that job."""

        async def give(client: Client) -> Row:
            job = await find_job(client, wanted)
            state = await client.command(verb, job=job.id, **content)
            return describe_with(state, job.stopped())  # a query leaves the record at once

        return self._call(give)

    def _on_look(self, waiting: Waiting | None) -> None:
        """A fleet without a job waits for one, but no call of this client does."""
        self._watcher.waiting(None if waiting and waiting.code == WaitCode.JOB else waiting)

    def _call_to_submit(self, action: Callable[[Client], Awaitable[T]]) -> T:
        return self._call(action, patience=min(self._timeout, BROKER_SECONDS))

    def _call(
        self,
        action: Callable[[Client], Awaitable[T]],
        patience: float | None = 0,
        timeout: float | None = None,
    ) -> T:
        async def call() -> T:
            seconds = timeout or self._timeout
            async with Client(
                self._connection, patience=patience, timeout=seconds, on_look=self._on_look
            ) as client:
                return await action(client)

        # A script's standard output is its own, unless it has set up logs itself.
        with nullcontext() if structlog.is_configured() else logs.for_a_while(None):
            return run_on_own_loop(call())


def _several(names: str | Sequence[str]) -> Sequence[str]:
    """A name may be a number, as those of pandas' columns often are."""
    return [str(names)] if isinstance(names, str | int) else [*map(str, names)]
