import pytest

from tests.end_to_end.watched import WatchedFleet
from tests.end_to_end.web import Browser


@pytest.fixture(scope="package")
def chromium():
    with Browser() as browser:
        yield browser


@pytest.fixture
def browser(chromium):
    yield chromium
    errors, images = chromium.errors(), chromium.texts("img")
    chromium.get("about:blank")
    assert errors == [] and images == []


@pytest.fixture
def fleet(mosquitto, tmp_path):
    with WatchedFleet(tmp_path, mosquitto.url) as fleet:
        yield fleet
