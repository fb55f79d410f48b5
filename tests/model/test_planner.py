"""What submit makes of files from other tools, of a job's settings, and of mistakes."""

import json

import numpy as np
import onnx
import pytest

from fedbus import FedbusError
from fedbus_core.tensors.weights import TensorKind
from fedbus_model import networks
from tests.model.harness import Device, assert_close, node, numbers, onnx_file, predict
from tests.networks import mlp

X, LABELS = numbers(12, 4), np.arange(12) % 3
DENSE = {"w": numbers(4, 3), "b": numbers(3)}


def dense(*after, tensors=DENSE, **options):
    """One dense layer, whose output is `z` if more nodes follow."""
    layer = node("Gemm", ["x", "w", "b"], ["z" if after else "y"])
    return onnx_file([layer, *after], (4,), tensors, **options)


def metadata(file):
    return {entry.key: entry.value for entry in onnx.load_from_string(file).metadata_props}


def softmax(z):
    return np.exp(z) / np.exp(z).sum(1, keepdims=True)


@pytest.mark.parametrize("last", ["Identity", "Softmax", "LogSoftmax"])
def test_final_softmax_is_applied_once_and_stays_in_the_file(last):
    file = dense(node(last, ["z"], ["y"]))
    device = Device(file)
    slope = (softmax(X @ DENSE["w"] + DENSE["b"]) - np.eye(3)[LABELS]) / len(X)
    assert_close(device.gradients(X, LABELS)["w"], X.T @ slope)
    assert onnx.load_from_string(device.file()).graph.node[-1].op_type == last


@pytest.mark.parametrize("given", [[1, 5, 2], {"b": 5, "c": 2}, [100, 500, 200]])
def test_class_weights_hold_on_devices_that_each_have_one_class(given):
    device = Device(dense(), class_weights=given, data={"classes": ["a", "b", "c"]})
    x, y = numbers(17, 4), np.repeat([0, 1, 2], [10, 2, 5])  # which those weights balance
    weights = np.array([1, 5, 2])[y, None]
    p = softmax(x @ DENSE["w"] + DENSE["b"])
    pooled = ((p - np.eye(3)[y]) * weights / weights.sum()).sum(0)
    each = [device.gradients(x[y == c], y[y == c])["b"] * np.mean(y == c) for c in range(3)]
    assert_close(sum(each), pooled)
    unweighted = pytest.approx(-np.log(p[range(17), y]).mean())
    assert (device.score(x, y)["loss"], device.train(x, y)) == (unweighted, unweighted)


@pytest.mark.parametrize("loss", ["cross_entropy", "binary_cross_entropy"])
def test_huge_class_weight_lengthens_a_step_eight_times_at_most(loss):
    is_binary = loss.startswith("binary")
    file = mlp([4, 1 if is_binary else 2])
    y = np.ones((12, 1), np.float32) if is_binary else np.ones(12, np.int64)
    heavy = Device(file, loss=loss, class_weights=[1, 1e6]).gradients(X, y)
    assert_close(heavy["dense1.bias"], 8 * Device(file, loss=loss).gradients(X, y)["dense1.bias"])


@pytest.mark.parametrize("last", ["Identity", "Sigmoid"])
def test_binary_loss_with_a_weight_for_faults(last):
    tensors = {"w": numbers(4, 1), "b": numbers(1)}
    file = dense(node(last, ["z"], ["y"]), tensors=tensors)
    device = Device(file, loss="binary_cross_entropy", class_weights={"1": 9})
    y = (LABELS == 0).astype(np.float32)[:, None]
    p = 1 / (1 + np.exp(-(X @ tensors["w"] + tensors["b"])))
    assert device.brief.plan.example.target == "values"
    assert_close(device.gradients(X, y)["w"], X.T @ ((p - y) * np.where(y, 5, 5 / 9)) / len(X))
    scores = device.score(X, y)
    assert {n: scores[n] for n in ("loss", "accuracy", "recall_0", "recall_1")} == pytest.approx(
        {
            "loss": -np.log(np.where(y, p, 1 - p)).mean(),
            "accuracy": ((p > 0.5) == y).mean(),
            "recall_0": (p[y == 0] < 0.5).mean(),
            "recall_1": (p[y == 1] > 0.5).mean(),
        },
        rel=1e-5,
    )


