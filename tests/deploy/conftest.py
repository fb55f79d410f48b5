from tests.end_to_end.conftest import fleet, fleet_on, mosquitto  # noqa: F401
