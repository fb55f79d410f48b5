"""`[data] files` selects among a device's files, and reaches no others."""

import numpy as np
import pytest

import fedbus
from fedbus.runner.job_from_data import complete_job
from fedbus_core.errors import DeviceError
from fedbus_core.settings.data import DataSettings
from fedbus_core.settings.job import Job
from tests.edge_client.data.test_source import log

NAMES = "pump.csv", "pump/a.csv", "pump/2026/b.csv", "pumps/c.csv", "fan/a.csv", "fan/.d/e.csv"


@pytest.fixture
def data(tmp_path):
    """Each file's examples are its number. One more lies beside the device's data."""
    for number, name in enumerate((*NAMES, "../secret.csv")):
        (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        log(path, [number] * 4)
    return tmp_path / "data"


def loaded(path, files):
    x, _ = fedbus.load_data(path, {"files": files, "target": "label", "holdout": 0})
    return np.unique(x[:, 0]).tolist()


@pytest.mark.parametrize(
    ("files", "numbers"),
    [
        (None, [0, 1, 2, 3, 4]),
        ("pump/*", [1, 2]),
        ("./pump/", [1, 2]),
        ("pump/*.csv", [1]),
        ("*.csv", [0]),
        ("pump*", [0, 1, 2, 3]),
        ("**/a.csv", [1, 4]),
        ("pump/**/*.csv", [1, 2]),
        (["fan", "pump.csv", "fan/a.csv"], [0, 4]),
    ],
)
def test_patterns_select_files_and_whole_folders(data, files, numbers):
    assert loaded(data, files) == numbers


def test_a_linked_folder_is_selected_by_either_name_and_read_once(data):
    (data / "pump/now").symlink_to(data / "pump/2026")
    (data / "pump/2026/up").symlink_to(data / "pump")
    assert loaded(data, "**/now/*.csv") == [2]
    x, _ = fedbus.load_data(
        data, {"files": ["pump/2026/*.csv", "**/now/*.csv"], "target": "label", "holdout": 0}
    )
    assert len(x) == 4


@pytest.mark.parametrize(
    "files", ["../*", "pump/../../*", "/etc/*", "~/*", "C:\\*", ["a", "..\\b"]]
)
def test_a_pattern_that_leads_outside_is_refused(data, files):
    with pytest.raises(fedbus.FedbusError, match="leads out of the agent's --data"):
        loaded(data, files)


@pytest.mark.parametrize("files", ["motor/*", ".?/secret.csv", "[.][.]/*", "fan/.d/*"])
def test_a_pattern_that_matches_no_listed_file_gives_no_data_with_the_cause(data, files):
    with pytest.raises(DeviceError, match=r"matches \[data\] files") as raised:
        loaded(data, files)
    assert raised.value.kind == "no_data"


def test_a_device_with_one_file_has_it_only_for_jobs_that_name_it(data):
    assert loaded(data / "pump.csv", "pump*") == [0]
    with pytest.raises(DeviceError, match="matches"):
        loaded(data / "pump.csv", "fan*")


def test_an_agent_that_would_read_all_files_is_left_out():
    assert DataSettings(files="pump/*").goes_beyond_first_release


def test_a_run_takes_features_from_the_selected_files_of_each_device(tmp_path):
    for name, header in ("d0/fan/a.csv", "rpm,label"), ("d1/pump/a.csv", "flow,label"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"{header}\n1,0\n2,1\n")
    job = Job(rounds=1, model={"file": "m.onnx"}, data={"files": "pump/*", "target": "label"})
    assert complete_job(job, tmp_path).data.features == ("flow",)
    assert complete_job(job, tmp_path / "d0/fan/a.csv").data.files is None
