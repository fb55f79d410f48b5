"""A command's standard output: text for people, or JSON lines and nothing else."""

import json
import os
import sys
from collections.abc import Mapping
from typing import Any, TextIO

from fedbus.cli.render.text import printable


class Output:
    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self._lines = _take_standard_output() if as_json else None

    def say(self, *lines: str) -> None:
        """With --json, this goes to standard error."""
        print(*map(printable, lines), sep="\n", flush=True)

    def record(self, fields: Mapping[str, Any]) -> None:
        if self._lines:
            print(json.dumps(fields, default=os.fspath), file=self._lines, flush=True)

    def result(self, fields: Mapping[str, Any], *lines: str) -> None:
        """The same thing in both forms, of which one is printed."""
        if self.as_json:
            self.record(fields)
        else:
            self.say(*lines)


def _take_standard_output() -> TextIO:
    """All else that writes there, a trainer's C library included, now writes to standard error."""
    sys.stdout.flush()
    own = os.fdopen(os.dup(1), "w", encoding="ascii")
    os.dup2(2, 1)
    return own