def test_losses_on_logits_stay_finite_when_the_model_is_sure_and_wrong():
    x, file = X * 1000, dense(node("Sigmoid", ["z"], ["y"]))
    z = x @ DENSE["w"] + DENSE["b"]
    score = Device(file, loss="binary_cross_entropy").score(x, (z < 0).astype(np.float32))
    assert score["loss"] == pytest.approx(np.abs(z).mean(), rel=1e-4)
    loss = Device(dense()).score(x, z.argmin(1))["loss"]
    assert loss == pytest.approx(np.ptp(z, axis=1).mean(), rel=1e-4)


def test_mae():
    device, y = Device(dense(), loss="mae"), numbers(12, 3)
    error = X @ DENSE["w"] + DENSE["b"] - y
    assert_close(device.gradients(X, y)["w"], X.T @ np.sign(error) / error.size)
    assert device.score(X, y) == pytest.approx(
        dict.fromkeys(["loss", "mae"], np.abs(error).mean())
        | {"rmse": np.sqrt((error**2).mean(0)).mean()}
    )


def test_dropout_follows_the_seed_and_is_off_in_scoring():
    width = 20_000
    nodes = [node("Mul", ["x", "w"], ["a"]), node("Dropout", ["a", "ratio", "on"], ["y"])]
    tensors = {"w": np.full(width, 2, np.float32), "ratio": np.float32(0.2), "on": True}
    file, x = onnx_file(nodes, (width,), tensors), np.ones((1, width), np.float32)

    def changes(seed, epochs=1):
        device = Device(file, loss="mae")
        device.train(x, 0 * x, seed, learning_rate=width / 100, epochs=epochs)
        return 100 * (2 - device.weights["w"])

    assert set(changes(0).round(3)) == {0, 1.25}
    assert (changes(0) == 0).mean() == pytest.approx(0.2, abs=0.02)
    assert (changes(0) == changes(0)).all()
    assert (changes(0) != changes(1)).mean() == pytest.approx(0.32, abs=0.03)
    assert (changes(0, epochs=2) == 0).mean() == pytest.approx(0.04, abs=0.01)
    device = Device(file, loss="mae")
    assert device.score(x, 0 * x)["loss"] == pytest.approx(2)
    assert (predict(device.file(), x)[0] == 2).all()


def batch_norm(**options):
    ones, zeros = np.ones(4, np.float32), np.zeros(4, np.float32)
    graph = [node("BatchNormalization", ["x", "ones", "zeros", "zeros", "ones"], ["y"], **options)]
    return onnx_file(graph, (4,), {"ones": ones, "zeros": zeros})


def test_merged_batch_norm_tensors_are_separated_and_statistics_are_unbiased():
    device = Device(batch_norm(momentum=0.0), loss="mse")
    kinds = {tensor.name: tensor.kind for tensor in device.brief.manifest.tensors}
    assert kinds == dict.fromkeys(["ones", "zeros"], TensorKind.TRAINED) | dict.fromkeys(
        ["zeros#2", "ones#2"], TensorKind.STATISTIC
    )
    device.train(X + 1000, X, weight_decay=0.5)
    assert_close(device.weights["zeros#2"], X.mean(0) + 1000)
    assert_close(device.weights["ones#2"], X.var(0, ddof=1), tolerance=1e-3)


@pytest.mark.parametrize(("mean", "count"), [(0, 1), (4, 3)])
def test_device_reports_its_own_batch_norm_mean_even_from_one_example(mean, count):
    device, x = Device(batch_norm(momentum=0.0), loss="mse"), np.full((count, 4), mean, "f4")
    device.train(x, x)
    assert device.weights["zeros#2"].tolist() == [mean] * 4
    assert device.weights["ones#2"].tolist() == [0] * 4


def test_batch_norm_never_sees_a_last_batch_of_one():
    device = Device(batch_norm(momentum=0.0), loss="mse")
    device.train(X, X, batch_size=11)
    assert_close(device.weights["ones#2"], X.var(0, ddof=1))


