"""All that a fleet has done, as a viewer's kit sees it."""

from selenium.webdriver.support.select import Select

import fedbus
from tests.end_to_end.dashboard import overfit
from tests.end_to_end.dashboard.overfit import MARKUP
from tests.end_to_end.harness import SECONDS, wait_for
from tests.end_to_end.web import url_of
from tests.fleet.secure import SecureFleet

JUNE_2026 = 1_781_520_000  # Unix time, near noon of the 15th


def test_a_viewer_sees_jobs_releases_scores_and_statistics(browser, tmp_path):
    (data := tmp_path / "data").mkdir()
    rows = (f"{n},{'ok' if n % 4 else MARKUP},{JUNE_2026 + 60 * n}\n" for n in range(100))
    (data / "log.csv").write_text("heat,state,time\n" + "".join(rows))
    with SecureFleet(tmp_path) as fleet:
        hub, viewer = fleet.hub, fleet.hub.add("viewer", "tool")
        kits = {id: hub.add("device", id) for id in ("d1", "d2", "d3")}
        holders = {id: hub.add("server", id) for id in ("s2", "s3")}  # a secure job needs three
        fleet.serve()
        for id, kit in holders.items():
            fleet.member("server", id, kit)
        fleet.member("server", "s1", hub.kit("s1"), "--coordinator")
        for id, kit in kits.items():
            options = "--trainer", overfit.TRAINER, "--data", data, "--tag", f"tag-{id}"
            fleet.start(id, "agent", "--kit", kit, "--state", tmp_path / id, *options)
        page = fleet.start("page", "dashboard", "--port", 0, "--kit", viewer)
        fleet.gathered(servers=3, devices=3)
        operator = fedbus.connect(kit=hub.kit("me"), timeout=SECONDS)
        first = overfit.write_job(tmp_path, 2, "release.when = 'always'", name=MARKUP)
        good = operator.submit(first, wait=True)["job"]
        browser.get(url_of(page))
        browser.press("Releases")
        browser.shows(
            "#releases", f"{good}, round 2 accuracy 91.7% · for all devices · held by 3 of 3"
        )

        second = overfit.write_job(
            tmp_path, 3, "train.epochs = 7", "[secure]", name="worse", start=50
        )
        bad = operator.submit(second, wait=True)
        browser.shows("#releases", f"Held back: worse {bad['job']}, since {bad['held_back']}.")
        browser.assert_readable()
        browser.press("Jobs")
        browser.shows("#jobs", f"worse finished held back {bad['job']}")
        browser.press("Releases")
        fleet["d3"].kill()
        operator.release(bad["job"], tags="tag-d3")
        browser.shows("#releases", "for all devices with the tag tag-d3 · held by 0 of 1 device")

        operator.stats("state", plain=True)
        browser.press("Statistics")
        browser.shows("#statistics", "200 rows on 2 devices · no secure aggregation")
        browser.shows("#statistics", "heat a counter 200 0 49.5")
        browser.shows("#statistics", "time times 200 0 Jun 15, 2026")
        browser.shows(".values", f"{MARKUP} 50 25%")
        browser.assert_readable()

        browser.press("Jobs")
        browser.shows("#jobs", f"{MARKUP} finished {good} accuracy 91.7% 2 of 2 model not secure")
        browser.shows("#jobs", f"worse finished {bad['job']} accuracy 75% 3 of 3 model secure")
        browser.shows("#differences", "train.epochs 7 1")
        assert browser.texts("#differences td:first-child") == [
            *("rounds", "train.epochs", "release.when", "secure.min_devices", "initial weights")
        ]
        Select(browser.find_element("id", "compared-metric")).select_by_value("drift")
        browser.shows("#comparison .legend", f"worse53 {MARKUP}2")
        assert len(browser.find_elements("css selector", "#comparison path")) == 2
        browser.assert_readable()

        browser.press("worse")
        browser.shows("#about", f"{bad['job']} · secure aggregation")
        browser.press("Scores")
        browser.shows(".spread", "Secure aggregation hides each device's own score.")

        browser.press("Jobs")
        browser.press(MARKUP)  # it is in the archive
        browser.shows("#job", f"finished {good} · no secure aggregation")
        wait_for(lambda: browser.texts(".round > :first-child") == ["2", "1"])
        browser.press("Scores")
        browser.shows(".spread", "Worst devices")
        assert browser.texts(".spread td")[:2] == ["d1", "75%"]

        browser.press("Overview")
        operator.submit(overfit.write_job(tmp_path, 1, "train.extra.fail_from = 1"))
        with browser.as_phone():
            browser.shows("#devices", "d1 failing: trainer_error:RuntimeError")
            assert browser.fits() and browser.fits("#devices .pill.bad")
