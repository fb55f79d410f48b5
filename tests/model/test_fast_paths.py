"""The rewrites that only some sizes and runs of layers get leave PyTorch's gradients."""

from unittest.mock import patch

import numpy as np
import onnx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from fedbus_edge_client.training.onnx_steps import train_examples
from fedbus_model.rules.maps import winograd
from tests.model.harness import Arrays, Device, assert_close, node, numbers, onnx_file, predict
from tests.model.test_families import exported, loss_of, three_steps, torch_onnx_export
from tests.model.test_rules import check, f32, ints, of, padded

torch = pytest.importorskip("torch")
models = pytest.importorskip("benchmarks.training_models")
nn, F = torch.nn, torch.nn.functional
HALVE = {"kernel_shape": [2, 2], "strides": [2, 2]}


def nodes_of(device):
    plan = device.brief.plan
    return onnx.load_from_string(plan.training.fill(plan.frozen_weights())).graph.node


def ops_of(device):
    return [each.op_type for each in nodes_of(device)]


def check_module(module, x, file):
    y = np.arange(len(x)) % 3
    device = Device(file, train={"batch_size": len(x)})
    gradients = device.gradients(x, y)
    loss_of(module, x, y).backward()
    for key, parameter in module.named_parameters():
        assert_close(gradients[key], parameter.grad, key)
    return device


def check_steps(module, x):
    """For recurrent layers, whose tensors the quicker exporter renames."""
    file, y = torch_onnx_export(module, x, dynamo=False), np.arange(len(x)) % 3
    device = Device(file, train={"batch_size": len(x), "epochs": 3, "learning_rate": 2})
    device.train(x, y)
    expected = three_steps(module, x, y, 2)(torch.tensor(x)).detach()
    assert_close(predict(device.file(), x)[0], expected)
    return device


@settings(max_examples=20)
@given(ints(1, 8, 2), ints(9, 20, 2), ints(0, 4, 4))
def test_winograd_with_any_kernel_and_padding(kernel, sizes, pads):
    with patch.object(winograd, "_pays", return_value=True) as pays:
        check(
            of("Conv", "w0", "w1", pads=pads),
            (2, *sizes),
            lambda x, w, b: F.conv2d(padded(x, pads), w, b),
            [(3, 2, *kernel), (3,)],
        )
    assert pays.called


@pytest.mark.parametrize("kernel", [3, 5, 7])
def test_wide_cnn_takes_winograd_and_keeps_its_precision(kernel):
    torch.manual_seed(0)
    module = nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 32, kernel, padding=kernel // 2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 36, 3)),
    )
    x = np.maximum(numbers(8, 1, 24, 24), 0)
    device = check_module(module, x, torch_onnx_export(module, x, dynamo=False))
    assert "ConvTranspose" not in ops_of(device)


LAYERS = {
    "conv": lambda: nn.Conv2d(4, 4, 3, padding=1),
    "depthwise": lambda: nn.Conv2d(4, 4, 3, padding=1, groups=4),
    "pointwise": lambda: nn.Conv2d(4, 4, 1),
    "transposed": lambda: nn.ConvTranspose2d(4, 4, 2),
    "residual": lambda: models.Residual([nn.Conv2d(4, 4, 1), nn.Tanh()]),
    "pool": lambda: nn.MaxPool2d(2),
    "relu and pool": lambda: nn.Sequential(nn.ReLU(), nn.MaxPool2d(2)),
    "relu and wide pool": lambda: nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 2, 1, ceil_mode=True)),
    "leaky": nn.LeakyReLU,
    "hardswish": nn.Hardswish,
}


@settings(max_examples=20)
@given(st.lists(st.sampled_from([*LAYERS]), min_size=2, max_size=5), ints(4, 20, 2), st.booleans())
def test_any_run_of_layers_across_layouts(names, sizes, by_winograd):
    assume(min(sizes) >= 2 ** sum("pool" in name for name in names))
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), *(LAYERS[name]() for name in names))
    x = numbers(5, 2, *sizes)
    module.extend([nn.Flatten(), nn.Linear(module(torch.tensor(x))[0].numel(), 3)])
    with patch.object(winograd, "_pays", return_value=by_winograd):
        check_module(module, x, torch_onnx_export(module, x, dynamo=False))


