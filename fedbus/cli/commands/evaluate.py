"""The command that scores a model on the fleet."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedbus.cli.commands.daemons import limit_threads
from fedbus.cli.commands.stats import PATIENCE, Timeout
from fedbus.cli.options import Embedded, Json, Trainer, option
from fedbus.cli.render.output import Output
from fedbus_core.errors import FedbusError

if TYPE_CHECKING:
    from fedbus.client.connection import ConnectionOptions


def evaluate(
    connect: Callable[..., "ConnectionOptions"],
    job_file: Annotated[
        Path | None,
        typer.Argument(
            metavar="[FILE]",
            help="A trained MODEL.onnx, with --data. Or a JOB.toml, for the model it starts from.",
        ),
    ] = None,
    job: Annotated[
        str | None, option("--job", "JOB", "Or score the model of a job from `fedbus jobs`.")
    ] = None,
    data: Annotated[
        Path | None,
        option("--data", "FOLDER", "Score on this machine, with a device for each entry."),
    ] = None,
    trainer: Trainer = None,
    timeout: Timeout = PATIENCE,
    embedded: Embedded = False,
    json: Json = False,
    log_level: str | None = None,
) -> None:
    """Score a model on the devices' held-out data.

    It trains nothing and releases nothing, and runs between two rounds of the active jobs.
    """
    if (job_file is None) == (job is None):
        raise FedbusError("Name one model: give a file, or --job with a job of the fleet.")
    exported = job_file if job_file and job_file.suffix.lower() == ".onnx" else None
    if exported and (trainer or not data):
        raise FedbusError(
            f"{exported} is scored on this machine, by the built-in trainer. Give --data and no "
            "--trainer, or give a job file that names it as [model] file."
        )
    output = Output(json)
    limit_threads(1)
    from fedbus.cli.render.progress import fleet_with_progress
    from fedbus.cli.render.scores import score_lines

    connection = connect(local=bool(data and job_file))
    fleet = fleet_with_progress(connection, output, timeout)
    if data is None:
        scores = fleet.evaluate(job_file, job=job)
    elif exported:
        from fedbus.runner.evaluation import evaluate_exported

        paths = exported.expanduser(), data.expanduser()
        scores = evaluate_exported(*paths, connection, embedded=embedded, log_level=log_level)
    else:
        from fedbus.client.connection import ConnectionOptions
        from fedbus.runner.evaluation import evaluate_locally, model_in

        data = data.expanduser()
        scores = evaluate_locally(
            *(model_in(job_file, data) if job_file else fleet.model(job)),
            data,
            connection if job_file else ConnectionOptions(),  # else it is that of the job's fleet
            trainer=trainer,
            embedded=embedded,
            log_level=log_level,
        )
    lines = [*score_lines(scores)]
    if job_file and not exported:
        trained = "`fedbus evaluate OUT/model.onnx --data ...`" if data else "--job"
        lines += [
            "",
            f"This is the model that {job_file} starts from. For its result, use {trained}.",
        ]
    output.result(scores, *lines)
