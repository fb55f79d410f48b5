"""Models as people really export them train as their authors meant."""

import copy

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array

import fedbus
from fedbus import FedbusError
from tests.model.harness import Device, assert_close, node, numbers, onnx_file, predict
from tests.model.test_families import exported, family, loss_of, three_steps, torch_onnx_export
from tests.model.test_planner import DENSE, dense

torch = pytest.importorskip("torch")
skl2onnx = pytest.importorskip("skl2onnx")
nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore")

X, LABELS = numbers(12, 4), np.arange(12) % 3


class Ending(nn.Linear):
    def __init__(self, last):
        super().__init__(4, 3)
        self.last = last

    def forward(self, x):
        return self.last(super().forward(x))


SOFTMAXES = {
    "quotient": lambda z: (e := (z - z.amax(1, True)).exp()) / e.sum(1, True),
    "reciprocal": lambda z: z.exp().sum(1, True).reciprocal() * z.exp(),
    "logsumexp": lambda z: (z - z.logsumexp(1, True)).exp(),
    "clipped": lambda z: z.softmax(1).clamp(1e-7, 1),
    "ensemble": lambda z: (z.softmax(1) + (2 * z).softmax(1)) / 2,
    "one against the rest": lambda z: F.normalize(z.sigmoid(), 1),
}
SIGMOIDS = {
    "quotient": lambda z: 1 / (1 + (-z).exp()),
    "odds": lambda z: z.exp() / (1 + z.exp()),
    "tanh": lambda z: z.tanh() * 0.5 + 0.5,
}
LOGITS = {"tanh": torch.tanh, "relu": torch.relu, "small": lambda z: z * 0.05 + 0.5}


def check_ending(last, y, reference, **job):
    torch.manual_seed(0)
    module = Ending(last)
    device = Device(torch_onnx_export(module, X, dynamo=False), **job)
    (loss := reference(module(torch.tensor(X)), torch.tensor(y))).backward()
    assert device.score(X, y)["loss"] == pytest.approx(loss.item(), rel=1e-4)
    for name, gradient in device.gradients(X, y).items():
        assert_close(gradient, module.get_parameter(name).grad, name)
    return device


@pytest.mark.parametrize("name", SOFTMAXES)
def test_softmax_in_any_spelling_is_applied_once(name):
    check_ending(SOFTMAXES[name], LABELS, lambda p, y: F.nll_loss(p.log(), y))


@pytest.mark.parametrize("name", SIGMOIDS)
def test_sigmoid_in_any_spelling_is_applied_once(name):
    y = np.eye(3, dtype=np.float32)[LABELS]
    device = check_ending(SIGMOIDS[name], y, F.binary_cross_entropy, loss="binary_cross_entropy")
    with pytest.raises(FedbusError, match="ends in Sigmoid"):
        Device(device.file())


@pytest.mark.parametrize("name", LOGITS)
def test_logits_that_look_like_probabilities_stay_logits(name):
    y = np.eye(3, dtype=np.float32)[LABELS]
    check_ending(LOGITS[name], y, F.binary_cross_entropy_with_logits, loss="binary_cross_entropy")


def test_spelled_out_softmax_still_learns_when_it_is_sure_and_wrong():
    module = Ending(SOFTMAXES["quotient"])
    z = F.linear(torch.tensor(X * 1000), module.weight, module.bias).detach().numpy()
    score = Device(torch_onnx_export(module, X, dynamo=False)).score(X * 1000, z.argmin(1))
    assert score["loss"] == pytest.approx(np.ptp(z, axis=1).mean(), rel=1e-3)


def from_scikit_learn(estimator, y, **options):
    return skl2onnx.to_onnx(estimator.fit(X, y), X[:1], options=options or None).SerializeToString()


@pytest.mark.parametrize("labels", [["OK", "fault"], ["a", "b", "c"], [3, 5, 10]], ids=str)
def test_logistic_regression_converges_to_what_scikit_learn_finds(labels):
    from sklearn.linear_model import LogisticRegression

    x, y = numbers(60, 4), np.arange(60) % len(labels)
    device = Device(from_scikit_learn(LogisticRegression(), np.array(labels)[y[:12]]))
    assert device.brief.job.data.classes == tuple(map(str, labels))
    device.train(x, y, epochs=400, learning_rate=1)
    best = LogisticRegression(C=np.inf, tol=1e-8).fit(x, np.array(labels)[y])
    found, maps = predict(device.file(), x)
    assert_close([[row[c] for c in labels] for row in maps], best.predict_proba(x), tolerance=1e-3)
    assert found.tolist() == best.predict(x).tolist()


