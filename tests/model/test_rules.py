"""Each op's gradient against PyTorch's autograd."""

import json
import math
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from fedbus_model.reading import NOTES
from fedbus_model.rules import recurrent
from fedbus_model.rules.elementwise import SLOPES
from fedbus_model.rules.reference import reference_page
from fedbus_model.rules.table import RULES
from tests.model.harness import Device, assert_close, node, numbers, onnx_file

torch = pytest.importorskip("torch")
F = torch.nn.functional
BATCH = 5  # neither of the sizes that submit probes with


def check(nodes, shape, reference, weights=(), positive=False, **constants):
    """`nodes` go from `a`, the input times a trained tensor, and from `w0`, `w1`... to `y`."""
    x = numbers(BATCH, *shape)
    trained = {"gain": numbers(*shape, seed=1)}
    trained |= {f"w{at}": numbers(*size, seed=2 + at) for at, size in enumerate(weights)}
    if positive:
        x, trained = np.abs(x) + 0.5, {name: np.abs(w) + 0.5 for name, w in trained.items()}
    leaves = [torch.tensor(array, requires_grad=True) for array in trained.values()]
    output = reference(torch.tensor(x) * leaves[0], *leaves[1:])
    y = numbers(*output.shape, seed=9)
    F.mse_loss(output, torch.tensor(y)).backward()

    nodes = [node("Mul", ["x", "gain"], ["a"]), *(nodes if isinstance(nodes, list) else [nodes])]
    model = onnx.load_from_string(onnx_file(nodes, shape, trained | constants))
    model.metadata_props.add(
        key=NOTES, value=json.dumps({"parameters": [*trained], "padding_rows": {}})
    )
    gradients = Device(model.SerializeToString(), loss="mse").gradients(
        x, y if y.ndim > 1 else y[:, None]
    )
    for name, leaf in zip(trained, leaves, strict=True):
        assert_close(gradients[name], leaf.grad, name)


def of(kind, *inputs, **attributes):
    return node(kind, ["a", *inputs], ["y"], **attributes)


def f32(*values):
    return np.array(values, np.float32)


def ints(low, high, count):
    return st.lists(st.integers(low, high), min_size=count, max_size=count)


def padded(x, pads, value=0.0, mode="constant"):
    half = len(pads) // 2
    pairs = [pads[axis + side] for axis in reversed(range(half)) for side in (0, half)]
    return F.pad(x, pairs, mode, value)


UNARY = [
    ("Abs", {}, torch.abs),
    ("Acos", {}, torch.acos),
    ("Acosh", {}, torch.acosh),
    ("Asin", {}, torch.asin),
    ("Asinh", {}, torch.asinh),
    ("Atan", {}, torch.atan),
    ("Atanh", {}, torch.atanh),
    ("Celu", {"alpha": 0.7}, lambda x: F.celu(x, 0.7)),
    ("Cosh", {}, torch.cosh),
    ("Shrink", {"lambd": 0.3, "bias": 0.3}, lambda x: F.softshrink(x, 0.3)),
    ("Sinh", {}, torch.sinh),
    ("Tan", {}, torch.tan),
    ("ThresholdedRelu", {"alpha": 0.4}, lambda x: F.threshold(x, 0.4, 0)),
    ("LpNormalization", {"axis": 1}, F.normalize),
    ("LpNormalization", {"p": 1}, lambda x: F.normalize(x, 1, -1)),
    ("Trilu", {}, torch.triu),
    ("Clip", {}, lambda x: x * 1),
    ("Cos", {}, torch.cos),
    ("Elu", {"alpha": 0.7}, lambda x: F.elu(x, 0.7)),
    ("Erf", {}, torch.erf),
    ("Exp", {}, torch.exp),
    ("Gelu", {}, F.gelu),
    ("Gelu", {"approximate": "tanh"}, lambda x: F.gelu(x, approximate="tanh")),
    ("HardSigmoid", {"alpha": 1 / 6}, F.hardsigmoid),
    ("HardSwish", {}, F.hardswish),
    ("LeakyRelu", {"alpha": 0.3}, lambda x: F.leaky_relu(x, 0.3)),
    ("Log", {}, torch.log),
    ("Mish", {}, F.mish),
    ("Reciprocal", {}, torch.reciprocal),
    ("Relu", {}, F.relu),
    ("Selu", {}, F.selu),
    ("Sigmoid", {}, torch.sigmoid),
    ("Sin", {}, torch.sin),
    ("Softplus", {}, F.softplus),
    ("Softsign", {}, F.softsign),
    ("Sqrt", {}, torch.sqrt),
    ("Tanh", {}, torch.tanh),
    ("Neg", {}, torch.neg),
    ("Identity", {}, torch.clone),
    ("Cast", {"to": 1}, torch.clone),
    ("Softmax", {"axis": 1}, lambda x: x.softmax(1)),
    ("LogSoftmax", {}, lambda x: x.log_softmax(-1)),
    ("Flatten", {}, lambda x: x.flatten(1)),
    ("Transpose", {"perm": [0, 2, 3, 1]}, lambda x: x.permute(0, 2, 3, 1)),
    ("GlobalAveragePool", {}, lambda x: x.mean((2, 3), keepdim=True)),
    ("GlobalMaxPool", {}, lambda x: x.amax((2, 3), keepdim=True)),
]


