"""Models with several inputs or outputs."""

import numpy as np
import pytest

import fedbus
from fedbus import FedbusError
from fedbus.job.file import job_from
from fedbus_core.protocol import features
from tests.model.harness import Device, assert_close, node, numbers, onnx_file, predict
from tests.networks import mlp

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

X, STATE, LIFE = numbers(10, 4), np.arange(10) % 3, numbers(10, 1)
TOKENS, MASK = np.arange(50).reshape(10, 5) % 7, np.arange(5) <= STATE[:, None]
LEAK = (STATE == 0).astype(np.float32)[:, None]


class Pump(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.body = nn.Embedding(7, 3), nn.Linear(7, 6)
        self.state, self.life, self.leak = nn.Linear(6, 3), nn.Linear(6, 1), nn.Linear(6, 1)

    def forward(self, readings, y, mask):
        note = (self.words(y) * mask[..., None]).sum(1)
        hidden = self.body(torch.cat([readings, note], 1)).tanh()
        heads = {"state": self.state(hidden), "life": self.life(hidden)}
        return {"hidden": hidden, **heads, "leak": self.leak(hidden).sigmoid()}


@pytest.fixture(scope="module")
def pump(tmp_path_factory):
    torch.manual_seed(0)
    module, path = Pump(), tmp_path_factory.mktemp("pump") / "model.onnx"
    fedbus.export_torch(module, (X, TOKENS, MASK), path)
    return module, path


def outputs_of(module, x=X):
    module.zero_grad()
    return module(*map(torch.tensor, (x, TOKENS, MASK)))


def gradients_of(device, y, x=X, **targets):
    return device.gradients(x, y, {"y": TOKENS, "mask": MASK, **targets})


def assert_gradients_equal(gradients, module):
    expected = {name: p.grad for name, p in module.named_parameters() if p.grad is not None}
    assert gradients.keys() == expected.keys()
    for name, gradient in expected.items():
        assert_close(gradients[name], gradient, name)


def test_hidden_layer_among_the_outputs_is_passed_over_and_named(pump):
    module, path = pump
    device = Device(path)
    assert "judges the output 'state', and not 'hidden', 'life'" in device.submission.describe()
    F.cross_entropy(outputs_of(module)["state"], torch.tensor(STATE)).backward()
    assert_gradients_equal(gradients_of(device, STATE), module)


def test_job_chooses_an_output_and_scales_the_first_input(pump):
    module, path = pump
    device = Device(path, output="life", loss="mse", data={"mean": [1, 2, 3, 4]})
    raw = X + np.float32([1, 2, 3, 4])
    assert "judges" not in device.submission.describe()
    assert_close(predict(device.file(), raw, TOKENS, MASK)[2], outputs_of(module)["life"].detach())
    F.mse_loss(outputs_of(module)["life"], torch.tensor(LIFE)).backward()
    assert_gradients_equal(gradients_of(device, LIFE, raw), module)


def test_each_output_has_its_own_loss_weight_and_metrics(pump):
    module, path = pump
    losses = {"life": "mse", "state": "cross_entropy", "leak": "binary_cross_entropy"}
    device = Device(path, losses=losses, loss_weights={"life": 0.1, "leak": 3})
    given = outputs_of(module)
    life = F.mse_loss(given["life"], torch.tensor(LIFE))
    state = F.cross_entropy(given["state"], torch.tensor(STATE))
    leak = F.binary_cross_entropy(given["leak"], torch.tensor(LEAK))
    (total := 0.1 * life + state + 3 * leak).backward()
    expected = {
        "loss": life.item(),
        "total_loss": total.item(),
        "loss_state": state.item(),
        "accuracy_state": np.mean(given["state"].argmax(1).numpy() == STATE),
        "loss_leak": leak.item(),
        "accuracy_leak": np.mean((given["leak"] > 0.5).numpy() == LEAK),
    }

    scores = device.score(X, LIFE, {"y": TOKENS, "mask": MASK, "state": STATE, "leak": LEAK})

    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert_gradients_equal(gradients_of(device, LIFE, state=STATE, leak=LEAK), module)


def test_plan_names_the_arrays_that_a_device_must_hold(pump):
    example = Device(pump[1], losses={"life": "mse", "state": "cross_entropy"}).brief.plan.example
    assert (example.x_names, example.y_names) == (("readings", "x"), ("life",))
    assert [(a.name, a.shape, a.dtype, a.classes) for a in example.others] == [
        ("y", (5,), "int64", 0),
        ("mask", (5,), "bool", 0),
        ("state", (), "int64", 3),
    ]


def test_only_a_model_with_more_arrays_leaves_older_agents_out(pump):
    assert Device(pump[1]).brief.requires().devices == (features.NAMED_ARRAYS,)
    assert Device(mlp([4, 3])).brief.requires().devices == ()


def test_exported_model_starts_the_next_job(pump):
    first = Device(pump[1], data={"scale": [1, 2, 3, 4]})
    assert Device(first.file()).file() == first.file()


def test_run_learns_from_arrays_by_name_and_predict_reads_them(pump, tmp_path):
    x, tokens = numbers(300, 4), np.tile(TOKENS, (30, 1))
    arrays = {"readings": x, "y": tokens, "mask": tokens > 2}
    np.savez(tmp_path / "d.npz", **arrays, state=x[:, :3].argmax(1), life=x[:, 3])
    model = {"file": str(pump[1]), "losses": {"state": "cross_entropy", "life": "mse"}}
    job = {"rounds": 4, "model": model, "train": {"epochs": 4}}

    result = fedbus.run(job, data=tmp_path / "d.npz", devices=2, out=tmp_path)

    assert result.metrics["mae_life"] < 0.3
    lines = fedbus.predict(tmp_path / "model.onnx", tmp_path / "d.npz")
    assert np.mean([int(line["prediction"]) for line in lines] == x[:, :3].argmax(1)) > 0.85


def test_job_fixes_a_free_axis_of_all_inputs_by_its_name():
    nodes = [node("Mul", ["x", "mask"], ["a"]), node("MatMul", ["a", "w"], ["y"])]
    file = onnx_file(nodes, ("steps", 4), {"w": numbers(4, 3)}, inputs={"mask": ("steps", 1)})
    with pytest.raises(FedbusError, match=r"axis_sizes = \{ steps = ... \}"):
        Device(file, loss="mse")
    with pytest.raises(FedbusError, match="free axes are: steps"):
        Device(file, loss="mse", axis_sizes={"length": 5})
    x, mask, y = numbers(10, 5, 4), MASK[..., None].astype(np.float32), numbers(10, 5, 3)
    score = Device(file, loss="mse", axis_sizes={"steps": 5}).score(x, y, {"mask": mask})
    assert score["mae"] == pytest.approx(np.abs(x * mask @ numbers(4, 3) - y).mean())


class Variational(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(4, 4), nn.Linear(2, 4)

    def forward(self, x):
        mean, log_variance = self.encoder(x).chunk(2, 1)
        code = torch.distributions.Normal(mean, (log_variance / 2).exp()).rsample()
        return self.decoder(code), (mean**2 + log_variance.exp() - 1 - log_variance).mean() / 2


def test_variational_autoencoder_samples_in_training_and_predicts_from_its_mean(tmp_path):
    torch.manual_seed(0)
    module, x = Variational(), np.tile(X, (400, 1))
    fedbus.export_torch(module, X, tmp_path / "m.onnx", output_names=["rebuilt", "kl"])
    job = {"autoencoder": True, "losses": {"rebuilt": "mse", "kl": "penalty"}}
    first = Device(tmp_path / "m.onnx", loss_weights={"kl": 0.2}, **job)
    second = Device(first.file(), loss_weights={"kl": 0.2}, **job)

    many = torch.tensor(x).repeat(20, 1)
    rebuilt, kl = module(many)
    (F.mse_loss(rebuilt, many) + 0.2 * kl).backward()
    for device in first, second:
        for name, gradient in device.gradients(x).items():
            assert_close(gradient, module.get_parameter(name).grad, name, tolerance=0.1)
    from_mean = module.decoder(module.encoder(torch.tensor(X))[:, :2]).detach()
    assert_close(predict(second.file(), X)[0], from_mean)
    assert first.score(X)["loss_kl"] == pytest.approx(kl.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"losses": {"a": "mse"}, "loss": "mae"}, "takes the place of"),
        ({"losses": {"a": "mse"}, "output": "a"}, "takes the place of"),
        ({"losses": {"a": "penalty", "b": "mse"}}, "needs a target"),
        ({"losses": {"a": "mse"}, "loss_weights": {"b": 2}}, "'b', which is not in losses"),
        ({"losses": {"a": "huber"}}, "losses"),
    ],
)
def test_losses_that_contradict_each_other_are_refused(model, message):
    with pytest.raises(FedbusError, match=message):
        job_from({"rounds": 1, "model": {"file": "m.onnx", **model}})
