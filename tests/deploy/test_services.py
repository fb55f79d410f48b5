"""What can be checked of the units and the container files without starting them."""

import re
import shutil
import subprocess
import sys
import tomllib

import pytest
import yaml
from typer.testing import CliRunner

from fedbus.cli.main import app
from tests.deploy.trial import DEPLOY, REPOSITORY

UNITS = sorted(DEPLOY.glob("systemd/*.service"))


def test_units_pass_systemds_check(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd is not installed")
    for unit in UNITS:  # the check wants the program to exist
        text = unit.read_text().replace("/usr/local/bin/fedbus", sys.executable)
        (tmp_path / unit.name).write_text(text)
    command = ["systemd-analyze", "verify", *(tmp_path / unit.name for unit in UNITS)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "fedbus-" not in done.stderr  # an unknown key is only a warning


def test_units_and_containers_use_commands_and_options_that_exist():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"].values()
    commands = [service["command"] for service in services]
    commands += [re.search(r"^ExecStart=\S+ (.*)", unit.read_text(), re.M)[1] for unit in UNITS]
    for command in commands:
        name, options = re.match(r"([a-z ]+) (.*)", command).groups()
        done = CliRunner().invoke(app, f"{name} --help {options}")  # it parses all, then helps
        assert done.exit_code == 0, done.output


def test_image_is_built_from_every_package_and_no_other_folder():
    build = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    admitted = re.findall(r"^!(.*)", (REPOSITORY / ".dockerignore").read_text(), re.MULTILINE)
    folders = {path for path in admitted if (REPOSITORY / path).is_dir()}
    assert folders == set(build["targets"]["wheel"]["packages"])
