"""The --config file: a key for each option. One file can serve every command."""

from difflib import get_close_matches
from pathlib import Path

import typer
from typer.core import TyperGroup, TyperOption

from fedbus_core.errors import FedbusError

# Relative to the file's folder.
PATHS = ("ca", "cert", "data", "key", "kit", "out", "password_file", "state", "test", "trainer")
SENSOR_PATHS = ("sensor_ca", "sensor_cert", "sensor_key", "sensor_password_file")
# The command line takes these with commas between their values, and the file also as a list.
COMMA_LISTS = ("broker", "sensor_broker", "tag")


def read_config(context: typer.Context, path: Path | None) -> Path | None:
    """Makes the file's values the defaults of the command that is being parsed."""
    if path is None:
        return None
    from fedbus.toml_file import read_toml

    group = context.find_root().command
    assert isinstance(group, TyperGroup)
    commands = [*group.commands.values()]
    commands += [c for g in commands if isinstance(g, TyperGroup) for c in g.commands.values()]
    options = [option for command in commands for option in command.params]
    # A parameter whose name is a Python keyword ends in "_".
    known = {o.name.rstrip("_"): o.name for o in options if isinstance(o, TyperOption) and o.name}
    del known["config"]
    repeatable = {option.name for option in options if option.multiple}
    own = {option.name: option.multiple for option in context.command.params}
    path, defaults = path.expanduser(), dict[str, str | list[str]]()
    for key, value in read_toml(path).items():
        name = key.replace("-", "_")
        if isinstance(value, dict):
            raise FedbusError(f"{path}: [{key}] is a table. Write each option as a plain key.")
        if name not in known:
            nearest = get_close_matches(name.lower().strip("_")[:100], sorted(known), 1, 0)[0]
            raise FedbusError(f"{path}: unknown key {key!r}. Did you mean {nearest}?")
        if known[name] in defaults:
            raise FedbusError(f"{path}: {name} is given twice. Keep one.")
        values = [*map(str, value)] if isinstance(value, list) else [str(value)]
        # A key of another command is checked as that command would check it.
        repeats = own.get(known[name], known[name] in repeatable)
        if name in COMMA_LISTS:
            values = [",".join(values)]
        elif isinstance(value, list) and not repeats:
            raise FedbusError(f"{path}: {key} is a list. Give one value.")
        if name in PATHS or name in SENSOR_PATHS:
            if not values[0].strip():
                raise FedbusError(f"{path}: {key} is empty. Give a path, or remove the line.")
            values = [str(path.parent / Path(values[0]).expanduser())]
        defaults[known[name]] = values if repeats else values[0]
    context.default_map = defaults
    return path