@pytest.mark.parametrize(("kind", "attributes", "reference"), UNARY, ids=[u[0] for u in UNARY])
def test_op_of_one_input(kind, attributes, reference):
    positive = kind in ("Log", "Sqrt", "Reciprocal")
    if kind in ("Acos", "Acosh", "Asin", "Atanh", "Tan"):  # they take only some numbers
        start = np.float32(1.5 if kind == "Acosh" else -0.5)
        nodes = [node("Sigmoid", ["a"], ["s"]), node("Add", ["s", "start"], ["b"])]
        nodes.append(node(kind, ["b"], ["y"]))
        check(nodes, (3,), lambda x: reference(x.sigmoid() + start), start=start)
        return
    check(of(kind, **attributes), (3, 4, 5), reference, positive=positive)


WITH_SETTINGS = [
    ("Clip", [np.float32(-0.5), np.float32(1)], {}, lambda x: x.clamp(-0.5, 1)),
    ("Pow", [np.float32(3)], {}, lambda x: x**3),
    ("Pow", [np.int64(2)], {}, lambda x: x**2),
    ("CastLike", [np.float32(0)], {}, torch.clone),
    ("Dropout", [np.float32(0)], {}, torch.clone),
    ("Reshape", [[0, 2, -1]], {}, lambda x: x.reshape(BATCH, 2, -1)),
    ("Squeeze", [[2]], {}, lambda x: x.squeeze(2)),
    ("Unsqueeze", [[-1]], {}, lambda x: x.unsqueeze(-1)),
    ("Expand", [[1, 1, 3, 1]], {}, lambda x: x.expand(-1, -1, 3, -1)),
    ("Tile", [[1, 2, 3, 1]], {}, lambda x: x.repeat(1, 2, 3, 1)),
    ("CumSum", [1], {}, lambda x: x.cumsum(1)),
    ("CumSum", [-1], {"exclusive": 1, "reverse": 1}, lambda x: x.sum(3, True) - x.cumsum(3)),
    ("ReduceL1", [[1, 3]], {}, lambda x: x.abs().sum((1, 3), True)),
    ("ReduceLogSumExp", [[1]], {"keepdims": 0}, lambda x: x.logsumexp(1)),
    ("ReduceProd", [[3]], {"keepdims": 0}, lambda x: x.prod(3)),
    ("Trilu", [1], {"upper": 0}, lambda x: x.tril(1)),
    ("ArrayFeatureExtractor", [[4, 0]], {"domain": "ai.onnx.ml"}, lambda x: x[..., [4, 0]]),
    ("Gather", [-2], {"axis": 3}, lambda x: x[..., -2]),
    ("Gather", [[3, 0, 3]], {"axis": 1}, lambda x: x[:, [3, 0, 3]]),
]


