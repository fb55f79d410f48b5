"""Whole models, exported from PyTorch, train as they do there."""

import copy
import io
import warnings

import numpy as np
import onnx
import pytest

import fedbus
from fedbus import FedbusError
from tests.model.harness import Device, assert_close, numbers, predict

torch = pytest.importorskip("torch")
models = pytest.importorskip("benchmarks.training_models")
nn, F = torch.nn, torch.nn.functional

FAMILIES = {
    "mlp": (lambda: models.mlp(5, 6, 3), (5,)),
    "autoencoder": (lambda: models.autoencoder(5, 8), (5,)),
    "cnn1d": (lambda: models.cnn1d(2, 4, 3), (2, 80)),
    "cnn2d": (lambda: models.cnn2d(12, 2, 3), (1, 12, 12)),
    "batchnorm": (lambda: models.cnn2d(12, 2, 3, nn.BatchNorm2d), (1, 12, 12)),
    "groupnorm": (lambda: models.cnn2d(12, 4, 3, models.group_norm), (1, 12, 12)),
    "resnet18": (lambda: models.resnet18(4, 3), (3, 40, 40)),
    "mobilenet": (
        lambda: models.mobilenet([(3, 16, 8, False, 2), (5, 12, 8, True, 1)], 3),
        (3, 20, 20),
    ),
    "lstm": (lambda: models.Recurrent(nn.LSTM, 2, 3, 3, num_layers=2, bidirectional=True), (4, 2)),
    "gru": (lambda: models.Recurrent(nn.GRU, 2, 3, 3), (4, 2)),
    "embedding": (lambda: models.BagOfWords(9, 4, 3), (5,)),
    "transformer": (lambda: models.Transformer(9, 5, 8, 2, 3, dropout=0), (5,)),
}
SGD = {"learning_rate": 0.01, "momentum": 0.9, "weight_decay": 0.01}
ADAM = {"learning_rate": 0.001, "optimizer": "adam", "weight_decay": 0.1}


def family(name, count=8):
    build, shape = FAMILIES[name]
    torch.manual_seed(0)
    x = numbers(count, *shape)
    if name in ("embedding", "transformer"):
        x = np.random.default_rng(0).integers(0, 9, x.shape)
    return build(), x, None if name == "autoencoder" else np.arange(count) % 3


def loss_of(module, x, y):
    x = torch.tensor(x)
    return F.mse_loss(module(x), x) if y is None else F.cross_entropy(module(x), torch.tensor(y))


def three_steps(module, x, y, learning_rate, optimizer="sgd", **options):
    kind = torch.optim.Adam if optimizer == "adam" else torch.optim.SGD
    optimiser = kind(module.parameters(), learning_rate, **options)
    for _ in range(3):
        optimiser.zero_grad()
        loss_of(module, x, y).backward()
        optimiser.step()
    return module


def exported(module, x, folder):
    fedbus.export_torch(module, x, folder / "model.onnx")
    return folder / "model.onnx"


def torch_onnx_export(module, x, *, dynamo, free=(0,), **options):
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            shapes = (dict.fromkeys(free, torch.export.Dim.DYNAMIC),) if free else None
            program = torch.onnx.export(
                module.eval(), (torch.tensor(x),), dynamic_shapes=shapes, verbose=False, **options
            )
            return program.model_proto.SerializeToString()
        file, axes = io.BytesIO(), {"x": {axis: f"axis{axis}" for axis in free}}
        torch.onnx.export(
            module,
            (torch.tensor(x),),
            file,
            dynamo=False,
            input_names=["x"],
            dynamic_axes=axes,
            **options,
        )
        return file.getvalue()


