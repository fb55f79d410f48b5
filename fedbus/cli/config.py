"""The --config file: a key for each option. One file can serve every command."""

from difflib import get_close_matches
from pathlib import Path

import typer
from typer.core import TyperGroup, TyperOption

from fedbus_core.errors import FedbusError

PATHS = ("data", "out", "state", "test", "trainer")  # relative to the file's folder


def read_config(context: typer.Context, path: Path | None) -> Path | None:
    """Makes the file's values the defaults of the command that is being parsed."""
    if path is None:
        return None
    from fedbus.job_file import read_toml

    group = context.find_root().command
    assert isinstance(group, TyperGroup)
    options = [option for command in group.commands.values() for option in command.params]
    known = {o.name for o in options if isinstance(o, TyperOption) and o.name} - {"config"}
    path, defaults = path.expanduser(), {}
    for key, value in read_toml(path).items():
        name = key.replace("-", "_")
        if isinstance(value, dict):
            raise FedbusError(f"{path}: [{key}] is a table. Write each option as a plain key.")
        if name not in known:
            nearest = get_close_matches(name.lower().strip("_")[:100], sorted(known), 1, 0)[0]
            raise FedbusError(f"{path}: unknown key {key!r}. Did you mean {nearest}?")
        if name in defaults:
            raise FedbusError(f"{path}: {name} is given twice. Keep one.")
        if isinstance(value, list) and name not in ("broker", "tag"):
            raise FedbusError(f"{path}: {key} is a list. Give one value.")
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        text = str(path.parent / Path(text).expanduser()) if name in PATHS else text
        defaults[name] = [text] if name == "tag" else text
    context.default_map = defaults
    return path
