import numpy as np
import pytest

from fedbus_core.errors import DeviceError
from fedbus_core.onnx.plan import X
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.arrays import load_data
from fedbus_edge_client.data.source import DataSource

SETTINGS = DataSettings(features=["flow", "Druck ü/bar"], mean=[40, 4], scale=[12, 0.5], holdout=0)


@pytest.fixture(params=["csv", "npz"])
def save(request, tmp_path):
    def write(x):
        path = tmp_path / f"log.{request.param}"
        if request.param == "npz":
            np.savez(path, x=x)
        else:
            np.savetxt(path, x, "%.3f", ",", header="flow,Druck ü/bar", comments="")
        return path

    return write


def sound():
    return np.random.default_rng(0).normal([40, 4], [12, 0.5], (200, 2))


@pytest.mark.parametrize(
    ("column", "factor", "offset", "kind"),
    [
        (0, 0, -999, "out_of_scale:flow"),
        (0, 0, 1023, "out_of_scale:flow"),
        (1, 100, 0, "out_of_scale:Druck_u_bar"),
    ],
)
def test_coded_stuck_or_mis_scaled_sensor_is_named(save, column, factor, offset, kind):
    x = sound()
    x[:, column] = x[:, column] * factor + offset
    with pytest.raises(DeviceError) as caught:
        load_data(save(x), SETTINGS)
    assert caught.value.kind == kind


def test_occasional_code_is_counted_and_a_real_fault_is_kept(save):
    x = sound()
    x[:150, 1] += 30  # 60 deviations
    x[[3, 170], 0] = -999
    dataset = DataSource(save(x), SETTINGS, None).load()
    kept = dataset.train.take(np.arange(len(dataset.train)))[X]
    assert dataset.skipped_rows == 2
    np.testing.assert_allclose(kept, np.delete(x, [3, 170], axis=0), atol=1e-3)


def test_windows_that_are_already_cut_are_checked_by_channel(tmp_path):
    x = sound().reshape(25, 8, 2).swapaxes(1, 2).copy()
    x[:20, 1, 5] = -999
    np.savez(tmp_path / "a.npz", x=x)
    with pytest.raises(DeviceError) as caught:
        load_data(tmp_path / "a.npz", SETTINGS.model_copy(update={"features": None}))
    assert caught.value.kind == "out_of_scale:x1"


def test_a_sensor_stuck_near_its_range_is_named_and_a_flag_that_never_changes_is_not(tmp_path):
    x = np.c_[np.random.default_rng(0).normal(4, 0.6, 200), np.ones(200)]
    settings = {"mean": [4, 0.01], "scale": [0.6, 0.1], "holdout": 0}
    np.savez(tmp_path / "flag.npz", x=x, y=np.zeros(200))
    assert len(load_data(tmp_path / "flag.npz", settings)[0]) == 200
    np.savez(tmp_path / "stuck.npz", x=x * [0, 1], y=np.zeros(200))
    with pytest.raises(DeviceError) as caught:
        load_data(tmp_path / "stuck.npz", settings)
    assert caught.value.kind == "out_of_scale:x0"
