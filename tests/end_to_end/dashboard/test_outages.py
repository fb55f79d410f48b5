"""The page says what is wrong, with the cure, and shows nothing old as new.

One fleet goes through all outages, since starting it takes as long as any of them.
"""

import signal

from tests.end_to_end import toy
from tests.end_to_end.dashboard.overfit import MARKUP
from tests.end_to_end.harness import wait_for
from tests.end_to_end.web import get, url_of
from tests.proxy import Proxy

UNKNOWN = "\N{EN DASH}"
ROUNDS = ".round > :first-child"


def test_the_page_follows_a_fleet_through_outages(fleet, mosquitto, browser):
    mosquitto.stop()
    with Proxy(mosquitto.url) as link:
        page = fleet.start("page", "dashboard", "--port", 0, "--broker", link.url)
        fleet.server("s1"), fleet.server("s2"), fleet.coordinator("c1")
        for id in ("d1", "d2"):
            fleet.agent(id, "--trainer", toy.TRAINER, "--data", fleet.folder, "--tag", f"tag-{id}")
        browser.get(url := url_of(page))
        twin = fleet.start("twin", "dashboard", "--port", url.rpartition(":")[2])

        without_a_broker_nothing_is_known(browser, link)
        mosquitto.start()
        a_job_appears(browser, fleet)
        rounds_that_a_cut_link_has_lost_are_fetched(browser, fleet, link)
        the_devices_stay_current_while_a_server_hangs(browser, fleet)
        lost_daemons_stay_named_until_they_are_back(browser, fleet)

        assert get(f"{url}/live", Host="rebound.example")[0] == 403
        assert get(f"{url}/live?held=many")[0] == 400
        assert twin.wait() == 2 and "already in use" in twin.log
        assert page.stop() == 0
        browser.shows("#notices", "The dashboard does not answer.")


def without_a_broker_nothing_is_known(browser, link):
    browser.shows("#notices", f"Waiting for the broker at {link.url}.")
    browser.shows("#notices", "Check --broker, the network, and that the broker runs.")
    assert browser.texts("#source, h1") == ["No broker", "The job is not known"]
    assert browser.texts("#tiles b") == [UNKNOWN, UNKNOWN]


def a_job_appears(browser, fleet):
    browser.shows("h1", "No job yet")
    browser.shows("#tiles", "Devices online 2 2 servers")
    for round in (3, 6):
        (fleet.folder / f"hold-{round}").touch()
    fleet.command("submit", toy.write_job(fleet.folder, 6, name=MARKUP, seconds=600))
    browser.shows("#meters", "Counter, round 3 2 of 2 requests · 0 updates")
    wait_for(lambda: browser.texts(ROUNDS) == ["2", "1"])
    assert browser.texts("h1, nav a") == [MARKUP]  # with one job there are no tabs
    assert sorted(browser.texts("#members .pill")) == ["leader", "primary", "server"]


def rounds_that_a_cut_link_has_lost_are_fetched(browser, fleet, link):
    link.stall()  # the connection stays open, and nothing passes
    (fleet.folder / "hold-3").unlink()
    said = wait_for(lambda: [text for text in browser.texts("#source") if text != "Live"])
    assert said == ["No broker"]  # and never "No leader"
    browser.shows("#notices", "It has stopped answering. Check the network")
    browser.shows("#devices .age", "as of")
    assert browser.texts("#phase") == ["last known"] and browser.faint_texts() == []
    wait_for(lambda: ("d1", 6) in toy.trainings(fleet.folder))
    link.cut()  # so what the broker has sent meanwhile is lost
    link.resume()
    wait_for(lambda: browser.texts(ROUNDS) == ["5", "4", "3", "2", "1"])
    assert browser.texts("#source") == ["Live"]


def the_devices_stay_current_while_a_server_hangs(browser, fleet):
    fleet["s2"].send(signal.SIGSTOP)  # it leaves no will, and the count waits for it
    fleet["d2"].kill()
    browser.shows("#notices", "Server s2 is gone. Start fedbus server again")
    browser.shows("#devices", "d2 offline")
    wait_for(lambda: browser.texts("#devices .age") == [""])
    for words, found in (("offline", "d2"), ("TAG-d1", "d1")):
        browser.find_element("id", "match").clear()
        browser.find_element("id", "match").send_keys(words)
        wait_for(lambda found=found: browser.texts("#devices td:first-child") == [found])


def lost_daemons_stay_named_until_they_are_back(browser, fleet):
    fleet["s1"].kill()
    browser.shows("#tiles", f"Devices online {UNKNOWN} not known without a server")
    status = fleet.start("status", "status")
    browser.shows("#devices .age", "as of")
    assert browser.texts("#source") == ["No server"]
    status.wait()
    assert "Gone server s1. Start `fedbus server`" in " ".join(status.output.split())
    fleet["c1"].kill()
    browser.shows("#notices", "Coordinator c1 is gone. Start fedbus coordinator again")
    gone = ["c1 coordinator, gone", "s1 server, gone", "s2 server, gone"]
    assert browser.texts("#members tr")[1:] == gone

    fleet["s2"].send(signal.SIGCONT)
    fleet["s1"].start(), fleet["c1"].start()
    wait_for(lambda: "gone" not in " ".join(browser.texts("#members, #notices")))
    assert fleet["s2"].stop() == 0  # with a goodbye, which is no fault
    wait_for(lambda: browser.texts("#members td:first-child") == ["s1", "c1"])
    assert "is gone" not in browser.texts("#notices")[0]
