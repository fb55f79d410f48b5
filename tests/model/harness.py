"""Takes a model down the real path: submit, the wire, and a device's steps."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from fedbus.job.submission import prepare
from fedbus_core.brief import Brief
from fedbus_core.onnx.plan import ARRAY, X, Y
from fedbus_core.onnx.session import open_session
from fedbus_core.settings.job import Job
from fedbus_edge_client.training.onnx_steps import score_examples, train_examples

node = helper.make_node


@dataclass
class Arrays:
    x: np.ndarray
    y: np.ndarray | None = None
    others: dict = field(default_factory=dict)

    def __len__(self):
        return len(self.x)

    def take(self, indices):
        arrays = {X: self.x, Y: self.y} | {ARRAY + name: a for name, a in self.others.items()}
        return {key: array[indices] for key, array in arrays.items() if array is not None}


class Device:
    def __init__(self, file, *, data=None, train=None, **model):
        with tempfile.TemporaryDirectory() as folder:
            if isinstance(file, bytes):
                (Path(folder) / "model.onnx").write_bytes(file)
                file = "model.onnx"
            job = Job(
                rounds=1, model={"file": str(file), **model}, data=data or {}, train=train or {}
            )
            self.submission = prepare(job, Path(folder))
        self.brief = Brief.decode(self.submission.brief.encode())
        self.weights = self.brief.manifest.unpack(bytearray(self.submission.weights))

    def train(self, x, y=None, seed=0, others=None, **changes):
        settings = self.brief.job.train.model_copy(update={"batch_size": len(x), **changes})
        return train_examples(self.brief, self.weights, Arrays(x, y, others or {}), settings, seed)

    def gradients(self, x, y=None, others=None):
        """Read off one step so long that the weights' own rounding is lost in it."""
        before = {name: array.copy() for name, array in self.weights.items()}
        self.train(x, y, others=others, learning_rate=1024, epochs=1)
        gradients = {name: (before[name] - self.weights[name]) / 1024 for name in before}
        for name, array in before.items():
            self.weights[name][...] = array
        return gradients

    def score(self, x, y=None, others=None):
        return score_examples(self.brief, self.weights, Arrays(x, y, others or {})).metrics(
            self.brief.job
        )

    def file(self, **scores):
        return self.brief.plan.inference_file(self.weights, scores)


def predict(file, *inputs):
    session = open_session(file)
    names = [info.name for info in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=True)))


def onnx_file(
    nodes, shape, tensors, *, opset=20, batch="batch", producer="", outputs=None, inputs=()
):
    """A graph from the input `x` to the output `y`."""
    graph = helper.make_graph(
        nodes,
        "test",
        [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch, *sizes])
            for name, sizes in {"x": shape, **dict(inputs)}.items()
        ],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, outputs)],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in tensors.items()],
    )
    opsets = [helper.make_opsetid("", opset)]
    if any(node.domain for node in nodes):
        opsets.append(helper.make_opsetid("ai.onnx.ml", 3))
    return helper.make_model(
        graph, opset_imports=opsets, producer_name=producer
    ).SerializeToString()


def numbers(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def assert_close(actual, expected, name="", tolerance=1e-4):
    """Relative to the largest number, since float32 sums lose their small ones."""
    expected = np.asarray(expected)
    assert np.shape(actual) == expected.shape, name
    bound = tolerance * np.abs(expected).max() + 2e-6
    np.testing.assert_allclose(actual, expected, rtol=0, atol=bound, err_msg=name)
