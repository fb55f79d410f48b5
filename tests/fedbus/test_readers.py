"""Whatever a user's file holds, its reader returns a value or raises an error meant for users."""

import io
import zipfile
from contextlib import suppress

import numpy as np
import onnx
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from fedbus.init.data_profile import profile_data
from fedbus.init.options import InitOptions
from fedbus.job import model_files
from fedbus.job.file import job_from, read_job
from fedbus.job.submission import prepare, unnamed_data
from fedbus_core import limits
from fedbus_core.errors import DeviceError, FedbusError
from fedbus_core.settings.data import DataSettings
from fedbus_core.settings.job import Job
from fedbus_edge_client.data.source import DataSource
from tests.damage import damaged, memory_cap, with_wrong_value
from tests.networks import mlp

ARRAYS = {"x": np.ones((3, 2), np.float32), "y": np.array([0, 1, 0])}
CSV = b'time;a;b;state\n10:00;1,5;"2";ok\n10:01;-3;4e1;fault\n\n10:02;0,25;1.000;ok\n'
DATA = {"target": "state", "features": ["a", "b"], "classes": ["ok", "fault"]}
JOB = b'rounds = 3\n[model]\nfile = "m.onnx"\n[data]\nclasses = ["a", 1]\nholdout = 0.1\n'
many = settings(max_examples=100)


def npz(save=np.savez):
    save(file := io.BytesIO(), **ARRAYS)
    return file.getvalue()


def written(factory, name, content):
    (path := factory.getbasetemp() / name).write_bytes(content)
    return path


def load(path):
    return DataSource(path, DataSettings(**DATA, holdout=0), None).load().train


MODELS = {"m.npz": npz(), "m.safetensors": safetensors.numpy.save(ARRAYS), "m.onnx": mlp([2, 2])}


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=60)
@given(data=st.data())
def test_model_file_is_refused_or_fills_its_manifest(tmp_path_factory, name, data):
    path = written(tmp_path_factory, name, data.draw(damaged(MODELS[name])))
    with suppress(FedbusError):
        submission = prepare(Job(rounds=1, model={"file": name}), path.parent)
        assert len(submission.weights) == submission.brief.manifest.size


@many
@given(damaged(npz()) | damaged(npz(np.savez_compressed)))
def test_npz_data_is_refused_or_unchanged(tmp_path_factory, content):
    with suppress(DeviceError):
        x, *_ = load(written(tmp_path_factory, "d.npz", content)).take(np.arange(3)).values()
        assert x.tolist() == ARRAYS["x"].tolist()


@many
@given(damaged(CSV))
def test_csv_is_refused_or_gives_finite_examples(tmp_path_factory, content):
    path = written(tmp_path_factory, "d.csv", content)
    with suppress(DeviceError):
        x, y = (examples := load(path)).take(np.arange(len(examples))).values()
        assert np.isfinite(x).all() and set(y.tolist()) <= {0, 1}
    with suppress(FedbusError):
        assert profile_data(path, InitOptions(target="state")).examples > 0


@many
@given(damaged(JOB))
def test_job_file_is_read_or_named_in_the_error(tmp_path_factory, content):
    try:
        assert read_job(written(tmp_path_factory, "job.toml", content)).rounds > 0
    except FedbusError as error:
        assert "job.toml" in str(error)


@many
@given(with_wrong_value(Job(rounds=1, model={"file": "m.onnx"}, data=DATA).model_dump()))
def test_job_with_any_value_is_read_or_refused_in_a_line(table):
    try:
        assert job_from(table if isinstance(table, dict) else {}).rounds > 0
    except FedbusError as error:
        assert "\n" not in str(error)


def test_onnx_tensor_without_a_type_is_refused(tmp_path):
    model = onnx.load_from_string(MODELS["m.onnx"])
    model.graph.initializer[0].data_type = 0
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(FedbusError, match=r"m\.onnx is not valid ONNX"):
        prepare(Job(rounds=1, model={"file": "m.onnx"}), tmp_path)


@pytest.mark.parametrize("key", ["features", "classes"])
def test_exported_model_refuses_a_job_that_reorders_its_names(tmp_path, key):
    def submit(data):
        return prepare(Job(rounds=1, model={"file": "m.onnx"}, data=data), tmp_path)

    (tmp_path / "m.onnx").write_bytes(MODELS["m.onnx"])
    first = submit(DATA)
    model_files.write_model(tmp_path / "m.onnx", first.brief, first.weights, {})
    assert submit(DATA).weights == first.weights
    with pytest.raises(FedbusError, match=f'{key} = ."{DATA[key][0]}"'):
        submit(DATA | {key: DATA[key][::-1]})


def test_sample_with_a_repeated_column_is_refused(tmp_path_factory):
    with pytest.raises(FedbusError, match="2 columns named 'a'"):
        profile_data(
            written(tmp_path_factory, "d.csv", CSV.replace(b"a;b", b"a;a")),
            InitOptions(target="state"),
        )


@pytest.mark.parametrize("separator", " ',")
def test_target_with_thousands_separators_is_a_quantity(tmp_path_factory, separator):
    rows = "".join(f'{n % 7}.5,"12{separator}{n:03}"\n' for n in range(31))
    profile = profile_data(
        written(tmp_path_factory, "d.csv", f"a,watts\n{rows}".encode()), InitOptions(target="watts")
    )
    assert (profile.labels, profile.target_mean) == (None, [12_015])


def test_npz_that_inflates_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MODEL_BYTES", limits.MIB)
    np.savez_compressed(tmp_path / "m.npz", w=np.zeros(16 * limits.MIB, np.uint8))
    with memory_cap(limits.MIB), pytest.raises(FedbusError, match="the limit is"):
        model_files.read_weights(tmp_path / "m.npz")


def test_npz_with_too_many_tensors_is_refused_unread(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(limits, "TENSORS", 1)
    with pytest.raises(FedbusError, match="2 tensors; the limit is 1"):
        model_files.read_weights(written(tmp_path_factory, "m.npz", npz()))


@pytest.mark.parametrize("read", [model_files.read_weights, load])
def test_npz_that_claims_more_than_it_holds_is_refused(tmp_path, read):
    with zipfile.ZipFile(tmp_path / "m.npz", "w") as archive, archive.open("x.npy", "w") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (2**50,)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(FedbusError, match=r"m\.npz"):
        read(tmp_path / "m.npz")


@pytest.mark.parametrize("name", ["d.csv", "job.toml", *MODELS])
def test_huge_file_is_refused_in_little_memory(tmp_path, name):
    with (path := tmp_path / name).open("wb") as file:
        file.truncate(2 * limits.MODEL_BYTES)
    read = {"d.csv": load, "job.toml": read_job}.get(name)
    with memory_cap(32 * limits.MIB), pytest.raises(FedbusError, match=r"over|limit|zeros"):
        read(path) if read else prepare(Job(rounds=1, model={"file": name}), tmp_path)


@pytest.mark.parametrize("missing", ["features", "classes", "target"])
def test_submit_names_the_list_that_csv_devices_lack(missing):
    job = Job(rounds=1, model={"file": "m.onnx"}, data=DATA | {missing: None})
    named = [key for key in DATA if f"{key} = " in (unnamed_data(job) or "")]
    assert named == ([] if missing == "target" else [missing])