def test_linear_regression_converges_to_what_scikit_learn_finds():
    from sklearn.linear_model import LinearRegression, Ridge

    device, y = Device(from_scikit_learn(Ridge(), X[:, :2]), loss="mse"), numbers(12, 2)
    device.train(X, y, epochs=500, learning_rate=0.3)
    assert_close(predict(device.file(), X)[0], LinearRegression().fit(X, y).predict(X), "", 1e-3)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("kind", ["SGDClassifier", "RidgeClassifier"])
def test_other_linear_classifiers_keep_their_labels_true(kind, classes):
    from sklearn import linear_model

    options = {"loss": "log_loss", "alpha": 1} if kind == "SGDClassifier" else {}
    estimator = getattr(linear_model, kind)(random_state=0, **options)
    has_one_score = (kind, classes) == ("RidgeClassifier", 2)
    file = from_scikit_learn(estimator, LABELS % classes + 1)
    device = Device(file, loss="binary_cross_entropy" if has_one_score else "cross_entropy")
    assert predict(device.file(), X)[0].tolist() == estimator.predict(X).tolist()
    y = X[:, :classes].argmax(1)
    device.train(X, y[:, None].astype("f") if has_one_score else y, epochs=500, learning_rate=1)
    assert predict(device.file(), X)[0].tolist() == (y + 1).tolist()


def test_forest_is_refused_by_name():
    from sklearn.ensemble import RandomForestClassifier

    with pytest.raises(FedbusError, match=r"TreeEnsembleClassifier .* has no gradient"):
        Device(from_scikit_learn(RandomForestClassifier(2), LABELS))


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("classes", [["fault", "OK"], ["fault", "ok"]])
def test_other_classes_than_the_models_own_are_refused(zipmap, classes):
    from sklearn.neural_network import MLPClassifier

    labels = np.where(X[:, 0] > 0, "fault", "OK")
    file = from_scikit_learn(MLPClassifier((3,), max_iter=1), labels, zipmap=zipmap)
    with pytest.raises(FedbusError, match=r'classes = \["OK", "fault"\]'):
        Device(file, data={"classes": classes})


def test_labels_in_a_constant_node_are_the_classes():
    nodes = [node("Constant", [], ["codes"], value=from_array(np.array([30, 10, 20])))]
    nodes += [node("ArgMax", ["y"], ["best"], axis=1), node("Gather", ["codes", "best"], ["code"])]
    model = onnx.load_from_string(dense())
    model.graph.node.extend(nodes)
    model.graph.output.add(name="code")
    assert Device(model.SerializeToString()).brief.job.data.classes == ("30", "10", "20")


def test_run_takes_the_order_of_classes_from_the_model(tmp_path):
    from sklearn.linear_model import LogisticRegression

    x = numbers(200, 4)
    labels = np.where(x[:, 0] > 0, "fault", "OK")
    (tmp_path / "m.onnx").write_bytes(from_scikit_learn(LogisticRegression(), labels[:12]))
    rows = [",".join(map(str, [*row, label])) for row, label in zip(x, labels, strict=True)]
    (tmp_path / "data.csv").write_text("\n".join(["a,b,c,d,state", *rows, ""]))
    job = {"rounds": 8, "model": {"file": str(tmp_path / "m.onnx")}, "data": {"target": "state"}}
    job["train"] = {"learning_rate": 1}
    fedbus.run(job, data=tmp_path / "data.csv", devices=2, out=tmp_path / "out")
    assert (predict((tmp_path / "out/model.onnx").read_bytes(), x)[0] == labels).mean() > 0.9


def test_weights_in_constant_nodes_train():
    constants = [node("Constant", [], [name], value=from_array(w)) for name, w in DENSE.items()]
    file = onnx_file([*constants, node("Gemm", ["x", "w", "b"], ["y"])], (4,), {})
    gradients = Device(file).gradients(X, LABELS)
    for name, expected in Device(dense()).gradients(X, LABELS).items():
        assert_close(gradients[name], expected)


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Parameter(torch.randn(1, 2, 1, 8)), nn.Linear(144, 3)

    def forward(self, x):
        x = F.interpolate(x.view(len(x), 2, 1, 2), size=(8, 8))
        return self.head(torch.cat([self.first.expand(len(x), -1, -1, -1), x], 2).view(len(x), -1))