@pytest.mark.parametrize("case", WITH_SETTINGS, ids=[case[0] for case in WITH_SETTINGS])
def test_op_with_settings(case):
    kind, values, attributes, reference = case
    constants = {f"c{at}": value for at, value in enumerate(values)}
    check(of(kind, *constants, **attributes), (4, 1, 5), reference, **constants)


@pytest.mark.parametrize(
    ("kind", "at", "reference"),
    [
        ("Gather", [2, -1, 2], lambda w: w[[2, -1, 2]]),
        ("GatherND", [[2], [0], [2]], lambda w: w[[2, 0, 2]]),
        (
            "GatherElements",
            [[0, 1], [3, 1], [0, 2]],
            lambda w: w.gather(0, torch.tensor([[0, 1], [3, 1], [0, 2]])),
        ),
    ],
)
def test_numbers_picked_twice_get_both_gradients(kind, at, reference):
    nodes = [node(kind, ["w0", "at"], ["b"]), of("Mul", "b")]
    check(nodes, (3, 2), lambda x, w: x * reference(w), [(4, 2)], at=at)


BINARY = {
    "Add": torch.add,
    "Sum": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": torch.div,
    "Max": torch.maximum,
    "Min": torch.minimum,
}


@pytest.mark.parametrize("kind", BINARY)
@settings(max_examples=12)
@given(mutually_broadcastable_shapes(num_shapes=2, max_dims=3, max_side=3), st.booleans())
def test_broadcasting(kind, shapes, swap):
    a, b = shapes.input_shapes
    a = (1,) * (len(shapes.result_shape) - len(a)) + a
    order = slice(None, None, -1 if swap else 1)
    graph = node(kind, ["a", "w0"][order], ["y"])
    check(graph, a, lambda *both: BINARY[kind](*both[order]), [b], positive=kind == "Div")


def test_where_and_prelu_broadcast():
    mask = np.array([True, False, True])
    chosen = node("Where", ["mask", "a", "w0"], ["y"])
    check(chosen, (2, 3), lambda x, w: torch.where(torch.tensor(mask), x, w), [(2, 1)], mask=mask)
    check(of("PRelu", "w0"), (2, 3), lambda x, w: F.prelu(x, w.flatten()), [(2, 1)])


@given(st.booleans(), st.booleans(), st.sampled_from([(), (1,), (4,), (1, 4)]))
def test_gemm(flip_a, flip_b, bias):
    nodes = [
        node("Transpose", ["a"], ["t"], perm=[1, 0] if flip_a else [0, 1]),
        node("Gemm", ["t", "w0", "w1"], ["y"], transA=flip_a, transB=flip_b, alpha=0.5, beta=2.0),
    ]
    weights = [(4, 3) if flip_b else (3, 4), bias]
    check(nodes, (3,), lambda x, w, b: 0.5 * x @ (w.T if flip_b else w) + 2 * b, weights)


@pytest.mark.parametrize(
    ("shape", "weight", "on_left"),
    [
        ((3,), (3, 4), False),
        ((2, 3), (3, 4), False),
        ((2, 3), (3,), False),
        ((3,), (3,), False),
        ((1, 2, 3), (4, 3, 2), False),
        ((4, 2, 3), (1, 3, 2), False),
        ((3, 2), (4, 3), True),
        ((3, 2), (3,), True),
    ],
)
def test_matmul(shape, weight, on_left):
    graph = node("MatMul", ["w0", "a"] if on_left else ["a", "w0"], ["y"])
    check(graph, shape, lambda x, w: w @ x if on_left else x @ w, [weight])


