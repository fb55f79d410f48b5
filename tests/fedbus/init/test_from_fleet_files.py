"""`init --from-fleet` where each device holds several kinds of table."""

import pytest

from fedbus.cli.render.statistics import statistics_lines
from fedbus.client.statistics import describe, troubles
from fedbus.init.fleet_profile import profile_fleet
from fedbus.init.from_fleet import query_for
from fedbus.init.options import options_from, reading_keys
from fedbus_core.errors import FedbusError
from tests.fedbus.init.test_from_fleet import pumps
from tests.simulation.fleet import Fleet
from tests.simulation.statistics import csv_text, findings


@pytest.mark.parametrize(
    ("options", "features"),
    [
        ({"target": "state", "exclude": ["shake", "speed"], "missing": [-9999]}, ["temp"]),
        ({"target": "temp", "files": "fan/*"}, ["rpm"]),
    ],
)
def test_features_are_in_every_file_that_has_the_target(tmp_path, options, features):
    for n, pump in enumerate(pumps(3)):
        older = {name: cells for name, cells in pump.items() if name != "pressure"}
        fan = {"rpm": pump["pressure"], "temp": pump["temp"]}
        for name, table in {"pump/new": pump, "pump/old": older, "fan/a": fan}.items():
            (path := tmp_path / f"d{n}/{name}.csv").parent.mkdir(parents=True, exist_ok=True)
            path.write_text(csv_text(table))
    data = {path.name: {"data": path} for path in tmp_path.iterdir()}
    fleet, options = Fleet(servers=2, devices=3, agent_options=data).start(), options_from(options)
    found = findings(fleet, query_for(options), data=reading_keys(options))
    settings = profile_fleet(found, options).settings
    assert (list(settings.features), list(settings.patterns)) == (features, list(options.files))


@pytest.mark.parametrize(("has_pump", "cause"), [(False, "no_target"), (True, "other_tables")])
def test_a_device_that_could_not_train_has_no_say_in_the_job(tmp_path, has_pump, cause):
    for n, pump in enumerate(pumps(4)):
        (tmp_path / f"d{n}").mkdir()
        if n or has_pump:
            (tmp_path / f"d{n}/pump.csv").write_text(csv_text(pump))
    (tmp_path / "d0/oven.csv").write_text(csv_text({"temp": range(10_000, 20_000)}))
    data = {path.name: {"data": path} for path in tmp_path.iterdir()}
    fleet = Fleet(servers=2, devices=4, agent_options=data).start()
    found = findings(fleet, query_for(options := options_from({"target": "state"})))
    assert (found.rows, found.faults) == (1200, {"d0": cause})
    assert profile_fleet(found, options).settings.features == ("temp", "pressure", "shake", "speed")


def test_without_a_target_the_columns_of_every_table_are_offered(tmp_path):
    (tmp_path / "fan.csv").write_text(csv_text({"rpm": range(10)}))
    (tmp_path / "oven.csv").write_text(csv_text({"temp": range(10)}))
    fleet = Fleet(devices=1, agent_options={"d0": {"data": tmp_path}}).start()
    found = findings(fleet, query_for(options := options_from({})), plain=True)
    with pytest.raises(FedbusError, match="--target: 'rpm', 'temp'"):
        profile_fleet(found, options)


def fleet_of(tmp_path, tables, encodings):
    for n, (table, encoding) in enumerate(zip(tables, encodings, strict=True)):
        (tmp_path / f"d{n}").write_text(csv_text(table), encoding)
    data = {path.name: {"data": path} for path in tmp_path.iterdir()}
    return Fleet(servers=2, devices=len(data), agent_options=data).start()


def test_a_name_in_a_windows_encoding_does_not_cost_the_fleet_a_feature(tmp_path):
    tables = [{"Temp °C": pump["temp"], "state": pump["state"]} for pump in pumps(4)]
    fleet = fleet_of(tmp_path, tables, ["cp1252", "utf-8", "utf-8", "utf-8"])
    found = findings(fleet, query_for(options := options_from({"target": "state"})))
    profile = profile_fleet(found, options)
    assert (profile.settings.features, profile.left_out) == (("Temp °C",), {})
    (note,) = troubles(describe(found))
    assert note.startswith("1 device has 'Temp °C' in a file that is not UTF-8")


def test_statistics_point_to_an_error_code_that_spoils_the_mean(tmp_path):
    readings = [4 + n % 17 / 10 for n in range(300)]
    tables = [{"clean": readings, "coded": [-999, *readings[1:]]}] * 3
    found = findings(fleet_of(tmp_path, tables, ["utf-8"] * 3), query_for(options_from({})))
    lines = "".join(statistics_lines(describe(found) | {"secure": True}))
    assert "A few readings of 'coded' lie far" in lines
