"""The page says what is wrong, with the cure, and shows nothing old as new."""

import signal

from tests.end_to_end import toy
from tests.end_to_end.dashboard.overfit import MARKUP
from tests.end_to_end.harness import wait_for
from tests.end_to_end.web import get, url_of
from tests.proxy import Proxy

UNKNOWN = "\N{EN DASH}"
ROUNDS = ".round > :first-child"


def test_the_page_follows_a_job_through_a_dead_broker_and_a_cut_link(
    fleet, mosquitto, browser, tmp_path
):
    mosquitto.stop()
    with Proxy(mosquitto.url) as link:
        page = fleet.start("page", "dashboard", "--port", 0, "--broker", link.url)
        fleet.server("s1", "--coordinator")
        for id in ("d1", "d2"):
            fleet.agent(id, "--trainer", toy.TRAINER, "--data", tmp_path)
        browser.get(url := url_of(page))
        browser.shows("#notices", f"Waiting for the broker at {link.url}.")
        browser.shows("#notices", "Check --broker, the network, and that the broker runs.")
        assert browser.texts("#source, h1") == ["No broker", "The job is not known"]
        assert browser.texts("#tiles b") == [UNKNOWN, UNKNOWN]

        mosquitto.start()
        browser.shows("h1", "No job yet")
        fleet.gathered(servers=1, devices=2)
        for round in (3, 6):
            (tmp_path / f"hold-{round}").touch()
        fleet.command("submit", toy.write_job(tmp_path, 6, name=MARKUP, seconds=600))
        browser.shows("#meters", "Counter, round 3 2 of 2 requests · 0 updates")
        wait_for(lambda: browser.texts(ROUNDS) == ["2", "1"])
        assert browser.texts("h1, nav a") == [MARKUP]  # with one job there are no tabs
        assert browser.texts("#members .pill") == ["primary", "leader"]

        link.stall()  # the connection stays open, and nothing passes
        (tmp_path / "hold-3").unlink()
        said = wait_for(lambda: [text for text in browser.texts("#source") if text != "Live"])
        assert said == ["No broker"]  # and never "No leader"
        browser.shows("#notices", "It has stopped answering. Check the network")
        browser.shows("#devices .age", "as of")
        assert browser.texts("#phase") == ["last known"] and browser.faint_texts() == []
        wait_for(lambda: ("d1", 6) in toy.trainings(tmp_path))
        link.cut()  # so what the broker has sent meanwhile is lost
        link.resume()
        wait_for(lambda: browser.texts(ROUNDS) == ["5", "4", "3", "2", "1"])
        assert browser.texts("#source") == ["Live"]

        assert get(f"{url}/live", Host="rebound.example")[0] == 403
        assert get(f"{url}/live?held=many")[0] == 400
        taken = fleet.command("dashboard", "--port", url.rpartition(":")[2], status=2)
        assert "already in use" in taken.stderr
        assert page.stop() == 0
        browser.shows("#notices", "The dashboard does not answer.")


def test_lost_daemons_stay_named_and_the_devices_are_current_or_marked(fleet, browser, tmp_path):
    page = fleet.start("page", "dashboard", "--port", 0)
    for id in ("s1", "s2"):
        fleet.server(id)
    fleet.coordinator("c1")
    for id in ("d1", "d2"):
        fleet.agent(id, "--trainer", toy.TRAINER, "--tag", f"tag-{id}")
    browser.get(url_of(page))
    browser.shows("#tiles", "Devices online 2 2 servers")
    browser.shows("#census", "2 known")

    fleet["s2"].send(signal.SIGSTOP)  # it leaves no will, and the count waits for it
    fleet["d2"].kill()
    browser.shows("#notices", "Server s2 is gone. Start fedbus server again")
    browser.shows("#devices", "d2 offline")
    wait_for(lambda: browser.texts("#devices .age") == [""])
    for words, found in (("offline", "d2"), ("TAG-d1", "d1")):
        browser.find_element("id", "match").clear()
        browser.find_element("id", "match").send_keys(words)
        wait_for(lambda found=found: browser.texts("#devices td:first-child") == [found])

    fleet["s1"].kill()
    browser.shows("#tiles", f"Devices online {UNKNOWN} not known without a server")
    browser.shows("#devices .age", "as of")
    assert "Gone server s1. Start `fedbus server`" in " ".join(
        fleet.command("status").stdout.split()
    )
    fleet["c1"].kill()
    browser.shows("#notices", "Coordinator c1 is gone. Start fedbus coordinator again")
    assert browser.texts("#members tr")[1:] == [
        "c1 coordinator, gone",
        "s1 server, gone",
        "s2 server, gone",
    ]

    fleet["s2"].send(signal.SIGCONT)
    fleet["s1"].start(), fleet["c1"].start()
    wait_for(lambda: browser.texts("#members .pill") == ["server", "server", "leader"])
    assert fleet["s2"].stop() == 0  # with a goodbye, which is no fault
    wait_for(lambda: browser.texts("#members .pill") == ["server", "leader"])
    assert "gone" not in browser.texts("#notices")[0]
