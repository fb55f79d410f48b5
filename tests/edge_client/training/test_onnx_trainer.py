import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from fedbus_core import limits
from fedbus_core.errors import DeviceError
from fedbus_core.metrics.names import DETAILED
from fedbus_core.metrics.scored import Scored
from fedbus_core.onnx.plan import Template
from fedbus_core.task import Task
from fedbus_edge_client.training import onnx_steps
from fedbus_edge_client.training.onnx_steps import score_examples
from fedbus_edge_client.training.onnx_trainer import OnnxTrainer
from tests.model.harness import Arrays, Device, assert_close, node, numbers, predict
from tests.networks import mlp

MLP = mlp([4, 8, 3])
X = numbers(200, 4)
Y = X[:, :3].argmax(1)


@pytest.fixture
def data(tmp_path):
    np.savez(tmp_path / "data.npz", x=X, y=Y)
    return tmp_path / "data.npz"


def trained(device, data, seed=0, **config):
    weights = device.brief.manifest.unpack(bytearray(device.submission.weights))
    return OnnxTrainer().train(device.brief, weights, Task(1, "d", data, config, seed))


def flat(result):
    return np.concatenate([array.ravel() for array in result.weights.values()])


def test_device_learns_from_its_file_and_scores_what_it_held_out(data):
    device = Device(MLP, train={"epochs": 20}, data={"holdout": 0.2})
    result = trained(device, data)
    scores = OnnxTrainer().score(device.brief, result.weights, Task(1, "d", data, {})).scores
    assert list(result.metrics) == ["train_loss"]
    assert scores["accuracy"][0] > 0.85
    assert result.examples + scores["accuracy"][1] == len(X)


def test_nothing_held_out_gives_no_scores(data):
    device = Device(MLP, data={"holdout": 0})
    assert OnnxTrainer().score(device.brief, device.weights, Task(1, "d", data, {})) == Scored()


def test_seed_and_the_rounds_config_decide_the_result(data):
    device = Device(MLP)
    usual = flat(trained(device, data))
    assert (flat(trained(device, data)) == usual).all()
    assert (flat(trained(device, data, seed=1)) != usual).any()
    for key, value in {"epochs": 2, "batch_size": 7, "learning_rate": 0.01}.items():
        from_job = flat(trained(Device(MLP, train={key: value}), data))
        assert (flat(trained(device, data, **{key: value})) == from_job).all()
        assert (from_job != usual).any()


def test_every_example_is_used_once_in_an_epoch(monkeypatch):
    monkeypatch.setattr("fedbus_edge_client.training.onnx_steps.FETCH_NUMBERS", 100)
    device = Device(MLP)
    loss = device.train(X, Y, batch_size=7, learning_rate=1e-12)
    assert loss == pytest.approx(device.score(X, Y)["loss"], rel=1e-5)


def test_weights_that_are_no_views_of_one_buffer_train_alike():
    device, loose = Device(MLP), Device(MLP)
    loose.weights = {name: array.copy() for name, array in loose.weights.items()}
    assert device.train(X, Y) == loose.train(X, Y)
    assert all((loose.weights[name] == array).all() for name, array in device.weights.items())


def test_proximal_term_pulls_toward_the_global_model():
    device, plain = Device(MLP), Device(MLP)
    start = {name: array.copy() for name, array in plain.weights.items()}
    device.train(X, Y, epochs=2, proximal=3)
    plain.train(X, Y)
    for name, gradient in plain.gradients(X, Y).items():
        now = plain.weights[name]
        assert_close(device.weights[name], now - 0.1 * (gradient + 3 * (now - start[name])))


def test_adam_has_its_own_default_learning_rate():
    assert Device(MLP, train={"optimizer": "adam"}).brief.job.train.learning_rate == 0.001


def test_recall_is_weighted_by_each_classs_count():
    device = Device(MLP, data={"classes": ["ok", "worn", "unseen"]})
    y, guesses = np.minimum(Y, 1), predict(MLP, X)[0].argmax(1)
    scored = score_examples(device.brief, device.weights, Arrays(X, y))
    assert (scored.examples, scored.errors.tolist()) == (len(y), (guesses != y).tolist())
    assert (scored.truth.tolist(), scored.errors.tolist()) == (y.tolist(), (guesses != y).tolist())
    scores = scored.tally.recalls(device.brief.job)
    assert list(scores) == ["recall_ok", "recall_worn"]
    assert scores["recall_worn"] == pytest.approx(((guesses[y == 1] == 1).mean(), y.sum()))