def test_variance_of_a_batchnorm_spelled_out_in_arithmetic_does_not_train():
    nodes = [
        node("Reshape", ["variance", "row"], ["shaped"]),
        node("Add", ["shaped", "epsilon"], ["safe"]),
        node("Sqrt", ["safe"], ["deviation"]),
        node("Div", ["z", "deviation"], ["y"]),
    ]
    norm = {"variance": np.float32([1, 2, 3]), "epsilon": np.float32(1e-3), "row": [1, 3]}
    device = Device(dense(*nodes, tensors=DENSE | norm, producer="jax2onnx"))
    assert device.gradients(X, LABELS).keys() == {"w", "b"}


def test_keras_graph_gets_its_zero_biases_back():
    nodes = [
        node("Transpose", ["x"], ["first"], perm=[0, 2, 1]),
        node("Conv", ["first", "conv/kernel:0"], ["maps"], auto_pad="SAME_UPPER"),
        node("Relu", ["maps"], ["active"]),
        node("Reshape", ["active", "flat"], ["rows"]),
        node("MatMul", ["rows", "dense/kernel:0"], ["z"]),
        node("Softmax", ["z"], ["y"]),
    ]
    tensors = {
        "conv/kernel:0": numbers(4, 2, 3),
        "dense/kernel:0": numbers(20, 3),
        "flat": [-1, 20],
    }
    file, x = onnx_file(nodes, (5, 2), tensors, opset=15, producer="tf2onnx"), numbers(12, 5, 2)
    device = Device(file)
    assert "Restored 2 biases" in device.submission.describe()
    probabilities = predict(device.file(), x)[0]
    gradients = device.gradients(x, LABELS)
    assert_close(gradients["dense/kernel:0#bias"], (probabilities - np.eye(3)[LABELS]).mean(0))
    assert gradients["conv/kernel:0#bias"].all()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("classes", [2, 3])
def test_scikit_learn_pipeline_takes_the_step_that_scikit_learn_takes(classes):
    skl2onnx = pytest.importorskip("skl2onnx")
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    x, y = X * 7 + 3, LABELS % classes
    options = {"solver": "sgd", "momentum": 0, "alpha": 0, "learning_rate_init": 0.1}
    network = MLPClassifier((5,), max_iter=1, random_state=0, **options)
    pipeline = make_pipeline(StandardScaler(), network).fit(x, y)
    device = Device(skl2onnx.to_onnx(pipeline, x[:1]).SerializeToString())
    device.train(x, y)
    network.partial_fit(pipeline[0].transform(x), y)
    labels, maps = predict(device.file(), x)
    assert_close([list(row.values()) for row in maps], pipeline.predict_proba(x))
    assert device.score(x, y)["accuracy"] == pytest.approx((labels == y).mean())


def test_frozen_tensors_travel_once_and_need_no_rule():
    big = numbers(4, 300)
    nodes = [
        node("MatMul", ["x", "base.weight"], ["a"]),
        node("Floor", ["a"], ["b"], name="rounding"),
        node("MatMul", ["b", "head"], ["y"]),
    ]
    file = onnx_file(nodes, (4,), {"base.weight": big, "head": numbers(300, 3)})
    with pytest.raises(FedbusError, match=r"Floor \(node 'rounding'\).*freeze: base.weight"):
        Device(file)
    device = Device(file, freeze=["base.*"])
    brief = device.brief.encode()
    assert list(device.weights) == ["head"]
    assert (brief.count(big.tobytes()), brief.count(device.weights["head"].tobytes())) == (1, 0)
    assert "Frozen: 1,200 numbers in 1 tensor (base.weight)" in device.submission.describe()
    device.train(X, LABELS)
    assert_close(predict(device.file(), X)[0], np.floor(X @ big) @ device.weights["head"])


def test_constants_that_prepare_the_input_do_not_train():
    nodes = [
        node("Sub", ["x", "mean"], ["a"]),
        node("Div", ["a", "std"], ["c"]),
        node("Gemm", ["c", "w", "b"], ["y"]),
    ]
    device = Device(onnx_file(nodes, (4,), DENSE | {"mean": numbers(4), "std": numbers(4, seed=1)}))
    assert list(device.weights) == ["w", "b"]
    assert "Not trainable: 8 numbers in 2 tensors (mean, std)" in device.submission.describe()


