import numpy as np
import onnx
import pytest

from fedbus.job.file import job_from
from fedbus.job.submission import prepare
from fedbus.job.warm_start import warm_start
from fedbus_core.brief import Brief
from fedbus_core.errors import FedbusError
from tests.networks import mlp


def submission(folder, sizes, seed, freeze=()):
    (folder / "m.onnx").write_bytes(mlp(sizes, seed))
    job = job_from({"rounds": 1, "model": {"file": "m.onnx", "freeze": list(freeze)}})
    return prepare(job, folder)


def tensors(file):
    initializers = onnx.load_from_string(file).graph.initializer
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in initializers}


def test_every_tensor_is_inherited_whichever_job_freezes_it(tmp_path):
    earlier = submission(tmp_path, [4, 5, 6, 2], 1, ["dense2.*", "dense3.bias"])
    new = submission(tmp_path, [4, 5, 6, 2], 2, ["dense1.*", "dense2.weight"])

    started = warm_start(new, earlier.brief, earlier.weights)

    brief = Brief.decode(started.brief.encode())
    file = brief.plan.inference_file(brief.manifest.unpack(started.weights), {})
    np.testing.assert_equal(tensors(file), tensors(mlp([4, 5, 6, 2], 1)))


@pytest.mark.parametrize(
    ("sizes", "fault"),
    [
        ([4, 5, 3], r"'dense2.weight' is float32 \[2, 5\] there, and float32 \[3, 5\] in m.onnx"),
        ([4, 5, 2, 2], "'dense3.weight' is not in its model"),
        ([4, 5], "'dense2.weight' is not in m.onnx"),
    ],
)
def test_a_tensor_that_does_not_match_is_named(tmp_path, sizes, fault):
    earlier = submission(tmp_path, [4, 5, 2], 1)
    with pytest.raises(FedbusError, match=fault):
        warm_start(submission(tmp_path, sizes, 1), earlier.brief, earlier.weights)


def test_classes_in_another_order_are_refused(tmp_path):
    (tmp_path / "m.onnx").write_bytes(mlp([4, 2]))
    earlier, new = (
        prepare(
            job_from({"rounds": 1, "model": {"file": "m.onnx"}, "data": {"classes": c}}), tmp_path
        )
        for c in (["ok", "bad"], ["bad", "ok"])
    )
    with pytest.raises(FedbusError, match=r'classes = \["ok", "bad"\]'):
        warm_start(new, earlier.brief, earlier.weights)
