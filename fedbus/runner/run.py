"""The whole system on one machine, over a real broker."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from fedbus.client.callbacks import Watcher
from fedbus.client.connection import ConnectionOptions
from fedbus.daemon.evaluator import Evaluator
from fedbus.job.file import job_and_folder
from fedbus.job.submission import prepare, with_model_classes
from fedbus.runner.job_from_data import complete_job, with_target_spread
from fedbus.runner.local_fleet import local_fleet
from fedbus.runner.loop import run_on_own_loop
from fedbus.runner.partition.devices import (
    DEFAULT_DEVICES,
    check_device_count,
    device_data,
    numbered_devices,
    passed_over,
)
from fedbus.runner.partition.record import SplitRecord, digest_of
from fedbus.runner.results import RunResult, conclude, making_room, output_paths, report_failure
from fedbus.runner.session import Session
from fedbus.runner.trainers import NEEDS_OWN_TRAINER, Evaluate, Train, Trainers
from fedbus.runner.watchdog import check_devices
from fedbus_core import limits
from fedbus_core.blob import Buffer
from fedbus_core.brief import Brief
from fedbus_core.errors import FedbusError
from fedbus_core.metrics.scored import Scored
from fedbus_core.onnx.usage import SPLIT
from fedbus_core.settings.job import Job

Place = str | PathLike[str]


def run(
    job: Place | Mapping[str, Any],
    *,
    data: Place | None = None,
    devices: int | None = None,
    split: str = "iid",
    test: Place | None = None,
    servers: int = 1,
    trainer: Place | Train | None = None,
    evaluate: Evaluate | None = None,
    broker: str | None = None,
    out: Place | None = None,
    embedded: bool = False,
    log_level: str | None = None,
    watcher: Watcher | None = None,
    **connection: Any,
) -> RunResult:
    """Train a job on this machine, as `fedbus run` does, and return its result.

    `job` is a job file, or a mapping with its tables and keys. `trainer` is "FILE.py:NAME", or a
    function or a Flower `client_fn`, which is called for one device at a time. A function may have
    an `evaluate` beside it.
    `connection` takes the shared options, such as `fleet`, `user` and `ca`. Nothing is printed
    without `log_level` or `watcher`, and nothing is written without `out`.
    """
    if connection.pop("kit", None):
        raise FedbusError("A run makes its own fleet. Leave out --kit, or use `fedbus submit`.")
    options, watcher = ConnectionOptions(broker, **connection), watcher or Watcher()
    settings, folder = job_and_folder(job)
    settings = settings.model_copy(update={"repeat": None})  # that is for a fleet that stays
    data, test, out = (None if p is None else Path(p).expanduser() for p in (data, test, out))
    trainers = Trainers(trainer, evaluate)
    _check_options(trainers, settings, data, split, devices, servers)
    evaluator = Evaluator(test, trainers.custom()) if test else None
    model_file = None if settings.trees else folder / Path(settings.model.file).expanduser()
    paths = output_paths(out, settings, (model_file, data, test)) if out else {}

    with local_fleet(
        options,
        secure=bool(settings.secure),
        servers=servers,
        server_options=_server_options(settings, test, trainers),
        embedded=embedded,
        log_level=log_level,
    ) as fleet:
        # Meanwhile the daemons are starting.
        shares: Mapping[str, Path | None] = dict.fromkeys(
            numbered_devices(devices or DEFAULT_DEVICES)
        )
        metadata = {}
        if data:
            settings = complete_job(with_model_classes(settings, folder), data)
            shares = device_data(
                data.absolute(),
                devices=devices,
                split=split,
                job=settings,
                scratch=fleet.scratch / "data",
            )
            settings = with_target_spread(settings, shares.values())
            if data.is_file():
                digest = digest_of(fleet.scratch / "data")
                record = SplitRecord(
                    split=split, devices=devices, seed=settings.seed, digest=digest
                )
                metadata[SPLIT] = record.model_dump_json()
        check_devices(settings, len(shares))
        submission = prepare(settings, folder)
        if evaluator:
            evaluator(submission.brief, submission.weights)
        local_evaluator = (
            _in_turn(evaluator, trainers) if evaluator and trainers.is_function else None
        )
        agents = fleet.devices(shares, trainers)
        plan = submission.brief.plan
        notes = passed_over(data, settings, plan.example) if data and plan else []
        if settings.secure:
            notes.append(
                "Updates are masked as in a fleet, but all key holders are on this machine."
            )
        about = "\n".join([submission.describe(), *notes])
        watcher.start(len(shares), servers, len(fleet.daemons.coordinators), fleet.place, about)
        session = Session(fleet, agents, submission, watcher, local_evaluator)
        try:
            model, account = run_on_own_loop(session.run())
        except FedbusError as error:
            if session.account and paths:
                with suppress(FedbusError):  # as on a full disk. The run's own error says more.
                    watcher.note(f"Wrote {report_failure(session.account, error, paths)}.")
            raise
        with making_room(paths) as earlier:
            result = conclude(submission.brief, model, account, paths, metadata)
        if earlier:
            watcher.note(f"Moved the earlier run's results to {earlier}.")
        return result


def _check_options(
    trainers: Trainers,
    job: Job,
    data: Path | None,
    split: str,
    devices: int | None,
    servers: int,
) -> None:
    if trainers.is_custom and job.trees:
        raise FedbusError("Devices grow [trees] by themselves. Leave out --trainer.")
    if not trainers.is_custom and not job.gives_onnx:
        raise FedbusError(NEEDS_OWN_TRAINER)
    if not data and (not trainers.is_custom or split != "iid"):
        raise FedbusError(
            "There is no data. Give --data a file to split, or a folder with an entry for each "
            "device."
        )
    check_device_count(devices)
    if not 1 <= servers <= limits.SERVERS:
        raise FedbusError(f"--servers is {servers}. Give 1 to {limits.SERVERS}.")


def _server_options(job: Job, test: Path | None, trainers: Trainers) -> list[str]:
    if test and trainers.is_function:  # each model is fetched and scored here, at its own pace
        if job.stop and job.stop.metric.startswith("test_"):
            raise FedbusError(
                f"[stop] watches {job.stop.metric}, so the servers must load `evaluate`. "
                'Give the trainer as "FILE.py:NAME".'
            )
        return [f"--keep={job.rounds + 1}"]
    options = ["--keep=1"]
    if test:
        options += [f"--test={test}", *([f"--trainer={trainers.file}"] if trainers.file else [])]
    return options


def _in_turn(evaluator: Evaluator, trainers: Trainers) -> Callable[[Brief, Buffer], Scored]:
    """Wraps the evaluator so that it never runs at the same time as the user's trainer."""

    def score(brief: Brief, weights: Buffer) -> Scored:
        with trainers.turn:
            return evaluator.or_nothing(brief, weights)

    return score
