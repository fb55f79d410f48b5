"""Trees in a fleet whose devices come and go, fail or lie."""

from pathlib import Path

import numpy as np
import pytest

from fedbus.job.submission import prepare
from fedbus.job.warm_start import warm_start
from fedbus_core.brief import Brief
from fedbus_core.errors import FedbusError
from tests.simulation.statistics import csv_text
from tests.trees.jobs import (
    arrays_of,
    dealt,
    examples_in,
    final_forest,
    grown,
    pumps,
    run_onnx,
    start_job,
    submit,
    tree_job,
)


def released(fleet, device="d0"):
    fleet.wait(lambda: "model.onnx" in fleet[device].disk.files)
    return bytes(fleet[device].disk.files["model.onnx"])


def test_the_reported_metrics_are_those_of_the_released_file(tmp_path):
    job, tables = tree_job(rounds=12), dealt(pumps(1500), 4, "state")
    fleet = start_job(tmp_path, job, tables)
    history = fleet.finish()
    assert [line["trees"] for line in history] == [0] * 5 + [1] * 4 + [2] * 3
    assert ["accuracy" in line["metrics"] for line in history] == [False] * 5 + [True] * 7
    x, y = arrays_of(examples_in(tmp_path, prepare(job, Path()).brief).held_out)
    predicted = run_onnx(released(fleet), x).argmax(1)
    assert fleet.job.scores["accuracy"] == pytest.approx((predicted == y).mean())
    pairs = [(y == label, predicted == label) for label in np.unique(y)]
    f1 = [2 * (true & said).sum() / (true.sum() + said.sum()) for true, said in pairs]
    assert fleet.job.scores["f1"] == pytest.approx(np.mean(f1))
    assert fleet.job.importances.keys() == set(job.data.features) and not fleet.job.notices


def test_devices_are_sampled_leave_and_join_between_levels(tmp_path):
    job = tree_job(rounds=45, round={"devices": 5, "over_select": 1})
    fleet = start_job(tmp_path, job, dealt(pumps(4000), 10, "pressure"))
    fleet["d9"].kill()
    fleet.reach(8)
    fleet["d0"].kill()
    fleet.reach(19)
    fleet["d9"].start()
    fleet.reach(23)
    fleet["d0"].start()
    history = fleet.finish()
    assert max(line["updates"] for line in history) == 5 and fleet.job.scores["accuracy"] > 0.93
    assert released(fleet, "d9") == released(fleet, "d1")


def test_a_device_downloads_only_the_levels_that_it_lacks(tmp_path):
    fleet = start_job(tmp_path, tree_job(rounds=40), dealt(pumps(), 3))
    late = fleet.finish()[-10:]
    assert sum(line["bytes_down"] for line in late) < 3 * late[-1]["size"]


def test_a_worse_forest_is_held_back_and_one_that_goes_on_is_released(tmp_path):
    job = tree_job(rounds=20)
    fleet = start_job(tmp_path, job, dealt(pumps(2000), 4, "state"))
    forest, good, first = final_forest(fleet), released(fleet), fleet.job
    submit(fleet, prepare(tree_job(rounds=6), Path()))
    fleet.finish()
    assert "against" in fleet.job.held_back and released(fleet) == good

    earlier = Brief.decode(fleet.fetch(first.brief))
    submit(fleet, warm_start(prepare(job, Path()), earlier, forest.data))
    assert len(final_forest(fleet)) == 35 and not fleet.job.held_back
    fleet.wait(lambda: released(fleet) != good)
    assert fleet.job.scores["loss"] < first.scores["loss"]
    with pytest.raises(FedbusError, match="its trees need no window"):
        warm_start(prepare(tree_job(data={"window": 4}), Path()), earlier, forest.data)


@pytest.mark.parametrize("secure", [False, True])
def test_stop_keeps_no_forest_that_was_best_only_while_a_device_was_away(tmp_path, secure):
    job = tree_job(rounds=40, stop={"patience": 8}, trees={"secure": secure})
    fleet = start_job(tmp_path, job, dealt(pumps(1600), 4, "state"))
    fleet.reach(2)
    fleet["d3"].kill()
    fleet.reach(30)
    fleet["d3"].start()
    fleet.finish()
    x, y = arrays_of(examples_in(tmp_path, prepare(job, Path()).brief).held_out)
    right = (run_onnx(released(fleet), x).argmax(1) == y).mean()
    assert fleet.job.final_round >= 30 and fleet.job.scores["accuracy"] == pytest.approx(right)


def test_stop_ends_on_the_best_forest(tmp_path):
    table = pumps()
    table["alarm"] = np.random.default_rng(0).permutation(table["alarm"])  # nothing to learn
    job = tree_job("two classes", rounds=300, stop={"patience": 3})
    fleet = start_job(tmp_path, job, dealt(table, 3))
    forest, history = final_forest(fleet), fleet.history()
    losses = [line["metrics"]["loss"] for line in history[5:]]
    assert len(history) < 100 and fleet.job.scores["loss"] == pytest.approx(min(losses))
    assert len(losses) - 1 - np.argmin(losses) >= 3 * 4  # three trees of four levels
    assert len(forest) == np.argmin(losses) and fleet.job.trees == forest.tree_count


def test_a_fleet_whose_features_never_change_is_told_so(tmp_path):
    table = pumps() | {"pressure": np.full(900, 7)}
    job = tree_job(data={"features": ["pressure"], "categories": {}, "holdout": 0})
    fleet = start_job(tmp_path, job, dealt(table, 3))
    fleet.wait(lambda: fleet.state.phase == "stopped")
    assert "nothing to split on" in fleet.job.notice


def test_a_job_that_goes_on_has_its_own_class_weights(tmp_path):
    random = np.random.default_rng(0)
    alarm = np.where(random.random(4000) < 0.1, "yes", "no")
    (path := tmp_path / "d.csv").write_text(csv_text({"flow": random.random(4000), "alarm": alarm}))
    tables = {"data": {"features": ["flow"], "categories": {}}, "trees": {"depth": 1}}
    first = prepare(tree_job("two classes", **tables), Path())
    examples = examples_in(path, first.brief).train
    job = tree_job("two classes", model={"class_weights": {"yes": 9}}, **tables)
    earlier = grown(first.brief, first.weights, examples, 10)
    later = warm_start(prepare(job, Path()), first.brief, earlier)
    model = grown(later.brief, later.weights, examples, 30)
    logits = run_onnx(later.brief.onnx_file(model, {}), arrays_of(examples)[0])[:, 1]
    assert abs(np.median(logits)) < 0.3  # the weight makes the two classes equally likely
