"""`predict --held-out` on the one file that `fedbus run` divided among its devices."""

import numpy as np
import onnx
import pytest

import fedbus
from fedbus.init.options import InitOptions
from fedbus.init.scaffold import init
from fedbus.job.file import job_from, read_job
from fedbus.job.model_files import write_model
from fedbus.job.submission import prepare
from fedbus_core.onnx.usage import SPLIT
from tests.fedbus.test_prediction import seasons

pytestmark = pytest.mark.filterwarnings("ignore:.*Skipped .*gap")


def test_predict_repeats_the_score_of_a_series_that_was_dealt_out(tmp_path):
    data, truth = seasons(tmp_path / "a.csv")
    init(tmp_path / "job", data=data, options=InitOptions(target="load", window=12, horizon=3))
    job = read_job(tmp_path / "job" / "job.toml").model_dump(exclude_unset=True) | {"rounds": 1}
    job["model"]["file"] = str(tmp_path / "job" / job["model"]["file"])
    result = fedbus.run(job, data=data, devices=3, embedded=True, out=tmp_path / "out")
    model = result.paths["model"]

    lines = fedbus.predict(model, data, held_out=True)
    rows, predicted, target = (
        np.array([line[key] for line in lines]) for key in ("line", "prediction", "target")
    )
    assert np.abs(predicted - target).mean() == pytest.approx(result.metrics["mae"], rel=1e-4)
    assert (np.diff(rows) > 0).all()
    np.testing.assert_allclose(target, truth[rows - 2 + 3, 0], atol=0.06)

    with pytest.raises(fedbus.FedbusError, match="the job's stride"):
        fedbus.predict(model, data, held_out=True, stride=99)
    with pytest.raises(fedbus.FedbusError, match="may have been trained on"):
        fedbus.predict(model, seasons(data, 1600)[0], held_out=True)

    # A later job that starts from this model has data of its own.
    later = prepare(job_from(job | {"model": job["model"] | {"file": str(model)}}), tmp_path)
    write_model(tmp_path / "later.onnx", later.brief, later.weights, {})
    assert SPLIT not in {entry.key for entry in onnx.load(tmp_path / "later.onnx").metadata_props}
