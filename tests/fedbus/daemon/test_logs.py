import json
import sys

import pytest
import structlog

from fedbus.daemon import logs
from fedbus_core.errors import FedbusError

HOSTILE = "pump\x1b[2J\x9b\nforged"


@pytest.fixture(autouse=True)
def reset():
    yield
    structlog.reset_defaults()


def test_off_a_terminal_lines_are_json_on_standard_error(capsys):
    logs.configure("INFO")
    structlog.get_logger().debug("hidden")
    structlog.get_logger().info("refused", device=HOSTILE)
    out, err = capsys.readouterr()
    assert out == ""
    assert json.loads(err).items() >= {"level": "info", "device": HOSTILE}.items()


def test_on_a_terminal_text_from_a_device_stays_text(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    logs.configure("info")
    structlog.get_logger().info(HOSTILE, device=HOSTILE, metrics={HOSTILE: 1}, **{HOSTILE: 2})
    (line,) = capsys.readouterr().err.splitlines()
    assert line.count("pump") == line.count("forged") == 4
    assert "\x1b[2J" not in line
    assert "\x9b" not in line


def test_an_unknown_level_lists_the_known_ones():
    with pytest.raises(FedbusError, match="debug, info, warning, error"):
        logs.configure("loud")
