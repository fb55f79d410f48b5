import re

from typer.main import get_command
from typer.testing import CliRunner

from fedbus.cli.main import app


def test_help_lists_each_command_once_and_whole_under_its_task():
    text = CliRunner().invoke(app, "--help").output
    sections = dict(re.findall(r"^(\w[^\n]*):\n((?:  .*\n)+)", text, re.MULTILINE))
    del sections["Options"]
    listed = {
        task: re.findall(r"^  (\w+)  ", rows, re.MULTILINE) for task, rows in sections.items()
    }

    assert sorted(name for names in listed.values() for name in names) == sorted(
        get_command(app).commands
    )
    assert next(iter(listed.values()))[:3] == ["demo", "init", "run"]
    assert "fleet" in listed["Set up a fleet"] and "...\n" not in "".join(sections.values())