@pytest.mark.parametrize(
    ("shape", "window", "column"),
    [
        ((3,), None, (3,)),
        ((3, 5), 5, (3, 1)),
        ((5, 3), 5, (3,)),
        ((3, 3), 3, (3, 1)),
        ((1, 3, 5), 5, (3, 1)),
        ((3, 4, 3), None, (3, 1, 1)),
        ((4, 4, 3), None, (3,)),
    ],
)
def test_scaling_is_part_of_every_graph(shape, window, column):
    mean, scale = np.array([10, 20, 30], np.float32), np.array([1, 2, 4], np.float32)
    nodes = [node("Flatten", ["x"], ["a"]), node("MatMul", ["a", "w"], ["y"])]
    file, x = onnx_file(nodes, shape, {"w": numbers(np.prod(shape), 3)}), numbers(12, *shape)
    raw = x * scale.reshape(column) + mean.reshape(column)
    plain = Device(file)
    scaled = Device(file, data={"mean": mean.tolist(), "scale": scale.tolist(), "window": window})
    assert_close(scaled.gradients(raw, LABELS)["w"], plain.gradients(x, LABELS)["w"])
    assert scaled.score(raw, LABELS) == pytest.approx(plain.score(x, LABELS), rel=1e-4)
    assert_close(predict(scaled.file(), raw)[0], predict(plain.file(), x)[0])


SCALING = {"mean": [5, 6, 7, 8], "scale": [1, 10, 100, 1000]}
RAW = (X * SCALING["scale"] + SCALING["mean"]).astype(np.float32)


def test_autoencoder_file_gives_a_reconstruction_a_score_and_the_threshold():
    file = mlp([4, 2, 4])
    device = Device(file, autoencoder=True, anomaly_quantile=0.75, data=SCALING)
    scores, scaled = device.score(RAW), predict(file, X)[0]
    exported = device.file(**scores)
    reconstruction, score = predict(exported, RAW)
    assert_close(reconstruction, scaled * SCALING["scale"] + SCALING["mean"])
    assert_close(score, ((scaled - X) ** 2).mean(1))
    assert scores["loss"] == pytest.approx(score.mean())
    assert (score > float(metadata(exported)["anomaly_threshold"])).mean() == 0.25


@pytest.mark.parametrize("data", [SCALING, {}])
@pytest.mark.parametrize("autoencoder", [False, True])
def test_exported_model_can_start_the_next_job(data, autoencoder):
    y = None if autoencoder else LABELS
    first = Device(mlp([4, 2, 4]), autoencoder=autoencoder, data=SCALING)
    first.train(RAW, y)
    second = Device(first.file(anomaly_threshold=1), autoencoder=autoencoder, data=data)
    assert second.weights.keys() == first.weights.keys()
    assert second.score(RAW, y) == pytest.approx(first.score(RAW, y))
    assert second.file() == first.file()


def test_names_of_features_and_classes_are_in_the_file():
    data = {"features": ["a", "b", "c", "°C"], "classes": ["ok", "worn", '"broken"']}
    found = metadata(Device(dense(), data=data).file())
    assert {key: json.loads(found[key]) for key in data} == data


@pytest.mark.parametrize("opset", [7, 11, 17, onnx.defs.onnx_opset_version()])
def test_any_opset_and_a_fixed_batch_train_alike(opset):
    gradients = Device(dense(opset=opset, batch=1)).gradients(X, LABELS)
    assert_close(gradients["w"], Device(dense()).gradients(X, LABELS)["w"])


def with_side_file(folder, location):
    model = onnx.load_from_string(dense())
    folder.mkdir()
    onnx.save(
        model, folder / "m.onnx", save_as_external_data=True, location="side", size_threshold=0
    )
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


def test_side_file_is_read_and_not_named_in_the_plan(tmp_path):
    device = Device(with_side_file(tmp_path / "model", "side"))
    assert (device.weights["w"] == DENSE["w"]).all()
    assert b"side" not in device.file()