@pytest.mark.parametrize(
    ("equation", "weights"),
    [
        ("btd,d->bt", [(4,)]),
        ("btd,hde->bhte", [(2, 4, 6)]),
        ("btd, ke -> bk", [(2, 6)]),
        ("btd,td->bd", [(1, 4)]),
        ("btd,de,ef->bft", [(4, 2), (2, 6)]),
        ("...d,de->...e", [(4, 2)]),
        ("...d,de", [(4, 2)]),
        ("btd->bd", []),
    ],
)
def test_einsum(equation, weights):
    graph = node("Einsum", ["a", "w0", "w1"][: len(weights) + 1], ["y"], equation=equation)
    check(graph, (3, 4), lambda *operands: torch.einsum(equation, *operands), weights)


REDUCTIONS = {
    "ReduceSum": torch.sum,
    "ReduceMean": torch.mean,
    "ReduceMax": torch.amax,
    "ReduceMin": torch.amin,
    "ReduceL2": lambda x, axes, keep: torch.linalg.vector_norm(x, 2, axes, keep),
    "ReduceSumSquare": lambda x, axes, keep: (x * x).sum(axes, keep),
}


@pytest.mark.parametrize("kind", REDUCTIONS)
@settings(max_examples=6)
@given(st.lists(st.sampled_from([1, -2, 3]), min_size=1, unique=True), st.booleans())
def test_reduction(kind, axes, keep):
    graph = of(kind, "axes", keepdims=keep)
    check(graph, (2, 3, 4), lambda x: REDUCTIONS[kind](x, axes, keep), axes=axes)


@st.composite
def geometry(draw):
    count = draw(st.integers(1, 3))
    kernel, strides = draw(ints(1, 3, count)), draw(ints(1, 3, count))
    dilations, pads = draw(ints(1, 2, count)), draw(ints(0, 2, 2 * count))
    extra = draw(ints(0, (80, 9, 3)[count - 1], count))
    sizes = [d * (k - 1) + 1 + e for k, d, e in zip(kernel, dilations, extra, strict=True)]
    return sizes, kernel, {"strides": strides, "dilations": dilations, "pads": pads}


@settings(max_examples=120)
@given(geometry(), st.integers(1, 3), st.integers(1, 2), st.sampled_from([1, 1, 3, 40]))
def test_conv(shape, groups, inputs, outputs):
    sizes, kernel, at = shape
    conv = getattr(F, f"conv{len(sizes)}d")
    check(
        of("Conv", "w0", "w1", group=groups, **at),
        (groups * inputs, *sizes),
        lambda x, w, b: conv(
            padded(x, at["pads"]), w, b, at["strides"], 0, at["dilations"], groups
        ),
        [(groups * outputs, inputs, *kernel), (groups * outputs,)],
    )


@pytest.mark.parametrize("side", [2, 9])
def test_pointwise_conv(side):
    check(of("Conv", "w0"), (3, side, side), F.conv2d, [(4, 3, 1, 1)])


