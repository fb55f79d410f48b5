"""The options that commands share, and where any option may come from."""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from fedbus.cli.config import read_config


def option(flag: str, metavar: str | None, help: str, **settings: Any) -> Any:
    return typer.Option(flag, metavar=metavar, help=help, show_envvar=False, **settings)


def _shared(name: str, kind: Any, default: Any, metavar: str, help: str, **settings: Any) -> Any:
    flag = "--" + name.replace("_", "-")
    annotation = Annotated[kind, option(flag, metavar, help, **settings)]
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, keyword, default=default, annotation=annotation)


Json = Annotated[bool, option("--json", None, "Print JSON lines, and nothing else.")]
JobFile = Annotated[Path, typer.Argument(metavar="JOB.toml", help="The job file.")]
Trainer = Annotated[str | None, option("--trainer", "FILE.py:NAME", "Your own training function.")]
Embedded = Annotated[
    bool, option("--embedded", None, "Use the embedded broker, even where Mosquitto is installed.")
]

# These become the fields of `Link`, for each command that has a parameter `link`.
LINK = (
    _shared(
        "broker",
        str | None,
        None,
        "URL",
        "mqtt://, mqtts://, ws:// or wss://, with commas between several. "
        "By default mqtt://127.0.0.1:1883; `run` starts its own.",
    ),
    _shared("fleet", str | None, None, "NAME", 'By default "default"; `run` makes one up.'),
    _shared("topic_prefix", str, "fedbus", "PREFIX", "The first levels of every topic."),
    _shared("keepalive", int, 30, "SECONDS", "MQTT's keepalive."),
    _shared("mqtt_version", str | None, None, "5|3.1.1", "By default 5, if the broker speaks it."),
)
EVERYWHERE = (
    _shared("log_level", str | None, None, "LEVEL", "debug, info, warning or error."),
    _shared(
        "config",
        Path | None,
        None,
        "FILE",
        "A TOML file of options.",
        is_eager=True,
        callback=read_config,
    ),
)


def add_command(app: typer.Typer, function: Callable[..., None]) -> None:
    """The default of the function's `log_level` parameter, if it has one, is the command's."""
    own = dict(inspect.signature(function).parameters)
    connects, level = own.pop("link", None), own.pop("log_level", None)

    def command(*, log_level: str | None, config: Path | None, **options: Any) -> None:
        _import_structlog_without_rich()
        from fedbus import logs

        if log_level is None:
            log_level = level.default if level else "warning"
        logs.configure(log_level or "error")
        if level:
            options["log_level"] = log_level
        if connects:
            from fedbus.client.link import Link

            options["link"] = Link(**{shared.name: options.pop(shared.name) for shared in LINK})
        function(**options)

    parameters = [*own.values(), *(LINK if connects else ()), *EVERYWHERE]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    settings = {"auto_envvar_prefix": "FEDBUS"}
    app.command(function.__name__, help=function.__doc__, context_settings=settings)(command)


def _import_structlog_without_rich() -> None:
    """structlog loads rich wherever it is installed, for tracebacks that Fedbus does not use."""
    if "rich" not in sys.modules:
        sys.modules["rich"] = None  # type: ignore[assignment]
        try:
            import structlog  # noqa: F401
        finally:
            del sys.modules["rich"]
