"""A command's standard output: text for people, or JSON lines and nothing else."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TextIO, TypeVar

from fedbus.cli.render.text import printable

R = TypeVar("R", bound=Mapping[str, Any])
_JSON = json.JSONEncoder(default=os.fspath)


class Output:
    """Prints a command's results as text or, with --json, as JSON lines."""

    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self._lines = _take_standard_output() if as_json else None

    def say(self, *lines: str) -> None:
        """Prints text for people. With --json it goes to standard error."""
        print(*map(printable, lines), sep="\n", flush=True)

    def record(self, *records: Mapping[str, Any]) -> None:
        if self._lines:
            print("\n".join(map(_JSON.encode, records)), file=self._lines, flush=True)

    def result(self, fields: Mapping[str, Any], *lines: str) -> None:
        """Prints `fields` with --json, and `lines` otherwise."""
        if self.as_json:
            self.record(fields)
        else:
            self.say(*lines)

    def rows(self, rows: Sequence[R], lines: Callable[[Sequence[R]], Iterable[str]]) -> None:
        """Prints each row with --json, and otherwise the `lines` that are made of them."""
        for row in rows:
            self.record(row)
        if not self.as_json:
            self.say(*lines(rows))


def _take_standard_output() -> TextIO:
    """Returns a private handle on standard output, and sends all other output to standard error.

    So nothing else, not even a trainer's C library, can write among the JSON lines.
    """
    sys.stdout.flush()
    own = os.fdopen(os.dup(1), "w", encoding="ascii")
    os.dup2(2, 1)
    return own