def test_transposes_between_layers_cancel():
    def transposes(depth):
        layers = [each for _ in range(depth) for each in (nn.MaxPool2d(2), nn.Tanh())]
        module = nn.Sequential(nn.Conv2d(1, 2, 3), *layers, nn.Flatten())
        file = torch_onnx_export(module, numbers(2, 1, 18, 18), dynamo=False)
        return ops_of(Device(file)).count("Transpose")

    assert transposes(3) == transposes(1)


def test_pooled_weight_is_broadcast_over_a_pooled_batch():
    nodes = [node("MaxPool", ["a"], ["p"], **HALVE), node("MaxPool", ["w0"], ["q"], **HALVE)]
    nodes.append(node("Mul", ["p", "q"], ["y"]))
    check(nodes, (3, 4, 4), lambda x, w: F.max_pool2d(x, 2) * F.max_pool2d(w, 2), [(1, 3, 4, 4)])


def test_relu_that_another_node_reads_stays_before_its_pool():
    nodes = [node("Relu", ["a"], ["r"]), node("MaxPool", ["r"], ["p"], **HALVE)]
    nodes.append(node("Add", ["r", "p"], ["y"]))
    check(nodes, (3, 2, 2), lambda x: x.relu() + F.max_pool2d(x.relu(), 2))


@pytest.mark.parametrize("shape", [(6, 10), (6, 3, 4), (6, 32, 33)])
@pytest.mark.parametrize(("groups", "inner_scale"), [(1, 1), (2, 1), (6, 1), (2, 3), (4, 1)])
def test_group_norm_and_what_only_looks_like_it(shape, groups, inner_scale):
    nodes = [
        node("Reshape", ["a", "split"], ["b"]),
        node("InstanceNormalization", ["b", "ones", "zeros"], ["c"], epsilon=0.01),
        node("Reshape", ["c", "join"], ["d"]),
        node("Mul", ["d", "w0"], ["e"]),
        node("Add", ["e", "w1"], ["y"]),
    ]

    def reference(x, w, b):
        standardised = F.instance_norm(x.reshape(len(x), groups, -1), eps=0.01)
        return inner_scale * standardised.reshape(x.shape) * w + b

    column = (6, *[1] * (len(shape) - 1))
    inner = {"ones": f32(*[inner_scale] * groups), "zeros": f32(*[0] * groups)}
    check(nodes, shape, reference, [column] * 2, split=[0, groups, -1], join=[0, *shape], **inner)


def test_batch_norm_of_large_maps_far_from_zero():
    running = {"mean": f32(0, 0), "variance": f32(1, 1)}
    nodes = [node("Add", ["a", "offset"], ["b"])]
    nodes.append(node("BatchNormalization", ["b", "w0", "w1", *running], ["y"]))

    def reference(x, w, b):
        return F.batch_norm(x, None, None, w, b, training=True)

    check(nodes, (2, 32, 33), reference, [(2,), (2,)], offset=np.float32(100), **running)


@pytest.mark.parametrize(
    "cuts", [[(2, 6), (0, 2)], [(0, 2), (3, 6)], [(0, 3), (2, 6)], [(0, 3), (3, 6), (0, 3)]]
)
def test_slices_that_tile_a_tensor_or_nearly_do(cuts):
    nodes, given = [], {"axes": [1]}
    for at, (start, end) in enumerate(cuts):
        nodes.append(node("Slice", ["a", f"start{at}", f"end{at}", "axes"], [f"part{at}"]))
        given |= {f"start{at}": [start], f"end{at}": [end]}
    nodes.append(node("Concat", [each.output[0] for each in nodes], ["y"], axis=1))
    check(nodes, (6,), lambda x: torch.cat([x[:, start:end] for start, end in cuts], 1), **given)


