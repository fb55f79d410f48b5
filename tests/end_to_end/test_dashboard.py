"""The page, in a real browser."""

import json
import re

import pytest
from selenium.webdriver.common.keys import Keys

from fedbus.dashboard.document import report
from fedbus_core.protocol.control import Summary
from tests.end_to_end import toy
from tests.end_to_end.harness import json_lines, wait_for
from tests.end_to_end.web import Browser, get

MARKUP = "</script><img src=x onerror=alert(1)><!--$data"
FIRST = ".round:first-child .span div"  # the newest bar, before and after its first trigger


@pytest.fixture(scope="module")
def chromium():
    with Browser() as browser:
        yield browser


@pytest.fixture
def browser(chromium):
    yield chromium
    assert chromium.errors() == []
    assert chromium.texts("img") == []
    chromium.get("about:blank")


def url_of(process):
    return wait_for(lambda: re.search(r"http://[\d.]+:\d+", process.output))[0]


def numbers_of_rounds(browser):
    return [int(text.replace(",", "")) for text in browser.texts(".round > :first-child")]


def test_the_page_follows_a_fleet_through_jobs_and_outages(fleet, mosquitto, browser, tmp_path):
    fleet.server("s1", "--coordinator")
    for id in ("d1", "d2"):
        fleet.agent(id, "--trainer", toy.TRAINER, "--data", tmp_path, "--tag", f"tag-{id}")
    (tmp_path / "hold-4").touch()
    fleet.command("submit", toy.write_job(tmp_path, 5, name=MARKUP, seconds=600))
    wait_for(lambda: ("d1", 4) in toy.trainings(tmp_path))

    browser.get(url := url_of(fleet.start("page", "dashboard", "--port", 0)))  # late
    wait_for(lambda: numbers_of_rounds(browser) == [3, 2, 1])
    browser.shows("#meters", "Counter, round 4 2 of 2 requests · 0 updates")
    assert browser.texts("h1") == [MARKUP]
    assert browser.texts("#members .pill") == ["primary", "leader"]
    assert len(browser.texts(".round .first")) == len(browser.texts(".round .second")) == 3

    (tmp_path / "hold-4").unlink()
    wait_for(lambda: numbers_of_rounds(browser) == [5, 4, 3, 2, 1])
    browser.shows("#phase", "finished")
    scored = toy.fedavg(["d1", "d2"], range(1, 5)).mean()  # in round 5
    assert float(*browser.texts("#curves .legend b")) == pytest.approx(scored, rel=1e-3)
    fleet["d2"].kill()
    browser.shows("#devices", "d2 offline")
    browser.find_element("id", "match").send_keys("TAG-d1")
    wait_for(lambda: browser.texts("#devices td:first-child") == ["d1"])
    browser.shows("#devices", "tag-d1 round 5 round 5")

    fleet.command("submit", toy.write_job(tmp_path, 2, name="next"))
    browser.shows("#notices", "Waiting for devices: 1 online, 2 needed")
    wait_for(lambda: numbers_of_rounds(browser) == [])
    mosquitto.stop()
    browser.shows("#notices", f"The broker at {fleet.url} is out of reach.")
    mosquitto.start()
    fleet["d2"].start()
    wait_for(lambda: numbers_of_rounds(browser) == [2, 1])
    assert browser.texts("#source") == ["Live"]

    assert get(f"{url}/live", Host="rebound.example")[0] == 403
    assert get(f"{url}/live?held=many")[0] == 400
    taken = fleet.command("dashboard", "--port", url.rpartition(":")[2], status=2)
    assert "already in use" in taken.stderr
    assert fleet["page"].stop() == 0
    browser.shows("#notices", "The dashboard has stopped.")


def test_a_run_keeps_its_page_and_writes_the_same_charts(fleet, browser, tmp_path):
    job = toy.write_job(tmp_path, 12, name=MARKUP)
    options = "--devices", 3, "--trainer", toy.TRAINER, "--dashboard", "--port", 0, "--out", "out"
    run = fleet.start("run", "run", job, *options)
    wait_for(lambda: "The dashboard stays" in run.output)

    browser.get(url_of(run))
    browser.shows("#census", "3 known")
    live = browser.texts("#job, #tiles, .chart, #timeline")
    assert browser.texts("#source, #notices") == ["Run ended", ""]
    assert run.stop() == 0

    browser.get((tmp_path / "out" / "report.html").as_uri())
    assert browser.texts("#job, #tiles, .chart, #timeline") == live
    assert browser.texts("h1") == [MARKUP]
    history = json_lines((tmp_path / "out" / "history.jsonl").read_text())
    traffic = sum(line["bytes_up"] + line["bytes_down"] for line in history)
    browser.shows("#tiles", f"Traffic {traffic / 1000:.3g} kB")


def long_history(rounds):
    """With one bad round."""
    same = {"job": "j", "outcome": "committed", "closed_by": "count", "requests": 9, "updates": 8}
    same |= {"examples": 1, "servers": {"s1": 8}, "primary": "s1", "seconds": 2, "time": 1.8e9}
    same |= {"thresholds": {"devices": 9, "seconds": 30}, "first_trigger": 0.5, "scaled": 0}
    same |= {"bytes_up": 1000, "bytes_down": 500, "faults": {"d1": MARKUP}, "digest": "0"}
    for n in range(1, rounds + 1):
        metrics = {"accuracy": 0.0 if n == 4321 else 0.9, MARKUP: n, "__proto__": 1}
        yield Summary(round=n, metrics=metrics, refused={MARKUP: 1}, epsilon=n / 2000, **same)


def test_a_long_history_is_thinned_and_loses_no_outlier(browser, tmp_path):
    status = {"leader": "c", "phase": "finished", "warnings": [MARKUP], "devices_online": 9}
    status["progress"] = None
    status["job"] = {"name": "long", "rounds": 10_000, "committed": 10_000}
    (tmp_path / "report.html").write_bytes(report(status, list(long_history(10_000))))
    browser.get((tmp_path / "report.html").as_uri())

    path = browser.find_element("css selector", "#curves path").get_attribute("d")
    heights = [json.loads(point.split()[1]) for point in path[1:].split("L")]
    assert len(heights) < 1000
    assert heights.count(max(heights)) == 1 and len(set(heights)) == 2
    assert MARKUP in browser.texts("#curves h2")
    assert browser.texts("#refusals td") == [MARKUP, "10,000", "round 10,000: d1"]
    browser.shows("#tiles", "Privacy spent ε 5")
    before, after = (part.size["width"] for part in browser.find_elements("css selector", FIRST))
    assert after == pytest.approx(3 * before, abs=3)
    browser.find_element("id", "earlier").send_keys(Keys.HOME)
    assert numbers_of_rounds(browser) == list(range(10, 0, -1))
