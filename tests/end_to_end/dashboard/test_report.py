"""A run's page and its report, in a real browser."""

import json

import numpy as np
import pytest
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select

from fedbus.dashboard.document import report
from fedbus_core.limits import MATRIX_CLASSES
from fedbus_core.protocol.control import Summary
from tests.end_to_end.dashboard import overfit
from tests.end_to_end.dashboard.overfit import MARKUP
from tests.end_to_end.harness import json_lines, wait_for
from tests.end_to_end.web import url_of

FIRST = ".round:first-child .span div"  # the newest bar, before and after its first trigger
CHARTS = "#job, #tiles, .chart, #timeline"
RUN = "--devices", 3, "--trainer", overfit.TRAINER, "--dashboard", "--port", 0, "--out", "out"


def test_a_run_shows_the_final_model_and_not_a_discarded_one(fleet, browser, tmp_path):
    job = overfit.write_job(tmp_path, 9, "stop.metric = 'error'", "stop.patience = 2", name=MARKUP)
    np.savez(tmp_path / "test.npz", x=np.zeros((200, 1)), y=overfit.LABELS)
    run = fleet.start("run", "run", job, *RUN, "--test", "test.npz")
    wait_for(lambda: "The dashboard stays" in run.output)

    browser.get(url_of(run))
    browser.shows("#census", "3 known")
    live = browser.texts(CHARTS)
    assert browser.texts("#source, nav a") == ["Overview", "Scores", "Run ended"]
    browser.press("Scores")
    browser.shows("#scores", "Worst devices")
    scores = browser.texts("#scores")
    assert run.stop() == 0

    browser.get((tmp_path / "out" / "report.html").as_uri())
    assert browser.texts(CHARTS) == live and browser.texts("#scores") == scores
    assert browser.texts("h1") == [MARKUP]
    history = json_lines((tmp_path / "out" / "history.jsonl").read_text())
    assert history[-1]["metrics"]["test_drift"] > 2  # of a model that was discarded
    traffic = sum(line["bytes_up"] + line["bytes_down"] for line in history)
    browser.shows("#tiles", f"Traffic {traffic / 1000:.3g} kB")

    browser.shows(".metrics", f"Final model of {MARKUP}, round 2 · scored by 3 of 3 devices")
    rows = [" ".join(row.split()[:3]) for row in browser.texts(".metrics tr")]
    assert browser.texts(".metrics th")[:3] == ["Metric", "Held out", "Test"]
    assert {"drift 2 2", "error 0.5 0.5", "margin 0.25 0.25", "speed 102 102"} < {*rows}
    # One device of three gets a quarter of its examples wrong.
    assert "accuracy 91.7% 100%" in rows and "Final model: accuracy 91.7%" in run.output
    assert browser.texts(".matrix tr")[:3] == ["0 1", "0 450 0", "1 50 100"]
    browser.shows(".spread", "Accuracy over 3 devices 75% 100% The median is 100%")
    assert browser.texts(".spread td")[0].endswith("1")

    Select(browser.find_element("id", "other-metric")).select_by_value("speed")
    assert browser.texts("#curves .legend")[-1] == "final model, of round 2 held out102 test102"
    browser.assert_readable()


def test_a_failed_run_says_why_and_spares_an_earlier_report(fleet, browser, tmp_path):
    (out := tmp_path / "out").mkdir()
    for name in ("report.html", "history.jsonl"):
        (out / name).write_text("earlier")
    job = overfit.write_job(tmp_path, 5, "train.extra = { fail_from = 3, unscored = true }")
    run = fleet.start("run", "run", job, *RUN)
    wait_for(lambda: "The dashboard stays" in run.output)
    assert "motor" in run.output and "Wrote out/report-failed.html" in run.output

    for url in (url_of(run), (out / "report-failed.html").as_uri()):
        browser.get(url)
        browser.shows("#notices", "The run failed. 3 rounds in a row were skipped")
        browser.shows("#notices", "the <b>motor</b> is off")
        browser.shows("#meters", "2 of 5 committed")
        assert browser.texts("#source, #phase") == ["Run failed", "failed"]
        # What `train` has returned is no score on held-out data.
        assert browser.texts("#curves .legend") == ["training99%"]
        browser.shows("#tiles", "Training accuracy 99%")
    assert run.stop() == 2
    assert (out / "report.html").read_text() == "earlier"