@pytest.mark.parametrize("location", ["../other/side", "{tmp}/other/side", "link", "missing"])
def test_side_file_outside_the_models_folder_is_refused(tmp_path, location):
    with_side_file(tmp_path / "other", "side")
    path = with_side_file(tmp_path / "model", location.format(tmp=tmp_path))
    (path.parent / "link").symlink_to(tmp_path / "other" / "side")
    with pytest.raises(FedbusError, match="side file"):
        Device(path)


ONE = {"w": numbers(4, 1), "b": numbers(1)}
MISTAKES = [
    (b"", {}, "no ONNX graph"),
    (b"not a model at all", {}, "not an ONNX file"),
    (dense()[:-30], {}, "not an ONNX file"),
    ("nowhere.onnx", {}, "Cannot read"),
    (dense(node("Relu", ["unknown"], ["y"])), {}, "damaged"),
    (dense(node("Sparkle", ["z"], ["y"])), {}, "Sparkle"),
    (dense(node("Gelu", ["z"], ["y"], domain="com.microsoft")), {}, "only standard ONNX"),
    (dense(node("Reshape", ["z", "s"], ["y"]), tensors=DENSE | {"s": [5, 3]}), {}, "free batch"),
    (dense(node("ReduceSum", ["z"], ["y"])), {}, "no row for each example"),
    (dense(), {"output": "logits"}, "outputs of numbers are 'y'"),
    (dense(node("Sigmoid", ["z"], ["y"])), {}, 'loss = "binary_cross_entropy"'),
    (dense(tensors=ONE), {}, "one output for each class"),
    (dense(tensors=DENSE | {"b": np.full(3, np.nan, np.float32)}), {}, "'b' holds NaN"),
    (dense(), {"freeze": ["conv*"]}, "matches no tensor"),
    (dense(), {"freeze": ["*"]}, "Freeze less"),
    (dense(), {"autoencoder": True}, "must match its input"),
    (dense(), {"class_weights": [1, 2]}, "each of 3 classes"),
    (dense(), {"class_weights": {"falut": 2}}, "'falut' is not a class"),
    (dense(), {"class_weights": [1, 2, 3], "loss": "mse"}, "one class for each example"),
    (dense(), {"data": {"classes": ["a", "b"]}}, "lists 2 classes"),
    (dense(), {"data": {"mean": [1, 2]}}, "one for each feature"),
    (batch_norm(), {"train": {"batch_size": 1}}, "several examples"),
]


@pytest.mark.parametrize(("file", "job", "message"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_mistake_is_refused_with_its_cause(file, job, message):
    with pytest.raises(FedbusError, match=message):
        Device(file, **job)


def test_ready_made_networks_follow_their_seed_and_learn():
    assert mlp([4, 3], 1) == mlp([4, 3], 1) != mlp([4, 3], 2)
    waves = np.sin(np.arange(16) * (LABELS[:, None, None] + 1) + X[:, :2, None], dtype=np.float32)
    for file, x in ((mlp([4, 32, 3]), X), (networks.cnn1d(2, 16, 3), waves)):
        onnx.checker.check_model(onnx.load_from_string(file), full_check=True)
        device = Device(file)
        device.train(x, LABELS, epochs=300, learning_rate=0.2)
        assert device.score(x, LABELS)["accuracy"] == 1


def test_plan_is_the_same_where_numpy_counts_in_32_bits(monkeypatch):
    file = networks.cnn1d(2, 16, 3)
    usual = Device(file).submission.brief.encode()
    arange = np.arange
    monkeypatch.setattr(np, "arange", lambda *given: arange(*given, dtype=np.int32))
    assert Device(file).submission.brief.encode() == usual


def test_tensor_of_32_bit_integers_in_a_file_keeps_its_type():
    nodes = [
        node("Cast", ["x"], ["whole"], to=onnx.TensorProto.INT32),
        node("Add", ["whole", "offset"], ["sum"]),
        node("Cast", ["sum"], ["moved"], to=onnx.TensorProto.FLOAT),
        node("Gemm", ["moved", "w", "b"], ["y"]),
    ]
    file = onnx_file(nodes, (4,), DENSE | {"offset": np.arange(4, dtype=np.int32)})
    assert_close(predict(Device(file).file(), X)[0], predict(file, X)[0])
