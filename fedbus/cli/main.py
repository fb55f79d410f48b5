"""The `fedbus` command. Commands import what they need when they run, so that it starts quickly."""

import atexit
import gc
import io
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from fedbus.cli.commands import (
    daemons,
    doctor,
    evaluate,
    fleet,
    jobs,
    local,
    models,
    reports,
    stats,
    views,
)
from fedbus.cli.options import add_command
from fedbus.cli.render.text import printable
from fedbus.system import require_posix
from fedbus_core.errors import FedbusError

# Any mistake on the command line. Older typer takes this class from click, and newer has its own.
USAGE_ERROR: Any = typer.BadParameter.__base__

# By task, in the order of `fedbus --help`.
COMMANDS: dict[str, tuple[Callable[..., None] | typer.Typer, ...]] = {
    "Try it on this machine": (local.demo, local.init, local.run, local.predict),
    "Set up a fleet": (
        *(fleet.app, daemons.agent, daemons.server, daemons.coordinator, daemons.broker),
        doctor.doctor,
    ),
    "Train in a fleet": (stats.stats, jobs.submit, jobs.pause, jobs.resume, jobs.stop, jobs.extend),
    "Judge and release models": (evaluate.evaluate, models.export, models.release, models.releases),
    "Watch a fleet": (
        *(reports.status, views.watch, views.dashboard, reports.devices),
        *(reports.jobs, reports.history, reports.audit),
    ),
    "After a loss of servers": (jobs.recover,),
}


class GroupedByTask(TyperGroup):
    """Lists the commands under headings. typer's own panels would load rich, which is slow."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for task, commands in COMMANDS.items():
            names = [_name(command) for command in commands]
            summaries = [self.commands[name].get_short_help_str(limit=100) for name in names]
            with formatter.section(task):
                formatter.write_dl(zip((n.ljust(width) for n in names), summaries, strict=True))


def _name(command: Callable[..., None] | typer.Typer) -> str:
    return str(command.info.name) if isinstance(command, typer.Typer) else command.__name__


app = typer.Typer(
    cls=GroupedByTask,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in chain(*COMMANDS.values()):
    if isinstance(command, typer.Typer):
        app.add_typer(command)
    else:
        add_command(app, command)


@app.callback(invoke_without_command=True)
def fedbus(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    """Federated learning for IoT fleets over MQTT. Begin with `fedbus demo`.

    Every option of a command can also come from a FEDBUS_* variable or a --config file.
    """
    if version:
        from importlib import metadata

        print("fedbus", metadata.version("fedbus"))
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())
    else:
        require_posix()


def main() -> NoReturn:
    status = 1
    atexit.register(lambda: _leave_trainers_behind(status))  # first, so that it runs last
    # SIGTERM unwinds the stack as Ctrl-C does. Daemons put their own handlers in place.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        status = app(prog_name="fedbus", standalone_mode=False) or 0
    except FedbusError as error:
        status = _complain(str(error))
    except USAGE_ERROR as error:
        command = context.command_path if (context := getattr(error, "ctx", None)) else "fedbus"
        status = _complain(f"{error.format_message()}\nSee `{command} --help`.")
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else _complain(str(leaving.code))
    gc.freeze()  # Python's last collection would walk all modules, for a tenth of a short command
    sys.exit(status)


def _complain(text: str) -> int:
    print("Error:", "\n".join(map(printable, text.split("\n"))), file=sys.stderr)
    return 2


def _leave_trainers_behind(status: int) -> None:
    """Exits at once if a trainer's thread is still running.

    A thread that returns from onnxruntime or PyTorch while Python shuts down aborts the process.
    """
    for frame in sys._current_frames().values():
        idle = frame.f_globals.get("__name__") in (
            __name__,
            "fedbus_broker.shell.workers",
            "threading",
        )
        if not idle:
            with suppress(OSError):
                sys.stdout.flush()
            os._exit(status)
