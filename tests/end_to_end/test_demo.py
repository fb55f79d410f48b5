"""The demo, from a wheel that is installed outside the checkout."""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import onnx

from tests.end_to_end.harness import SECONDS, environment, json_lines

CHECKOUT = Path(__file__).parents[2]


def call(folder, *command):
    done = subprocess.run(
        command, cwd=folder, env=environment(folder), capture_output=True, timeout=SECONDS
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def install_wheel(folder):
    """Returns the environment's `bin`. It borrows this one's libraries, but not its Fedbus."""
    call(folder, sys.executable, "-m", "venv", "--without-pip", "venv")
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    offline = ["--no-index", "--no-deps"]
    call(folder, *pip, "wheel", *offline, "--no-build-isolation", CHECKOUT)
    (wheel,) = folder.glob("fedbus-*.whl")
    call(folder, *pip, "--python", folder / "venv/bin/python", "install", *offline, wheel)
    (packages,) = folder.glob("venv/lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib") + os.linesep)
    return folder / "venv/bin"


def test_the_installed_demo_reaches_85_percent_and_beats_training_alone(tmp_path):
    bin = install_wheel(tmp_path)
    home = call(tmp_path, bin / "python", "-c", "import fedbus_core; print(fedbus_core.__file__)")
    assert Path(home).is_relative_to(tmp_path)

    *lines, result = json_lines(call(tmp_path, bin / "fedbus", "demo", "--json"))

    assert result["metrics"]["accuracy"] >= 0.85
    assert result["alone_accuracy"] < result["metrics"]["accuracy"] - 0.1
    assert [(line["updates"], len(line["servers"])) for line in lines] == [(10, 3)] * 30
    onnx.checker.check_model(tmp_path / result["paths"]["model"])

    told = call(tmp_path, bin / "fedbus", "demo", "--rounds", "1", "--embedded", "--out", "a b")
    assert "embedded" in told
    again = next(line for line in told.splitlines() if "fedbus run" in line)
    assert "Final model: accuracy" in call(tmp_path, bin / "fedbus", *shlex.split(again)[1:])