def test_many_long_class_names_stay_within_the_limits():
    classes = [f"{'x' * 70}{number}" for number in range(200)]
    scores = Device(mlp([4, 200]), data={"classes": classes}).score(X, np.arange(200))
    assert 100 < len(scores) <= limits.METRICS + 3 * DETAILED
    assert max(map(len, scores)) == limits.METRIC_NAME_LENGTH


def test_rows_with_empty_cells_are_reported(tmp_path):
    (tmp_path / "d.csv").write_text("x1,x2,label\n1,2,0\n3,,1\n5,6,1\n")
    device = Device(mlp([2, 2]), data={"target": "label", "holdout": 0})
    assert trained(device, tmp_path / "d.csv").metrics["skipped_rows"] == 1


def test_trainers_on_several_threads_share_one_session(data, monkeypatch):
    devices = [Device(MLP, train={"epochs": 5}) for _ in range(8)]
    opened, open_session = [], onnx_steps.open_session
    monkeypatch.setattr(onnx_steps, "_sessions", type(onnx_steps._sessions)())
    monkeypatch.setattr(onnx_steps, "open_session", lambda *a: opened.append(1) or open_session(*a))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda seed: trained(devices[seed], data, seed), range(8)))
    assert len(opened) == 1
    for seed, result in enumerate(results):
        assert (flat(result) == flat(trained(devices[0], data, seed))).all()


def kind_of_failure(device, data, **config):
    with pytest.raises(DeviceError) as caught:
        trained(device, data, **config)
    return caught.value.kind


def test_failures_have_a_kind(data):
    device = Device(MLP)
    assert kind_of_failure(device, None) == "no_data"
    assert kind_of_failure(device, data, learning_rate=1e30) == "diverged"
    device.brief = device.brief.model_copy(update={"plan": None})
    assert kind_of_failure(device, data) == "no_plan"


def naming_a_file(place):
    tensor = TensorProto(name="t", data_type=1, dims=[1], data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="notes.txt")
    model, holder = onnx.load_from_string(MLP), node("Constant", [], ["t"], value=tensor)
    branch = helper.make_graph([holder], "branch", [], [])
    match place:
        case "initializer":
            model.graph.initializer.append(tensor)
        case "sparse":
            model.graph.sparse_initializer.add(values=tensor)
        case "attribute":
            model.graph.node.append(holder)
        case "subgraph":
            model.graph.node.append(node("If", ["c"], ["t"], then_branch=branch))
        case "function":
            model.functions.add(node=[holder])
        case "op":
            model.graph.node.append(node("EPContext", [], ["t"], domain="com.microsoft"))
    return Template(data=model.SerializeToString(), holes=())


@pytest.mark.parametrize(
    "place", ["initializer", "sparse", "attribute", "subgraph", "function", "op"]
)
def test_graph_that_names_a_file_is_refused(place, data):
    device, graph = Device(MLP), naming_a_file(place)
    plan = device.brief.plan.model_copy(update={"training": graph, "inference": graph})
    device.brief = device.brief.model_copy(update={"plan": plan})
    for use in (lambda: trained(device, data), device.file):
        with pytest.raises(DeviceError, match=r"names a file|not standard"):
            use()


def test_device_needs_no_model_tools_and_sends_no_telemetry(data, tmp_path):
    (tmp_path / "brief").write_bytes(Device(MLP).brief.encode())
    script = """
import os, sys
from pathlib import Path
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
from fedbus_core.brief import Brief
from fedbus_core.metrics.scored import Scored
from fedbus_core.metrics.names import DETAILED
from fedbus_core.task import Task
from fedbus_edge_client.training.onnx_trainer import OnnxTrainer
print("onnxruntime" in sys.modules)
brief = Brief.decode(Path("brief").read_bytes())
weights = brief.manifest.unpack(bytearray(brief.manifest.size))
OnnxTrainer().train(brief, weights, Task(1, "d", Path("data.npz"), {}))
brief.plan.inference_file(weights, {})
print({"onnx", "torch"} & set(sys.modules), os.environ["ORT_DISABLE_TELEMETRY"])
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.split() == ["False", "set()", "1"]
