"""`fleet up`: a fleet's broker, servers and coordinator on one machine, each kept running."""

import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing

import structlog

from fedbus.daemon.launch import launch
from fedbus.fleet.folder import FleetFolder
from fedbus.fleet.kit import Kit
from fedbus_core.errors import FedbusError

log = structlog.get_logger()

USUAL_MEMBERS = "server-1", "server-2", "coordinator-1"  # as `fleet init` names them
LOOK_SECONDS = 0.1
STARTED_SECONDS = 15.0  # a process that has run this long has started well
PAUSES = 0.0, 1.0, 2.0, 5.0, 15.0  # seconds before a restart, after 1, 2... early ends in a row
FIRST_TRIES = 3  # for a process that has never started well, whose settings must be wrong


class Supervised:
    """One of Fedbus's commands in a child process, which is started again whenever it ends."""

    def __init__(self, name: str, *arguments: str) -> None:
        self._name, self._arguments = name, arguments
        self._child = ExitStack()
        self._process: subprocess.Popen[bytes] | None = None
        self._start_at = 0.0
        self._early_ends = 0
        self._has_started = False

    def look(self) -> None:
        now = time.monotonic()
        if self._process is None:
            if now >= self._start_at:
                self._start(now)
        elif (status := self._process.poll()) is not None:
            self.close()
            self._early_ends += 1
            # An end by a signal does not count as a failure to start.
            self._has_started |= status < 0
            if not self._has_started and self._early_ends >= FIRST_TRIES:
                raise FedbusError(f"{self._name} does not start. Its own error is above.")
            log.warning("ended, and is started again", name=self._name, status=status)
            self._start_at = now + PAUSES[min(self._early_ends, len(PAUSES)) - 1]
        elif now - self._start_at >= STARTED_SECONDS:
            self._has_started, self._early_ends = True, 0

    def close(self) -> None:
        self._child.close()
        self._process = None

    def _start(self, now: float) -> None:
        self._process = self._child.enter_context(launch(self._arguments))
        self._start_at = now
        log.info("started", name=self._name, pid=self._process.pid)


def run_hub(
    folder: FleetFolder, members: Sequence[str], log_level: str, metrics: tuple[str, int] | None
) -> None:
    """Runs until SIGTERM or SIGINT. Without `members`, it runs the usual ones.

    `metrics` is the host on which the processes serve their metrics, and the first of their ports.
    """
    broker = f"--broker={folder.settings.local.origin}"
    commands = {"The broker": ["fleet", "serve", str(folder.path.resolve())]}
    for name in members or _usual_members(folder):
        kit = Kit.read(folder.kit(name))
        kit.require("server", "coordinator")
        commands[name] = [kit.role, f"--kit={kit.folder}", broker]
    if metrics:
        host, first = metrics
        for place, command in enumerate(commands.values()):
            # Port 0 is any free one, for each of them.
            command += [f"--metrics-host={host}", f"--metrics-port={first and first + place}"]
    level = f"--log-level={log_level}"
    processes = [Supervised(name, *command, level) for name, command in commands.items()]
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    with ExitStack() as stack:  # stops the broker last, so that the others can say goodbye
        for process in processes:
            stack.enter_context(closing(process))
        while not stop.is_set():
            for process in processes:
                process.look()
            time.sleep(LOOK_SECONDS)


def _usual_members(folder: FleetFolder) -> list[str]:
    """Those that are not revoked, and whose kits have not been moved to another machine."""
    with folder.members_db() as db:
        valid = [name for name in USUAL_MEMBERS if (entry := db.find(name)) and not entry.revoked]
    return [name for name in valid if folder.kit(name).is_dir()]