def write_report(folder, rounds, of_training=None, **more):
    """Of a history that has these rounds, and one bad one."""
    same = {"job": "j", "outcome": "committed", "closed_by": "count", "requests": 9, "updates": 8}
    same |= {"examples": 1, "servers": {"s1": 8}, "primary": "s1", "seconds": 2, "time": 1.8e9}
    same |= {"thresholds": {"devices": 9, "seconds": 30}, "first_trigger": 0.5, "scaled": 0}
    same |= {"bytes_up": 1000, "bytes_down": 500, "faults": {"d1": MARKUP}, "digest": "0"}
    same["of_training"], lines = of_training, []
    for n in rounds:
        metrics = {"accuracy": 0.0 if n == 4321 else 0.9, MARKUP: n, "__proto__": 1}
        lines.append(
            Summary(round=n, metrics=metrics, refused={MARKUP: 1}, epsilon=n / 2e3, **same)
        )
    status = {"leader": "c", "phase": "finished", "warnings": [MARKUP], "warning_codes": ["notice"]}
    status |= {"progress": None, "gone": [], "metrics": metrics, "final_round": n} | more
    status["job"] = {"id": "j", "name": "long", "rounds": n, "committed": n}
    (folder / "report.html").write_bytes(report(status, lines))
    return (folder / "report.html").as_uri()


def test_a_long_history_is_thinned_and_loses_no_outlier(browser, tmp_path):
    browser.get(write_report(tmp_path, range(1, 10_001)))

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
    assert browser.texts(".round > :first-child") == [str(n) for n in range(10, 0, -1)]


def test_rounds_that_the_history_lacks_leave_a_gap(browser, tmp_path):
    browser.get(write_report(tmp_path, [1, 2, 3, 7, 9, 10]))

    paths = browser.find_elements("css selector", ".chart path")
    assert {path.get_attribute("d").count("M") for path in paths} == {3}
    browser.shows("#notices", "The history lacks 4 rounds.")
    browser.shows("#tiles", "Traffic over 9 kB")


def test_a_finished_job_labels_its_figures_of_training(browser, tmp_path):
    browser.get(write_report(tmp_path, [1, 2], of_training=("accuracy",)))

    assert browser.texts("#curves .legend")[0] == "training90%"
    assert browser.texts(".metrics tr")[:2] == [
        "Metric Held out Training",
        "accuracy \N{EN DASH} 90%",
    ]


def test_a_rounds_figures_need_no_mouse(browser, tmp_path):
    browser.get(write_report(tmp_path, range(1, 6)))

    chart = browser.find_elements("css selector", "#curves svg")[1]
    chart.send_keys(Keys.HOME, Keys.RIGHT, Keys.RIGHT)
    assert browser.texts("#curves .legend")[1] == "round 3 held out3"
    browser.find_element("css selector", ".round").send_keys(Keys.TAB)
    browser.switch_to.active_element.send_keys(Keys.ENTER)
    browser.shows("#figures", "Round 4, committed")
    browser.shows("#figures", "First trigger after 500 ms, second after 2 s")


def test_the_largest_matrix_scrolls_within_its_card_on_a_phone(browser, tmp_path):
    matrix = np.eye(MATRIX_CLASSES, dtype=int) * 100
    matrix[0, 1] = 7
    classes = [MARKUP, *map(str, range(1, MATRIX_CLASSES))]
    confusion = {"classes": classes, "matrix": matrix.tolist()}
    browser.get(write_report(tmp_path, [1], confusion=confusion))

    assert browser.texts(".matrix td")[:4] == [MARKUP, "100", "7", "0"]
    with browser.as_phone():
        wait_for(browser.fits)