@pytest.mark.parametrize("name", FAMILIES)
def test_gradients_steps_and_predictions_equal_pytorchs(name, tmp_path):
    module, x, y = family(name)
    path = exported(module, x[:1], tmp_path)

    first = copy.deepcopy(module)
    loss_of(first, x, y).backward()
    gradients = Device(path, autoencoder=y is None).gradients(x, y)
    for key, parameter in first.named_parameters():
        assert_close(gradients[key], parameter.grad, key, tolerance=1e-3)

    for settings in (SGD, ADAM):
        device = Device(path, autoencoder=y is None, train={"epochs": 3, **settings})
        device.train(x, y)
        expected = three_steps(copy.deepcopy(module), x, y, **settings).eval()
        state = {k: v for k, v in expected.state_dict().items() if "num_batches" not in k}
        assert state.keys() - {"positions"} == device.weights.keys()
        for key, array in device.weights.items():
            # Where the true gradient is 0, Adam takes full steps along the rounding noise.
            telling = (np.abs(gradients[key]) > 1e-6) | (settings is SGD)
            assert_close(array * telling, state[key].numpy() * telling, key, tolerance=2e-3)
        assert_close(
            predict(device.file(), x)[0], expected(torch.tensor(x)).detach(), tolerance=1e-3
        )
        assert device.score(x, y)["loss"] == pytest.approx(loss_of(expected, x, y).item(), rel=1e-3)
    onnx.checker.check_model(onnx.load_from_string(device.file()), full_check=True)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("groupnorm", {"dynamo": True}),
        ("gru", {"dynamo": True}),
        ("mlp", {"dynamo": True, "opset_version": 23}),
        ("groupnorm", {"dynamo": True, "opset_version": 21}),
        ("groupnorm", {"dynamo": False}),
        ("cnn1d", {"dynamo": False, "opset_version": 9}),
        ("lstm", {"dynamo": False, "opset_version": 13}),
        ("transformer", {"dynamo": False, "opset_version": 14}),
    ],
    ids=str,
)
def test_plain_torch_onnx_export_learns_the_same_function(name, options):
    module, x, y = family(name)
    freeze = ["positions"] if name == "transformer" else []
    file = torch_onnx_export(copy.deepcopy(module), x, **options)
    device = Device(file, freeze=freeze, train={"epochs": 3, "learning_rate": 0.1})
    device.train(x, y)
    expected = three_steps(module, x, y, 0.1)(torch.tensor(x)).detach()
    assert_close(predict(device.file(), x)[0], expected, tolerance=1e-3)


def test_default_exporter_trains_every_parameter_and_no_buffer():
    torch.manual_seed(0)
    module = models.Transformer(9, 5, 8, 1, 3, dropout=0)
    _, x, y = family("transformer")
    device = Device(torch_onnx_export(copy.deepcopy(module), x, dynamo=True), train={"epochs": 3})
    assert device.brief.manifest.count == sum(p.numel() for p in module.parameters())
    device.train(x, y)
    expected = three_steps(module, x, y, 0.1)(torch.tensor(x)).detach()
    assert_close(predict(device.file(), x)[0], expected, tolerance=1e-3)


def test_sequence_length_may_be_free():
    module, x, y = family("gru")
    device = Device(torch_onnx_export(module, x, dynamo=False, free=(0, 1)), train={"epochs": 3})
    assert device.brief.plan.example.shape == (None, 2)
    x = numbers(8, 7, 2)
    device.train(x, y)
    assert_close(
        predict(device.file(), x)[0], three_steps(module, x, y, 0.1)(torch.tensor(x)).detach()
    )


def test_window_fixes_the_free_axis_of_a_convolution():
    module, x, _ = family("cnn1d")
    file = torch_onnx_export(module, x, dynamo=False, free=(0, 2))
    assert Device(file, data={"window": 20}).brief.plan.example.shape == (2, 20)
    with pytest.raises(FedbusError, match=r"Conv .* free size"):
        Device(file)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.fixed, self.both = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 6)
        self.temperature = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        value, gate = self.both(self.fixed(x)).chunk(2, dim=1)
        first, second, third = F.normalize(value * F.silu(gate)).unbind(1)
        return torch.stack([third, first, second], 1) / self.temperature


def test_custom_module_trains_just_its_parameters_that_require_a_gradient(tmp_path):
    torch.manual_seed(0)
    module, x, y = Gated().eval(), numbers(6, 4), np.arange(6) % 3
    gradients = Device(exported(module, x, tmp_path)).gradients(x, y)
    assert not module.training
    loss_of(module, x, y).backward()
    assert gradients.keys() == {"both.weight", "both.bias", "temperature"}
    for key, gradient in gradients.items():
        assert_close(gradient, module.get_parameter(key).grad, key)


def test_export_keeps_dropout_for_training_and_is_an_inference_model(tmp_path):
    module = nn.Sequential(nn.Conv1d(4, 50, 1), nn.Dropout1d(), nn.Flatten(), nn.Dropout()).eval()
    x = numbers(6, 4, 2)
    path = exported(module, x.astype(np.float64), tmp_path)
    assert Device(path).brief.plan.dropouts == 2
    assert_close(predict(path.read_bytes(), x)[0], module(torch.tensor(x)).detach())
    assert b"site-packages" not in path.read_bytes()


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.rand_like(x) if self.training else x)


def test_export_refuses_noise_that_would_stay_in_the_finished_model(tmp_path):
    with pytest.raises(FedbusError, match="eval mode"):
        exported(Noisy(4, 3), numbers(2, 4), tmp_path)


def test_frozen_batch_norm_acts_as_in_inference():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 3))
    x, y = numbers(6, 4), np.arange(6) % 3
    module(torch.tensor(x))
    file = torch_onnx_export(module, x, dynamo=False)
    gradients = Device(file, freeze=["1.weight", "1.bias"]).gradients(x, y)
    loss_of(module.eval(), x, y).backward()
    assert gradients.keys() == {"0.weight", "0.bias", "2.weight", "2.bias"}
    for key, gradient in gradients.items():
        assert_close(gradient, module.get_parameter(key).grad, key)
