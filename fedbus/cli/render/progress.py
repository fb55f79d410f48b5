"""Shows a job as it runs: a line for each round and, on a terminal, a live view below them."""

import sys
from contextlib import AbstractAsyncContextManager, ExitStack
from time import monotonic
from typing import TYPE_CHECKING, Self

from fedbus.cli.render.output import Output
from fedbus.cli.render.text import count, figures
from fedbus.client.callbacks import Watcher
from fedbus.client.client import WAIT_SECONDS, Client
from fedbus.client.connection import ConnectionOptions
from fedbus.client.fleet import Fleet
from fedbus.client.status import status_of
from fedbus_core.protocol.control import Summary
from fedbus_core.protocol.reasons import WaitCode, Waiting

if TYPE_CHECKING:
    from fedbus.dashboard.board import Board

LASTING_SECONDS = 1.0  # a shorter wait is not worth a line
LINES_ON_A_TERMINAL = 10  # of ordinary rounds; the live view shows the others


class Progress(Watcher):
    """Prints a job's rounds, its faulty devices, and any wait that lasts."""

    def __init__(self, output: Output, board: "Board | None" = None) -> None:
        self._output, self._board = output, board
        self._lines: list[Summary] | None = None  # for the live view, where there is one
        self._showing = ExitStack()
        self._rounds = self._committed = 0
        self._named: set[tuple[str, str]] = set()
        self._wait: Waiting | None = None
        self._wait_since = 0.0
        self._wait_told: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def end(self) -> None:
        self._showing.close()

    def note(self, text: str) -> None:
        self._output.say(*text.split("\n"))

    def start(self, devices: int, servers: int, coordinators: int, broker: str, job: str) -> None:
        leaders = "a coordinator" if coordinators == 1 else f"{coordinators} coordinators"
        fleet = f"{count(devices, 'device')}, {count(servers, 'server')} and {leaders}"
        self.note(f"{job}\n{fleet}, on {broker}.\n")

    def beside(self, connection: ConnectionOptions) -> AbstractAsyncContextManager[None]:
        return self._board.following(connection) if self._board else super().beside(connection)

    def begin(self, client: Client, rounds: int) -> None:
        self._rounds = rounds
        if sys.stdout.isatty() and not self._output.as_json:
            from fedbus.cli.render.display import job_view, live

            lines = self._lines = []
            self._showing.enter_context(live(lambda: job_view(status_of(client), lines)))

    def line(self, line: Summary) -> None:
        self._committed += line.outcome == "committed"
        self._wait = self._wait_told = None
        text, step = describe(line, len(str(self._rounds))), -(-self._rounds // LINES_ON_A_TERMINAL)
        ordinary = line.outcome == "committed" and 1 < self._committed < self._rounds
        if self._output.as_json:
            self._output.record(line.model_dump(exclude_none=True))
        elif not (self._lines and ordinary and self._committed % step):
            self._output.say(text)
        if self._lines is not None:
            self._lines.append(line)
        for device, fault in sorted(line.faults.items() - self._named):
            self._output.say(f"  device {device}: {fault} in round {line.round}")
        self._named |= line.faults.items()

    def told(self, what: str | None) -> None:
        """The user already knows of this wait."""
        self._wait_told = what

    def waiting(self, what: Waiting | None) -> None:
        if what is None or self._wait is None:
            self._wait_since = monotonic()
        self._wait = what
        if what is None or what.code == WaitCode.PACING or what.text == self._wait_told:
            return
        if monotonic() - self._wait_since >= LASTING_SECONDS:
            self._wait_told, self._wait_since = what.text, monotonic()
            self._output.say(f"Waiting for {what.text}.")


def describe(line: Summary, digits: int) -> str:
    parts = [f"round {line.round:>{digits}}"]
    if line.trees is not None:
        parts.append(f"tree {line.trees}" if line.trees else "binning")
    if line.outcome == "skipped":
        parts.append("skipped")
    parts += [count(line.updates, "update"), f"{line.seconds:.2f} s", figures(line.metrics)]
    if line.closed_by == "timer":
        parts.append("(closed by the timer)")
    if line.refused:
        parts.append("refused: " + ", ".join(f"{n} {why}" for why, n in line.refused.items()))
    return "  ".join(filter(None, parts))


def fleet_with_progress(
    connection: ConnectionOptions, output: Output, timeout: float = WAIT_SECONDS
) -> Fleet:
    """The fleet, for a command that says what it waits for."""
    return Fleet(connection, Progress(output), timeout)
