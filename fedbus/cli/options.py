"""The options that commands share, and where any option may come from."""

import gc
import inspect
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperGroup

from fedbus.cli.config import read_config
from fedbus.cli.sensor_options import DEFAULT_BROKER, SensorOptions
from fedbus_core.errors import FedbusError

if TYPE_CHECKING:
    from fedbus.client.connection import ConnectionOptions


def option(flag: str, metavar: str | None, help: str, **settings: Any) -> Any:
    return typer.Option(flag, metavar=metavar, help=help, show_envvar=False, **settings)


def size(flag: str, text: str, least: int = 0) -> int:
    """Bytes, from text such as 20MB or 120KiB."""
    from pydantic import ByteSize, TypeAdapter

    try:
        if not re.fullmatch(r"\s*[\d.]+\s*[A-Za-z]*\s*", text):
            raise ValueError  # pydantic would read "1,5MB" as one byte
        count = int(TypeAdapter(ByteSize).validate_python(text.strip()))
    except ValueError:
        raise FedbusError(f"{flag} {text!r} is no size. Write it as 20MB or 120KiB.") from None
    if count < least:
        raise FedbusError(f"{flag} is {count:,} bytes. Give at least {least:,}.")
    return count


def _shared(
    name: str, kind: Any, default: Any, metavar: str | None, help: str, **settings: Any
) -> Any:
    flag = "--" + name.replace("_", "-")
    annotation = Annotated[kind, option(flag, metavar, help, **settings)]
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, keyword, default=default, annotation=annotation)


Job = Annotated[
    str | None,
    option("--job", "JOB", "An id or a name from `fedbus jobs`. Needed while several are active."),
]
Json = Annotated[bool, option("--json", None, "Print JSON lines, and nothing else.")]
JobFile = Annotated[Path, typer.Argument(metavar="JOB.toml", help="The job file.")]
Trainer = Annotated[
    str | None,
    option("--trainer", "FILE.py:NAME", "Your own training function, or a Flower client."),
]
MetricsPort = Annotated[
    int | None, option("--metrics-port", "N", "Serve /metrics and /health.", min=0, max=65535)
]
MetricsHost = Annotated[str, option("--metrics-host", "ADDRESS", "Where those two listen.")]
Embedded = Annotated[
    bool, option("--embedded", None, "Use the embedded broker, even where Mosquitto is installed.")
]

