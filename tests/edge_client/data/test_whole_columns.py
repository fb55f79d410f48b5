import pytest

from fedbus_core.errors import DeviceError
from fedbus_core.settings.data import DataSettings
from fedbus_core.stats.query import StatsQuery
from fedbus_edge_client.data.whole_columns import read_whole_columns
from tests.edge_client.data.logs import write


def read_log(path, times):
    rows = [(time, name, 20.5 + at % 7) for at, time in enumerate(times) for name in ("a", "b")]
    write(path, ["time", "sensor", "value"], rows)
    return read_whole_columns(path, DataSettings(), StatsQuery(count=("a",), for_job=True))


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl", "log.db", "log.parquet"])
def test_interval_of_a_log_is_the_time_between_a_sensors_readings(tmp_path, name):
    assert read_log(tmp_path / name, [2.5 * n for n in range(40)]).interval == 2.5


def test_times_that_change_their_unit_are_refused_with_the_column_named(tmp_path):
    times = [f"{n} ms" for n in range(50, 1000, 50)] + [f"{n} s" for n in range(1, 20)]
    with pytest.raises(DeviceError, match="'time' with both 'ms' and 's'") as caught:
        read_log(tmp_path / "log.csv", times)
    assert caught.value.kind == "mixed_units"
