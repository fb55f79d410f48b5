import numpy as np
import pytest

from fedbus import FedbusError
from fedbus.job.file import job_from
from fedbus.job.submission import prepare
from fedbus_core.brief import Brief
from fedbus_core.settings.aggregate import AggregateSettings
from fedbus_core.settings.job import Job
from fedbus_core.tensors.weights import Manifest, TensorKind
from fedbus_fl_server.aggregation.optimisers import Optimiser

STATISTICS = [
    *("bn.running_var", "batch_normalization/moving_variance:0", "batch_stats.bn.var"),
    *("batch_stats/BatchNorm_0/mean", "bn1.var.value", "batch_norm/~/var_ema/average", "a.sigma"),
]
TRAINED = ["params.bn.scale", "encoder.mean", "encoder.var.weight", "log_var", "bn.bias"]


def prepared(folder, *patterns):
    np.savez(folder / "w.npz", **dict.fromkeys(STATISTICS + TRAINED, np.ones(2, "f")))
    job = job_from({"rounds": 1, "model": {"file": "w.npz", "statistics": patterns}})
    return prepare(job, folder).brief.manifest


def test_statistics_are_known_by_name_or_marked(tmp_path):
    tensors = prepared(tmp_path, "*.sigma").tensors
    assert [t.name for t in tensors if t.kind == TensorKind.STATISTIC] == STATISTICS


def test_a_pattern_that_matches_nothing_is_refused(tmp_path):
    with pytest.raises(FedbusError, match="'sigma' matches no tensor"):
        prepared(tmp_path, "sigma")


@pytest.mark.parametrize("optimizer", ["avg", "momentum", "adam", "yogi"])
def test_a_variance_that_falls_to_nothing_stays_at_or_above_zero(optimizer):
    before = {"batch_stats.bn.var": np.full(2, 0.1), "batch_stats.bn.mean": np.full(2, 0.1)}
    after = {"batch_stats.bn.var": np.zeros(2), "batch_stats.bn.mean": np.full(2, -0.5)}
    manifest = Manifest.of(before)
    delta = manifest.delta(after, packed := manifest.pack(before)).astype(np.float64)
    optimiser = Optimiser(AggregateSettings(optimizer=optimizer, learning_rate=3), manifest, None)
    weights = manifest.unpack(optimiser.apply(packed, delta.__getitem__))
    assert weights["batch_stats.bn.var"].tolist() == [0, 0]
    assert weights["batch_stats.bn.mean"] == pytest.approx(-0.5)


def test_an_extra_key_that_shadows_a_setting_is_refused_but_a_stored_one_opens():
    fields = {"rounds": 1, "model": {"file": "w.npz"}, "train": {"extra": {"epochs": 0}}}
    with pytest.raises(FedbusError, match=r"epochs under \[train.extra\]"):
        job_from(fields)
    stored = Brief(job=Job(**fields), manifest=Manifest.of({"w": np.ones(1)})).encode()
    assert Brief.decode(stored).job.train.extra == {"epochs": 0}
