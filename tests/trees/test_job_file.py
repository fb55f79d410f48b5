"""What a job file with [trees] implies, and what it refuses."""

from pathlib import Path

import pytest

from fedbus.init.options import InitOptions
from fedbus.init.scaffold import init
from fedbus.job.submission import prepare
from fedbus_core.brief import Brief
from fedbus_core.errors import FedbusError
from tests.simulation.statistics import csv_text
from tests.trees.jobs import pumps, tree_job


@pytest.mark.parametrize("secure", [True, False])
def test_trees_are_secure_unless_the_job_says_otherwise(secure):
    job = tree_job() if secure else tree_job(trees={"secure": False})
    brief = Brief.decode(prepare(job, Path()).brief.encode())
    assert bool(brief.job.secure) == secure and brief.job == job
    assert "trees" in brief.requires().devices


@pytest.mark.parametrize(
    ("tables", "named"),
    [
        ({"train": {"learning_rate": 0.1}}, r"\[train\] is not for"),
        ({"aggregate": {"optimizer": "momentum"}}, r"\[aggregate\] is not for"),
        ({"aggregate": {"method": "median"}}, r"\[aggregate\] is not for"),
        ({"compression": {"upload": "int8"}}, r"\[compression\] is not for"),
        ({"privacy": {"epsilon": 8, "clip": 1}}, r"\[privacy\] is not for"),
        ({"personal": {}}, r"\[personal\] is not for"),
        ({"round": {"max_staleness": 2}}, r"\[round\] max_staleness is not for"),
        ({"data": {"mean": [0, 0, 0, 0]}}, r"\[data\] mean is not for"),
        ({"model": {"file": "model.onnx"}}, r"\[model\] file is not for"),
        ({"model": {"autoencoder": True}}, r"\[model\] autoencoder is not for"),
        ({"model": {"freeze": ["a"]}}, r"\[model\] freeze is not for"),
        ({"model": {"loss": "mae"}}, "mae"),
        ({"model": {"loss": "mse"}}, "Remove one"),
        ({"model": {"class_weights": [1, 2]}}, "2 numbers for 3 classes"),
        ({"model": {"class_weights": {"fault": 2}}}, "'fault'"),
        ({"data": {"classes": None}, "model": {"class_weights": None}}, "needs the classes"),
        ({"data": {"features": None, "categories": None}}, "needs the features"),
        ({"data": {"features": ["mode", *map(str, range(1001))], "window": 2}}, "limit is 7,000"),
        (
            {"data": {"classes": None}, "model": {"class_weights": None, "loss": "mse"}},
            "needs target_mean and target_std",
        ),
        ({"secure": {}, "trees": {"secure": False}}, "disagree"),
        ({"trees": {"max_depth": 3}}, "Did you mean depth"),
        ({"rounds": 5}, "rounds = 5 is too few"),
    ],
)
def test_what_does_not_apply_is_refused_by_name(tables, named):
    with pytest.raises(FedbusError, match=named):
        prepare(tree_job(**tables), Path())


def test_init_says_when_files_matches_nothing(tmp_path):
    (device := tmp_path / "data" / "d0").mkdir(parents=True)
    (device / "pumps.csv").write_text(csv_text(pumps(50)))
    options = InitOptions(target="state", files=("pumps.csv",))
    with pytest.raises(FedbusError, match=r"matches --files pumps\.csv"):
        init(tmp_path / "job", data=device.parent, options=options, template="trees")
