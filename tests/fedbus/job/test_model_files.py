from pathlib import Path

import numpy as np
import pytest

from fedbus import FedbusError
from fedbus.job.model_files import read_weights, write_model
from fedbus.job.submission import prepare
from fedbus_core import limits
from fedbus_core.brief import Brief
from fedbus_core.settings.job import Job
from fedbus_core.tensors.weights import Manifest
from tests.model.harness import Device, numbers, predict
from tests.networks import mlp

WEIGHTS = {
    "file": numbers(2, 3),
    "allow_pickle": np.arange(3, dtype=np.float16),
    "dense/kernel:0": np.array([0.1], np.float64),
    "mask.npy": np.array([True, False]),
    "steps": np.array(7, np.int64),
    "bn.running_mean": numbers(2),
}


def bare(path, weights=WEIGHTS):
    manifest = Manifest.of(weights)
    brief = Brief(job=Job(rounds=1, model={"file": "w.npz"}), manifest=manifest)
    write_model(path, brief, manifest.pack(weights), {})


def submit(path, **model):
    return prepare(Job(rounds=1, model={"file": path.name, **model}), path.parent)


@pytest.mark.parametrize("name", ["w.npz", "w.safetensors", "W.NPZ"])
def test_names_dtypes_and_shapes_come_back_unchanged(name, tmp_path):
    bare(tmp_path / name)
    submission = submit(tmp_path / name)
    found = submission.brief.manifest.unpack(submission.weights)
    assert submission.brief.plan is None
    assert found.keys() == WEIGHTS.keys()
    for key, array in WEIGHTS.items():
        np.testing.assert_array_equal(found[key], array, strict=True)
    assert "Statistics: 2 numbers in 1 tensor (bn.running_mean)" in submission.describe()


def test_numpy_reads_what_is_written(tmp_path):
    bare(tmp_path / "w.npz")
    assert (np.load(tmp_path / "w.npz")["file"] == WEIGHTS["file"]).all()


def test_every_form_holds_the_frozen_tensors(tmp_path):
    file, x = mlp([4, 5, 3]), numbers(2, 4)
    submission, whole = Device(file, freeze=["dense1.*"]).submission, Device(file).weights
    for name in ("m.onnx", "m.npz", "m.safetensors"):
        write_model(tmp_path / name, submission.brief, submission.weights, {})
    assert (predict((tmp_path / "m.onnx").read_bytes(), x)[0] == predict(file, x)[0]).all()
    for name in ("m.npz", "m.safetensors"):
        np.testing.assert_equal(read_weights(tmp_path / name), whole)


def test_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "w.npz").write_bytes(b"old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(FedbusError, match="No space"):
        bare(tmp_path / "w.npz")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"w.npz": b"old"}


@pytest.mark.parametrize(("name", "message"), [("m.onnx", "bare weights"), ("m.pt", "End it in")])
def test_form_that_cannot_be_written_is_refused(name, message, tmp_path):
    with pytest.raises(FedbusError, match=message):
        bare(tmp_path / name)


def test_file_that_cannot_start_a_job_is_refused(tmp_path, monkeypatch):
    np.savez(tmp_path / "pickled.npz", w=np.array([{}]))
    np.savez(tmp_path / "empty.npz")
    np.savez_compressed(tmp_path / "huge.npz", w=np.zeros(1_000_000))
    (tmp_path / "text.npz").write_text("weights")
    (tmp_path / "text.safetensors").write_text("weights")
    monkeypatch.setattr(limits, "MODEL_BYTES", 1000)
    for name, message in {
        "pickled.npz": "plain arrays",
        "empty.npz": "0 tensors",
        "huge.npz": "holds 8,000,128 bytes",
        "text.npz": "not a valid",
        "text.safetensors": "not a valid",
        "missing.npz": "Cannot read",
        "model.pt": "export_torch",
    }.items():
        with pytest.raises(FedbusError, match=message):
            submit(tmp_path / name)


def test_freeze_needs_a_graph(tmp_path):
    bare(tmp_path / "w.npz")
    with pytest.raises(FedbusError, match="freeze needs an ONNX file"):
        submit(tmp_path / "w.npz", freeze=["file"])


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    bare(Path("~/w.npz"))
    assert list(tmp_path.rglob("*.npz")) == [tmp_path / "home/w.npz"]
