import pytest
import structlog

from tests.simulation.world import quiet


@pytest.fixture(autouse=True)
def no_logs():
    before = structlog.get_config()
    quiet()
    yield
    structlog.configure(**before)