# The fields of `ConnectionOptions`. A command gets them by having a parameter `connection`.
# One that may need no broker has `connect`, a function that checks them only when it is called.
CONNECTION = (
    _shared("kit", Path | None, None, "PATH", "A kit from `fedbus fleet`: broker, id and keys."),
    _shared(
        "broker",
        str | None,
        None,
        "URL",
        "mqtt://, mqtts://, ws:// or wss://, with commas between several. "
        "By default mqtt://127.0.0.1:1883; `run` starts its own.",
    ),
    _shared("fleet", str | None, None, "NAME", 'By default "default"; `run` makes one up.'),
    _shared("topic_prefix", str | None, None, "PREFIX", 'Begins each topic. By default "fedbus".'),
    _shared("keepalive", int, 30, "SECONDS", "MQTT's keepalive."),
    _shared("mqtt_version", str | None, None, "5|3.1.1", "By default 5, if the broker speaks it."),
    _shared("user", str | None, None, "NAME", "The user name at the broker."),
    _shared("password", str | None, None, "TEXT", "For FEDBUS_PASSWORD.", hidden=True),
    _shared("password_file", Path | None, None, "FILE", "Or set FEDBUS_PASSWORD."),
    _shared("ca", Path | None, None, "FILE", "The broker's authority. By default the system's."),
    _shared("cert", Path | None, None, "FILE", "A client certificate."),
    _shared("key", Path | None, None, "FILE", "The key of --cert."),
    _shared("insecure", bool, False, None, "Allow mqtt:// and ws:// beyond this machine."),
    _shared(
        "client_id", str | None, None, "TEXT", "For a broker that prescribes MQTT's client id."
    ),
    _shared("alpn", str | None, None, "NAME", "A protocol to name in the TLS handshake."),
    _shared("proxy", str | None, None, "URL", "An HTTP proxy, as http://HOST:PORT."),
    _shared(
        "max_messages", float | None, None, "N", "The broker's limit on publishes a second.", min=10
    ),
)
# The fields of `SensorOptions`, for a command that has a parameter `sensors`.
SENSORS = (
    _shared(
        "record", list[str] | None, None, "FILTER", "Sensor topics to record. Give any number."
    ),
    _shared("predict", bool, False, None, "Publish what the released models make of them."),
    _shared(
        "sensor_broker", str | None, None, "URL", f"Where they are. By default {DEFAULT_BROKER}."
    ),
    _shared("sensor_user", str | None, None, "NAME", "The user name at the sensor broker."),
    _shared("sensor_password", str | None, None, "TEXT", "For its variable.", hidden=True),
    _shared("sensor_password_file", Path | None, None, "FILE", "Or set FEDBUS_SENSOR_PASSWORD."),
    _shared("sensor_ca", Path | None, None, "FILE", "The sensor broker's authority."),
    _shared("sensor_cert", Path | None, None, "FILE", "A client certificate for that broker."),
    _shared("sensor_key", Path | None, None, "FILE", "The key of --sensor-cert."),
    _shared(
        "sensor_insecure", bool, False, None, "Allow it to be unencrypted beyond this machine."
    ),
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
    """Registers `function` as a command, and adds the shared options to its own.

    If it has a parameter `log_level`, that parameter's default is the command's default level.
    """
    own = dict(inspect.signature(function).parameters)
    connects = own.pop("connection", None) or own.pop("connect", None)
    level, sensors = own.pop("log_level", None), own.pop("sensors", None)

    def command(
        *, context: typer.Context, log_level: str | None, config: Path | None, **options: Any
    ) -> None:
        _forget_other_commands(context)
        _import_structlog_without_rich()
        from fedbus.daemon import logs

        if log_level is None:
            log_level = level.default if level else "warning"
        logs.configure(log_level or "error")
        if level:
            options["log_level"] = log_level
        if connects:
            given = {shared.name: options.pop(shared.name) for shared in CONNECTION}
            source = context.get_parameter_source("kit")
            is_typed = source is not None and source.name == "COMMANDLINE"
            connect = partial(_connection, is_kit_typed=is_typed, **given)
            options[connects.name] = connect if connects.name == "connect" else connect()
        if sensors:
            options["sensors"] = SensorOptions(
                **{own.name: options.pop(own.name) for own in SENSORS}
            )
        function(**options)

    context = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
    parameters = [*own.values(), context, *(SENSORS if sensors else ())]
    parameters += [*(CONNECTION if connects else ()), *EVERYWHERE]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    settings = {"auto_envvar_prefix": "FEDBUS"}
    name = function.__name__.rstrip("_").replace("_", "-")
    app.command(name, help=function.__doc__, context_settings=settings)(command)


def _connection(
    kit: Path | None, is_kit_typed: bool, local: bool = False, **options: Any
) -> "ConnectionOptions":
    """A `local` fleet is made on this machine, so a kit in a variable or a file is not for it."""
    from fedbus.client.connection import ConnectionOptions
    from fedbus.fleet.kit import Kit

    if local and not is_kit_typed:
        kit = None
    return ConnectionOptions(kit=Kit.read(kit) if kit else None, **options)


def _forget_other_commands(context: typer.Context) -> None:
    """Their parsers hold 3 MiB, which the imports that follow can use again."""
    group = context.find_root().command
    assert isinstance(group, TyperGroup)
    group.commands.clear()
    gc.collect()


def _import_structlog_without_rich() -> None:
    """structlog loads rich wherever it is installed, for tracebacks that Fedbus does not use."""
    if "rich" not in sys.modules:
        sys.modules["rich"] = None  # type: ignore[assignment]
        try:
            import structlog  # noqa: F401
        finally:
            del sys.modules["rich"]


def tag_names(given: list[str] | None) -> list[str]:
    """From any number of --tag options, each of which may list several with commas."""
    names = (name.strip() for names in given or () for name in names.split(","))
    return list(dict.fromkeys(filter(None, names)))
