"""Writes the reference in job-file.md from the settings' definitions. Run it when they change."""

import ast
import inspect
import json
from itertools import pairwise
from pathlib import Path

from fedbus.job.keys import Key, keys_of
from fedbus_core.settings.job import Job

PAGE = Path(__file__).with_name("job-file.md")
MARKER = "<!-- Everything below is written by docs/generate_job_file.py. -->\n"


def page() -> str:
    introduction = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    keys = list(keys_of(Job))
    lines = []
    for table, settings in [((), Job), *((key.path, key.table) for key in keys if key.table)]:
        meanings = docstrings(settings)
        lines += ["", f"## `[{'.'.join(table)}]`" if table else "## Above the first table", ""]
        lines += ["| Key | Takes | Default | Meaning |", "|---|---|---|---|"]
        lines += [row(key, meanings) for key in keys if key.path[:-1] == table and not key.table]
    return introduction + MARKER + "\n".join(lines) + "\n"


def docstrings(settings: type) -> dict[str, str]:
    """The text under each field. Pydantic can read it too, but would at each program's start."""
    (definition,) = ast.parse(inspect.getsource(settings)).body
    return {
        field.target.id: below.value.value
        for field, below in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def row(key: Key, meanings: dict[str, str]) -> str:
    default = key.field.get_default(call_default_factory=True)
    if key.field.is_required():
        shown = "required"
    else:
        shown = "" if default in (None, (), {}) else f"`{json.dumps(default)}`"
    meaning = " ".join(meanings[key.path[-1]].split())
    cells = f"`{key.path[-1]}`", key.takes, shown, meaning
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