def test_large_lstm_keeps_the_gates_of_its_last_layers():
    torch.manual_seed(0)
    module, x = models.Recurrent(nn.LSTM, 2, 32, 3, num_layers=3), numbers(16, 5, 2)
    device = check_steps(module, x)
    assert ops_of(device).count("LSTM") == 1


class OneStep(models.Recurrent):
    def __init__(self, kind, pick, **options):
        super().__init__(kind, 2, 4, 3, **options)
        self.pick = pick

    def forward(self, x):
        return self.head(self.pick(self.layers(x)[0]))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize(
    ("pick", "both_ways", "is_last_state"),
    [
        (lambda states: states[:, -1], False, True),
        (lambda states: states[:, -1] + states.mean(1), False, True),
        (lambda states: states[:, -1], True, False),
        (lambda states: states[:, -2], False, False),
        (lambda states: states.flip(1)[:, -1], False, False),
        (lambda states: states[:, :, -1], False, False),
    ],
)
def test_only_the_last_step_is_read_from_the_last_state(kind, pick, both_ways, is_last_state):
    torch.manual_seed(0)
    module, x = OneStep(kind, pick, bidirectional=both_ways), numbers(5, 4, 2)
    device = check_steps(module, x)
    assert ("Pad" not in ops_of(device)) == is_last_state


def test_last_state_is_also_found_in_our_own_export(tmp_path):
    torch.manual_seed(0)
    module, x = models.Recurrent(nn.LSTM, 2, 4, 3), numbers(5, 4, 2)
    assert "Pad" not in ops_of(check_module(module, x, exported(module, x, tmp_path)))


def test_every_node_has_its_own_name_as_onnxruntime_1_20_needs():
    nodes = [node("Mul", ["x", "w"], ["a"]), node("Tanh", ["a"], ["b"]), of("Add", "b")]
    device = Device(onnx_file(nodes, (3,), {"w": numbers(3)}), loss="mse")
    for each in device, Device(device.file(), loss="mse"):
        names = [written.name for written in nodes_of(each)]
        assert len(set(names) - {""}) == len(names)


@pytest.mark.parametrize("row", [(3,), (32,), (5, 8)])
@pytest.mark.parametrize("at", [[0], [3, 3, 3], [2, -1, 0, 3, 2, -4]])
def test_lookups_of_the_same_row_add_up(row, at):
    nodes = [node("Gather", ["w0", "at"], ["b"]), of("Mul", "b")]
    check(nodes, (len(at), *row), lambda x, w: x * w[at], [(4, *row)], at=np.array(at, np.int32))


@pytest.mark.parametrize("size", [4, 64])
def test_embedding_loses_no_lookup_on_several_threads(size):
    nodes = [node("Cast", ["x"], ["at"], to=7), node("Gather", ["table", "at"], ["rows"])]
    nodes.append(node("ReduceMean", ["rows", "axes"], ["y"], keepdims=0))
    table, x = np.zeros((3, size), np.float32), np.arange(64 * 512, dtype=np.float32) % 2
    device = Device(onnx_file(nodes, (512,), {"table": table, "axes": [1]}), loss="mse")
    examples = Arrays(x.reshape(64, 512), np.ones((64, size), np.float32))
    step = device.brief.job.train.model_copy(update={"batch_size": 64, "learning_rate": size})
    train_examples(device.brief, device.weights, examples, step, seed=0, threads=4)
    assert_close(device.weights["table"], np.repeat([[1], [1], [0]], size, 1))


class Tied(models.BagOfWords):
    def __init__(self, size):
        super().__init__(9, size, 9)
        self.head.weight = self.embedding.weight


@pytest.mark.parametrize("size", [4, 32])
def test_padding_row_trains_only_through_a_tied_layer(size, tmp_path):
    torch.manual_seed(0)
    module, x, y = Tied(size), np.arange(30).reshape(6, 5) % 4, np.arange(6) % 3
    gradients = Device(exported(module, x, tmp_path)).gradients(x, y)
    loss_of(module, x, y).backward()
    [table] = (array for key, array in gradients.items() if key.endswith("weight"))
    assert_close(table, module.embedding.weight.grad)