@given(st.sampled_from([5, 6, 70, 71]), st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_conv_with_same_padding(size, kernel, stride, upper):
    total = max((math.ceil(size / stride) - 1) * stride + kernel - size, 0)
    pads = [total // 2, total - total // 2][:: 1 if upper else -1]
    graph = of("Conv", "w0", strides=[stride], auto_pad="SAME_UPPER" if upper else "SAME_LOWER")
    check(
        graph, (2, size), lambda x, w: F.conv1d(padded(x, pads), w, None, stride), [(30, 2, kernel)]
    )


@given(geometry(), st.integers(1, 2), st.booleans())
def test_conv_transpose(shape, groups, lengthen):
    sizes, kernel, at = shape
    sizes, pads = [size + 4 for size in sizes], at["pads"]
    extra = [stride - 1 if lengthen else 0 for stride in at["strides"]]
    conv = getattr(F, f"conv_transpose{len(sizes)}d")

    def reference(x, w, b):
        whole = conv(x, w, b, at["strides"], 0, extra, groups, at["dilations"])
        return padded(whole, [-pad for pad in pads])

    graph = of("ConvTranspose", "w0", "w1", group=groups, output_padding=extra, **at)
    check(graph, (2 * groups, *sizes), reference, [(2 * groups, 3, *kernel), (3 * groups,)])


@given(ints(1, 3, 2), ints(3, 7, 2))
def test_max_pool_in_tiles_gives_a_tie_to_the_first(kernel, sizes):
    x = numbers(BATCH, 2, *sizes).round()
    shift = torch.zeros(2, *sizes, requires_grad=True)
    output = F.max_pool2d(torch.tensor(x) + shift, kernel)
    y = numbers(*output.shape, seed=1)
    F.mse_loss(output, torch.tensor(y)).backward()
    nodes = [node("Add", ["x", "shift"], ["a"]), of("MaxPool", kernel_shape=kernel, strides=kernel)]
    device = Device(onnx_file(nodes, shift.shape, {"shift": shift.detach()}), loss="mse")
    assert_close(device.gradients(x, y)["shift"], shift.grad)


@settings(max_examples=60)
@given(geometry(), st.booleans(), st.sampled_from(["max", "with padding", "without padding"]))
def test_pool(shape, ceil, kind):
    sizes, kernel, at = shape
    pads = [min(pad, size // 2) for pad, size in zip(at["pads"], kernel, strict=False)]
    shared = {"kernel_shape": kernel, "strides": at["strides"], "pads": pads * 2, "ceil_mode": ceil}
    pool = getattr(F, f"{'max' if kind == 'max' else 'avg'}_pool{len(sizes)}d")
    if kind == "max":
        graph, options = of("MaxPool", dilations=at["dilations"], **shared), (at["dilations"], ceil)
    else:
        graph = of("AveragePool", count_include_pad=kind == "with padding", **shared)
        options = ceil, kind == "with padding"
    check(graph, (2, *sizes), lambda x: pool(x, kernel, at["strides"], pads, *options))


@given(
    st.integers(-8, 8), st.integers(-8, 8), st.sampled_from([1, 1, 2, -1]), st.sampled_from([1, -1])
)
def test_slice(start, end, step, axis):
    picked = list(range(6))[start:end:step]
    assume(picked)
    graph = of("Slice", "start", "end", "axes", "step")
    given = {"start": [0, start], "end": [2**63 - 1, end], "axes": [0, axis], "step": [1, step]}
    check(graph, (6, 6), lambda x: x.index_select(axis, torch.tensor(picked)), **given)


@given(ints(0, 2, 4), st.sampled_from(["constant", "reflect", "edge", "wrap"]))
def test_pad(pads, mode):
    theirs = {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
    given = [0, 0, *pads[:2], 0, 0, *pads[2:]]
    check(
        of("Pad", "pads", mode=mode), (2, 3, 4), lambda x: padded(x, pads, mode=theirs), pads=given
    )


def test_split_and_concat_with_a_part_unused():
    nodes = [
        node("Split", ["a", "sizes"], ["p", "q", "r"], axis=-1),
        node("Concat", ["r", "a", "p"], ["y"], axis=2),
    ]
    check(nodes, (2, 6), lambda x: torch.cat([x[..., 3:], x, x[..., :1]], 2), sizes=[1, 2, 3])


@given(ints(1, 3, 2), st.booleans(), st.booleans())
def test_resize(factors, linear, by_size):
    sizes = [3 * factors[0], 4 * factors[1]]
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    options = {"mode": "linear"} if linear else options
    nodes = [of("Resize", "", "scales", **options)]
    if by_size:
        nodes = [
            node("Shape", ["a"], ["leading"], end=2),
            node("Concat", ["leading", "sizes"], ["shape"], axis=0),
            of("Resize", "", "", "shape", **options),
        ]
    mode = "bilinear" if linear else "nearest"
    given = {"scales": f32(1, 1, *factors), "sizes": sizes}
    check(nodes, (2, 3, 4), lambda x: F.interpolate(x, sizes, mode=mode), **given)


@pytest.mark.parametrize("shape", [(3,), (3, 4), (3, 2, 4)])
def test_normalising_layers(shape):
    running = {"mean": f32(0, 1, 2), "variance": f32(1, 2, 3)}
    check(
        of("BatchNormalization", "w0", "w1", *running),
        shape,
        lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
        [(3,), (3,)],
        **running,
    )
    for axis in range(1, len(shape) + 1):
        size = shape[axis - 1 :]
        graph = of("LayerNormalization", "w0", "w1", axis=axis)
        check(graph, shape, lambda x, w, b: F.layer_norm(x, w.shape, w, b), [size, size])
    if len(shape) > 1:
        graph = of("InstanceNormalization", "w0", "w1")
        check(graph, shape, lambda x, w, b: F.instance_norm(x, weight=w, bias=b), [(3,), (3,)])


def by_the_standard(kind, x, weight, recurrence, bias, h):
    """One direction of a recurrent layer, as ONNX defines it. The first cell is the first state."""
    states, cell = [], h
    for row in x:
        own, fed = row @ weight.T + bias.chunk(2)[0], h @ recurrence.T + bias.chunk(2)[1]
        if kind == "LSTM":
            i, o, f, g = (own + fed).chunk(4, 1)
            cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
            h = o.sigmoid() * cell.tanh()
        else:
            z, r, _ = (own + fed).sigmoid().chunk(3, 1)
            h = cell = (1 - z) * (own.chunk(3, 1)[2] + r * fed.chunk(3, 1)[2]).tanh() + z * h
        states.append(h)
    return torch.stack(states), cell


@settings(max_examples=30)
@given(
    st.sampled_from(["LSTM", "GRU"]),
    st.sampled_from(["forward", "reverse", "bidirectional"]),
    st.integers(1, 4),
    st.booleans(),
    st.booleans(),
)
def test_recurrent_layer_with_a_trained_first_state(kind, direction, steps, last_only, keep_gates):
    flips = {"forward": [[]], "reverse": [[0]], "bidirectional": [[], [0]]}[direction]
    count, width = len(flips), 2 * (4 if kind == "LSTM" else 3)

    def reference(x, *weights):
        outputs = []
        for flip, w, r, b, h in zip(flips, *weights, strict=True):
            states, last = by_the_standard(
                kind, x.transpose(0, 1).flip(flip), w, r, b, h.expand(BATCH, 2)
            )
            outputs.append(last if last_only else states.flip(flip).transpose(0, 1))
        return torch.stack(outputs, 1)

    if kind == "LSTM":
        firsts, lasts, options = ["h", "h"], ["", "last"], {}
    else:
        firsts, lasts, options = ["h"], ["last"], {"linear_before_reset": 1}
    nodes = [
        node("Transpose", ["a"], ["t"], perm=[1, 0, 2]),
        node("Shape", ["a"], ["batch"], end=1),
        node("Concat", ["batch", "one"], ["size"], axis=0),
        node("Expand", ["w3", "size"], ["h"]),
        node(
            kind,
            ["t", "w0", "w1", "w2", "", *firsts],
            ["", *lasts] if last_only else ["states"],
            hidden_size=2,
            direction=direction,
            **options,
        ),
        node("Transpose", ["last"], ["y"], perm=[1, 0, 2])
        if last_only
        else node("Transpose", ["states"], ["y"], perm=[2, 1, 0, 3]),
    ]
    weights = [(count, width, 3), (count, width, 2), (count, 2 * width), (count, 1, 2)]
    with patch.object(recurrent, "KEEPING_NUMBERS", 0 if keep_gates else math.inf):
        check(nodes, (steps, 3), reference, weights, one=[1])


def test_product_with_zeros_among_its_factors():
    nodes = [node("Sub", ["w0", "start"], ["b"]), node("Add", ["b", "offset"], ["c"])]
    nodes += [node("ReduceProd", ["c", "axes"], ["d"]), of("Mul", "d")]
    offset, start = f32([2, 3, 4], [0, 5, 6], [0, 0, 7]), numbers(3, 3, seed=2)

    def reference(x, w):
        return x * (w - torch.tensor(start) + torch.tensor(offset)).prod(1, True)

    check(nodes, (3, 3), reference, [(3, 3)], offset=offset, start=start, axes=[1])


def test_ops_of_positive_numbers():
    check(of("Pow", "w0"), (3, 4), torch.pow, [(4,)], positive=True)
    check(of("ReduceLogSum", "at"), (3, 4), lambda x: x.sum(1, True).log(), positive=True, at=[1])


def test_mean_of_several():
    check(of("Mean", "w0", "a"), (3,), lambda x, w: (2 * x + w) / 3, [(3,)])


def test_largest_few():
    top = node("TopK", ["a", "k"], ["y", "places"], axis=1)
    check(top, (4, 3), lambda x: x.topk(2, 1).values, k=[2])


def test_pixel_shuffles():
    check(of("DepthToSpace", blocksize=2, mode="CRD"), (8, 2, 3), lambda x: F.pixel_shuffle(x, 2))
    by_place = torch.arange(8).reshape(4, 2).T.ravel()
    check(of("DepthToSpace", blocksize=2), (8, 2, 3), lambda x: F.pixel_shuffle(x[:, by_place], 2))
    back = by_place.argsort()
    check(of("SpaceToDepth", blocksize=2), (2, 4, 6), lambda x: F.pixel_unshuffle(x, 2)[:, back])


@pytest.mark.parametrize("reduction", ["none", "add"])
@pytest.mark.parametrize(("kind", "at"), [("ScatterElements", [3, 1]), ("ScatterND", [[3], [1]])])
def test_writing_into_a_tensor(kind, at, reduction):
    def reference(x, w, updates):
        return x * w.index_put([torch.tensor([3, 1])], updates, reduction == "add")

    nodes = [node(kind, ["w0", "at", "w1"], ["b"], reduction=reduction), of("Mul", "b")]
    check(nodes, (4,), reference, [(4,), (2,)], at=at)


@pytest.mark.parametrize(
    ("kind", "options", "mean", "deviation"),
    [
        ("RandomNormalLike", {"mean": 3.0, "scale": 2.0}, 3, 2),
        ("RandomNormal", {"shape": [5000]}, 0, 1),
        ("RandomUniformLike", {"low": 1.0, "high": 4.0}, 2.5, 0.75**0.5),
    ],
)
def test_noise_has_its_distribution_and_follows_the_seed(kind, options, mean, deviation):
    nodes = [node("Add", ["x", "w"], ["a"]), node("Add", ["a", "noise"], ["y"])]
    nodes.insert(1, node(kind, ["a"] if "Like" in kind else [], ["noise"], **options))
    x = np.zeros((1, 5000), np.float32)
    device = Device(onnx_file(nodes, (5000,), {"w": x[0]}), loss="mse")
    noise = device.gradients(x, x)["w"] * 5000 / 2
    assert (noise.mean(), noise.std()) == pytest.approx((mean, deviation), abs=0.05 * deviation)
    assert (device.gradients(x, x)["w"] * 5000 / 2 == noise).all()
    if "Normal" in kind:
        assert (np.abs(noise - mean) < deviation).mean() == pytest.approx(0.683, abs=0.02)
        assert device.score(x, x)["mae"] == mean


def test_every_rule_is_tested_here():
    source = Path(__file__).read_text()
    assert [kind for kind in RULES if f'"{kind}"' not in source] == []
    assert SLOPES.keys() <= {case[0] for case in UNARY}


def test_list_of_ops_is_current():
    page = Path(__file__).parents[2] / "docs" / "ops.md"
    assert page.read_text() == reference_page(), (
        "python -m fedbus_model.rules.reference > docs/ops.md"
    )