@pytest.mark.parametrize(
    ("name", "batch", "dynamo"),
    [
        ("lstm", 1, True),
        ("tokens", 1, True),
        ("tokens", 3, False),
        ("groupnorm", 4, False),
        ("transformer", 1, False),
        ("transformer", 2, False),
        ("gru", 1, False),
    ],
)
def test_export_for_one_batch_size_trains_on_any(name, batch, dynamo):
    torch.manual_seed(0)
    module, x, y = (Tokens(), X, LABELS) if name == "tokens" else family(name)
    file = torch_onnx_export(copy.deepcopy(module), x[:batch], dynamo=dynamo, free=())
    freeze = ["positions"] if name == "transformer" else []
    device = Device(file, freeze=freeze, train={"epochs": 3})
    device.train(x, y)
    expected = three_steps(module, x, y, 0.1)(torch.tensor(x)).detach()
    assert_close(predict(device.file(), x)[0], expected, tolerance=1e-3)
    onnx.checker.check_model(onnx.load_from_string(device.file()), full_check=True)


@pytest.mark.parametrize("batch", [1, "declared free"])
def test_reshape_to_one_row_is_freed(batch):
    file = dense(node("Reshape", ["z", "s"], ["y"]), tensors=DENSE | {"s": [1, 3]}, batch=batch)
    assert_close(Device(file).gradients(X, LABELS)["w"], Device(dense()).gradients(X, LABELS)["w"])


def test_model_that_would_mix_up_the_examples_of_a_larger_batch_is_refused():
    nodes = [node("Reshape", ["z", "s"], ["r"]), node("ReduceMax", ["r"], ["m"], name="peak")]
    nodes.append(node("Sub", ["r", "m"], ["y"], name="shift"))
    with pytest.raises(FedbusError, match=r"'shift'.* only on batches of 1"):
        Device(dense(*nodes, tensors=DENSE | {"s": [1, 3]}, batch=1))


class Habits(nn.Module):
    """Uses one BatchNorm twice, keeps another in eval mode, and stops some gradients."""

    def __init__(self):
        super().__init__()
        self.side, self.teacher, self.head = nn.Linear(2, 4), nn.Linear(4, 4), nn.Linear(4, 3)
        self.shared, self.settled = nn.BatchNorm1d(4), nn.BatchNorm1d(4)

    def train(self, mode=True):
        super().train(mode)
        self.settled.eval()
        return self

    def forward(self, x):
        left, right = self.shared(self.side(x[:, :2])), self.shared(self.side(x[:, 2:] * 3 + 1))
        with torch.no_grad():
            hint = self.teacher(x)
        hidden = self.settled(right.relu() + left.relu() + hint)
        hidden = hidden + (hidden.round() - hidden).detach()
        hidden[:, 0] = left.cumsum(1).logsumexp(1)
        return self.head(hidden)


def test_module_with_shared_and_stopped_parts_takes_pytorchs_step(tmp_path):
    torch.manual_seed(0)
    module = Habits().train()
    device = Device(exported(module, X, tmp_path))
    device.train(X, LABELS)
    loss_of(module, X, LABELS).backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    assert "teacher.weight" not in device.weights
    for name, array in (device.brief.frozen_weights() | device.weights).items():
        assert_close(array, module.state_dict()[name], name, tolerance=1e-5)


class StochasticDepth(nn.Linear):
    def forward(self, x):
        kept = x.new_empty(len(x), 1).bernoulli_(0.75) / 0.75 if self.training else 1
        return super().forward(x) * kept


def test_stochastic_depth_drops_in_training_only(tmp_path):
    module, x = StochasticDepth(1, 1, bias=False).eval(), np.ones((4000, 1), np.float32)
    nn.init.ones_(module.weight)
    device = Device(exported(module, x, tmp_path), loss="mse")
    assert device.score(x, x)["loss"] == pytest.approx(0, abs=1e-9)
    assert device.train(x, x) == pytest.approx(1 / 3, abs=0.04)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(context, x, slope):
        context.slope = slope
        return x * 2

    @staticmethod
    def backward(context, dy):
        return dy * context.slope, None


@pytest.mark.parametrize(
    "last", [lambda z: Scaled.apply(z, -1), lambda z: z + torch.no_grad()(torch.tanh)(z)]
)
def test_gradient_that_a_file_cannot_hold_is_refused(last, tmp_path):
    with pytest.raises(FedbusError, match="changes its gradients"):
        exported(Ending(last), X, tmp_path)


def test_own_function_with_the_true_gradient_trains(tmp_path):
    module = Ending(lambda z: Scaled.apply(z, 2))
    loss_of(module, X, LABELS).backward()
    gradients = Device(exported(module, X, tmp_path)).gradients(X, LABELS)
    assert_close(gradients["weight"], module.weight.grad)
