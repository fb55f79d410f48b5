"""The command that shows what the fleet holds, and the options that other queries share."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from fedbus.cli.options import Embedded, Json, option, tag_names
from fedbus.cli.render.output import Output
from fedbus_core.errors import FedbusError

if TYPE_CHECKING:
    from fedbus.client.connection import ConnectionOptions

PATIENCE = 20.0  # seconds: the default of --timeout

Files = Annotated[
    list[str] | None, option("--files", "PATTERN", "Only these within --data. May be repeated.")
]
Columns = Annotated[str | None, option("--columns", "A,B,C", "For files with no header.")]
Missing = Annotated[
    list[str] | None, option("--missing", "VALUE", "A code for no reading. May be repeated.")
]
Decimal = Annotated[str | None, option("--decimal", "MARK", "The decimal mark: . or ,")]
Encoding = Annotated[str | None, option("--encoding", "NAME", "If not Unicode: cp1252...")]
Table = Annotated[str | None, option("--table", "NAME", "The table of an SQLite file.")]
Tags = Annotated[list[str] | None, option("--tag", "NAME", "Ask only devices with this tag.")]
Plain = Annotated[
    bool, option("--plain", None, "Use no masks: servers see each device's statistics.")
]
Timeout = Annotated[
    float, option("--timeout", "SECONDS", "How long to wait for daemons or devices.", min=0)
]


def stats(
    connect: Callable[..., "ConnectionOptions"],
    count: Annotated[
        list[str] | None, option("--count", "A,B", "Count their values. May be repeated.")
    ] = None,
    tag: Tags = None,
    plain: Plain = False,
    data: Annotated[
        Path | None,
        option("--data", "FOLDER", "Work on this machine, with a device for each entry."),
    ] = None,
    files: Files = None,
    columns: Columns = None,
    missing: Missing = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    table: Table = None,
    timeout: Timeout = PATIENCE,
    embedded: Embedded = False,
    json: Json = False,
    log_level: str | None = None,
) -> None:
    """Show what the fleet holds, without seeing its data.

    It runs under secure aggregation, between two rounds of the active jobs.
    """
    output = Output(json)
    from fedbus.cli.render.progress import fleet_with_progress
    from fedbus.cli.render.statistics import statistics_lines
    from fedbus.init.options import InitOptions, reading_keys

    options = InitOptions(
        files=files or (),
        columns=columns,
        missing=missing or (),
        decimal=decimal,
        encoding=encoding,
        table=table,
    )
    counted, tags, keys = count or (), tag_names(tag), reading_keys(options)
    if data and tags:
        raise FedbusError("The devices of --data have no tags. Leave out --tag, or --data.")
    if data:
        from fedbus.runner.statistics import statistics_locally

        found = statistics_locally(
            data.expanduser(),
            connect(local=True),
            count=counted,
            plain=plain,
            data=keys,
            embedded=embedded,
            log_level=log_level,
        )
    else:
        fleet = fleet_with_progress(connect(), output, timeout)
        found = fleet.stats(counted, tags=tags, plain=plain, **keys)
    output.result(found, *statistics_lines(found))
