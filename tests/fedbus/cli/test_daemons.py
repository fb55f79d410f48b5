import pytest

from fedbus import FedbusError
from fedbus.cli.commands.daemons import device_limits, node_settings
from tests.simulation.disk import Disk


def test_only_if_runs_the_command_each_time(tmp_path):
    limits = device_limits(f"test -e '{tmp_path}/charging'", None, Disk())
    assert limits.refusal(1, training=True) == "not_now"
    assert limits.refusal(1, training=False) is None
    (tmp_path / "charging").touch()
    assert limits.refusal(1, training=True) is None


@pytest.mark.parametrize(
    ("text", "size"), [("20MB", 20_000_000), (" 1.5 gib", 3 << 29), ("4096", 4096), ("0", 0)]
)
def test_daily_bytes_takes_a_size(text, size):
    assert device_limits(None, text, Disk()).daily_bytes == size


@pytest.mark.parametrize("text", ["lots", "-5MB", "1,5MB", "20 MB a day", ""])
def test_anything_else_is_refused(text):
    with pytest.raises(FedbusError, match="20MB"):
        device_limits(None, text, Disk())


def test_node_config_is_written_as_for_flower():
    pairs = node_settings("""partition-id=3  site='north "2"' path="a b" on=true""")
    assert pairs == {"partition-id": 3, "site": 'north "2"', "path": "a b", "on": True}
    with pytest.raises(FedbusError, match="--node-config"):
        node_settings("site=north")
