from contextlib import ExitStack

import pytest

from tests.brokers import embedded, mosquitto, stock_mosquitto  # noqa: F401
from tests.end_to_end.harness import Fleet


@pytest.fixture
def fleet_on(tmp_path):
    """Makes a fleet on a broker's URL. A test that fails shows its daemons' logs."""
    with ExitStack() as stack:

        def make(url, **variables):
            fleet = stack.enter_context(Fleet(tmp_path, url, **variables))
            stack.callback(lambda: print(fleet.logs()))
            return fleet

        yield make


@pytest.fixture
def fleet(mosquitto, fleet_on):  # noqa: F811
    return fleet_on(mosquitto.url)
