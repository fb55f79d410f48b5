"""The commands that need no fleet."""

from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedbus.cli.commands.daemons import limit_threads
from fedbus.cli.commands.stats import (
    PATIENCE,
    Columns,
    Decimal,
    Encoding,
    Files,
    Missing,
    Plain,
    Table,
    Tags,
    Timeout,
)
from fedbus.cli.commands.views import PORT, Dashboard, Port, page_of_run
from fedbus.cli.options import Embedded, JobFile, Json, Trainer, option, tag_names
from fedbus.cli.render.output import Output
from fedbus.cli.render.text import figures
from fedbus_core.errors import FedbusError

if TYPE_CHECKING:
    from fedbus.client.connection import ConnectionOptions

Out = Annotated[Path, option("--out", "DIR", "The folder for the results.")]
Text = str | None


class TemplateChoice(StrEnum):
    """The values of `fedbus init --template`."""

    onnx = "onnx"
    trees = "trees"
    torch = "torch"
    numpy = "numpy"


def demo(
    rounds: Annotated[int, option("--rounds", "N", "Rounds to train.", min=1, max=10_000)] = 30,
    out: Out = Path("fedbus-demo"),
    dashboard: Dashboard = False,
    port: Port = PORT,
    embedded: Embedded = False,
    json: Json = False,
    log_level: str | None = None,
) -> None:
    """Watch ten smartwatches learn from real data, on this machine."""
    limit_threads(1)
    from fedbus.cli.render.demo import show_demo

    output = Output(json)
    with page_of_run(output, dashboard, port) as board:
        show_demo(output, board, rounds, out.expanduser(), embedded, log_level)


def init(
    connect: Callable[[], "ConnectionOptions"],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where the files go.")],
    data: Annotated[Path | None, option("--data", "PATH", "A sample: a file or a folder.")] = None,
    from_fleet: Annotated[
        bool, option("--from-fleet", None, "Ask the fleet for statistics, in place of a sample.")
    ] = False,
    target: Annotated[Text, option("--target", "COLUMN", "The column to predict, or A,B.")] = None,
    template: Annotated[
        TemplateChoice,
        option("--template", None, "A network, boosted trees, or a trainer to edit."),
    ] = TemplateChoice.onnx,
    features: Annotated[Text, option("--features", "A,B", "Read only these columns.")] = None,
    exclude: Annotated[Text, option("--exclude", "A,B", "Leave these columns out.")] = None,
    files: Files = None,
    columns: Columns = None,
    missing: Missing = None,
    window: Annotated[int | None, option("--window", "N", "Rows in one example.", min=1)] = None,
    horizon: Annotated[
        int | None, option("--horizon", "N", "Forecast the target this many rows ahead.", min=1)
    ] = None,
    series: Annotated[Text, option("--series", "COLUMN", "It tells machines apart.")] = None,
    time: Annotated[Text, option("--time", "COLUMN", "The column of times, or DATE,TIME.")] = None,
    interval: Annotated[
        float | None, option("--interval", "SECONDS", "Make one row of each such time.")
    ] = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    table: Table = None,
    classes: Annotated[
        Text, option("--classes", "A,B", "The target's labels, if the fleet withholds some.")
    ] = None,
    tag: Tags = None,
    plain: Plain = False,
    timeout: Timeout = PATIENCE,
) -> None:
    """Write a job and a model for your data."""
    from fedbus.init import scaffold
    from fedbus.init.options import InitOptions

    options = InitOptions(
        target=target,
        features=features,
        exclude=exclude,
        files=tuple(files or ()),
        columns=columns,
        missing=tuple(missing or ()),
        window=window,
        horizon=horizon,
        series=series,
        time=time,
        interval=interval,
        decimal=decimal,
        encoding=encoding,
        table=table,
        classes=classes,
    )
    folder, sample, output = folder.expanduser(), data and data.expanduser(), Output(as_json=False)
    if from_fleet and data:
        raise FedbusError("--from-fleet takes the place of --data. Give one of them.")
    if from_fleet:
        from fedbus.cli.render.progress import fleet_with_progress

        fleet = fleet_with_progress(connect(), output, timeout)
        told = fleet.init(folder, template.value, tags=tag_names(tag), plain=plain, **vars(options))
    else:
        told = scaffold.init(folder, data=sample, options=options, template=template.value)
    output.say(*told.split("\n"))


def predict(
    model: Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="An exported model.")],
    data: Annotated[Path, option("--data", "PATH", "A file or a folder.")],
    stride: Annotated[
        int | None, option("--stride", "N", "Rows between windows. By default the job's.", min=1)
    ] = None,
    held_out: Annotated[
        bool, option("--held-out", None, "Only the held-out examples, with their targets.")
    ] = False,
    json: Json = False,
) -> None:
    """Apply a model to a file, which is read as in training."""
    from fedbus.cli.render.predictions import show_predictions
    from fedbus.prediction import Predictions

    predictions = Predictions(model.expanduser(), data.expanduser(), stride, held_out)
    show_predictions(Output(json), predictions)


def run(
    connect: Callable[..., "ConnectionOptions"],
    job_file: JobFile,
    data: Annotated[
        Path | None,
        option("--data", "PATH", "A file to split, or a folder with an entry for each device."),
    ] = None,
    devices: Annotated[
        int | None, option("--devices", "N", "By default 10, or as many as the data names.")
    ] = None,
    split: Annotated[
        str, option("--split", "HOW", "iid, shards, dirichlet:ALPHA or by:COLUMN.")
    ] = "iid",
    test: Annotated[
        Path | None, option("--test", "FILE", "Score each round's model on this data.")
    ] = None,
    servers: Annotated[int, option("--servers", "N", "How many servers.")] = 1,
    trainer: Trainer = None,
    out: Out = Path("fedbus-out"),
    dashboard: Dashboard = False,
    port: Port = PORT,
    embedded: Embedded = False,
    json: Json = False,
    log_level: str | None = None,
) -> None:
    """Train a job on this machine, with the whole system."""
    output = Output(json)
    limit_threads(1)  # the devices already train side by side
    from dataclasses import asdict

    from fedbus.cli.render.progress import Progress
    from fedbus.runner.run import run
    from fedbus_broker.shell.process_tuning import prepare_process

    prepare_process()
    with page_of_run(output, dashboard, port) as board, Progress(output, board) as progress:
        result = run(
            job_file,
            data=data,
            devices=devices,
            split=split,
            test=test,
            servers=servers,
            trainer=trainer,
            out=out,
            embedded=embedded,
            log_level=log_level,
            watcher=progress,
            **asdict(connect(local=True)),
        )
        output.result(
            {
                "metrics": result.metrics,
                "confusion": result.confusion,
                "test_confusion": result.test_confusion,
                "paths": result.paths,
            },
            "",
            f"Final model: {figures(result.metrics) or 'no metrics'}",
            f"Wrote {', '.join(map(str, result.paths.values()))}.",
        )
