import pytest
from typer.main import get_command

from fedbus import FedbusError
from fedbus.cli.main import app

GROUP = get_command(app)
COMMANDS = GROUP.commands | {f"fleet {n}": c for n, c in GROUP.commands["fleet"].commands.items()}
REPEATABLE = [(n, o.name) for n, command in COMMANDS.items() for o in command.params if o.multiple]


def parse(folder, name, text):
    (file := folder / "options.toml").write_text(text)
    command = COMMANDS[name]
    arguments = ["device" for p in command.params if p.param_type_name == "argument" and p.required]
    root = GROUP.context_class(GROUP)
    return command.make_context(name, [*arguments, "--config", str(file)], root).params


@pytest.mark.parametrize(("command", "key"), REPEATABLE)
def test_an_option_that_may_be_repeated_takes_a_value_or_a_list(tmp_path, command, key):
    assert [*parse(tmp_path, command, f'{key} = "a,b"')[key]] == ["a,b"]
    several = [*parse(tmp_path, command, f'{key} = ["a", -999]')[key]]
    assert several == (["a,-999"] if key == "tag" else ["a", "-999"])


def test_a_list_is_refused_only_where_the_option_takes_one_value(tmp_path):
    assert parse(tmp_path, "dashboard", 'host = "a"')["host"] == "a"
    assert parse(tmp_path, "status", 'host = ["a"]\nbroker = ["a", "b"]')["broker"] == "a,b"
    for command, key in ("dashboard", "host"), ("status", "data"):
        with pytest.raises(FedbusError, match=f"{key} is a list"):
            parse(tmp_path, command, f'{key} = ["a", "b"]')
