"""Gradients of matrix products and reductions."""

from fedbus_model.graph import ABSENT, Edge, Node, op
from fedbus_model.rules.shapes import Gradients, flip, reshape_like, shape_of, size_of, unbroadcast


def gemm(node: Node, dy: Edge) -> Gradients:
    a, b, c = node.inputs[0], node.inputs[1], node.input(2)
    ta, tb, alpha = node.get("transA", 0), node.get("transB", 0), node.get("alpha", 1.0)

    def product(left: Edge, flip_left: int, right: Edge, flip_right: int) -> Edge:
        return op("Gemm", left, right, transA=flip_left, transB=flip_right, alpha=alpha)

    da = product(b, tb, dy, 1) if ta else product(dy, 0, b, 1 - tb)
    db = product(dy, 1, a, ta) if tb else product(a, 1 - ta, dy, 0)
    if c is ABSENT:
        return [da, db]
    dc, beta = unbroadcast(dy, c, node.outputs[0].shape), node.get("beta", 1.0)
    return [da, db, dc if beta == 1 else dc * beta]


def matmul(node: Node, dy: Edge) -> Gradients:
    a, b = node.inputs
    if b.rank == 2 and a.rank > 1:  # a dense layer: one product over all leading axes
        rows, drows = op("Flatten", a, axis=-1), op("Flatten", dy, axis=-1)
        da = reshape_like(op("Gemm", drows, b, transB=1), a)
        if b.node and b.node.op == "Transpose":  # onnxruntime cancels this against its gradient
            return [da, op("Gemm", drows, rows, transA=1).transpose(1, 0)]
        return [da, op("Gemm", rows, drows, transA=1)]

    # A vector counts as a matrix of one row on the left, or of one column on the right.
    batch = node.outputs[0].shape[: max(a.rank, b.rank, 2) - 2]
    left, right = a, b
    if b.rank == 1:
        right, dy = op("Unsqueeze", b, [1]), op("Unsqueeze", dy, [-1])
        right.shape = (*b.shape, 1)
    if a.rank == 1:
        left, dy = op("Unsqueeze", a, [0]), op("Unsqueeze", dy, [-2])
        left.shape = (1, *a.shape)
    da = unbroadcast(dy @ flip(right, right.rank), left, batch + left.shape[-2:])
    db = unbroadcast(flip(left, left.rank) @ dy, right, batch + right.shape[-2:])
    return [da if left is a else reshape_like(da, a), db if right is b else reshape_like(db, b)]


def reduce(node: Node, dy: Edge) -> Gradients:
    x, y = node.inputs[0], node.outputs[0]
    if node.op.startswith("Global"):
        axes = list(range(2, x.rank))
    else:
        everything = [] if node.get("noop_with_empty_axes") else range(x.rank)
        axes = sorted(axis % x.rank for axis in node.setting(1) or everything)
    if axes and not node.get("keepdims", 1):
        dy, y = op("Unsqueeze", dy, axes), op("Unsqueeze", y, axes)
    if node.op in ("ReduceMax", "ReduceMin", "GlobalMaxPool"):  # ties share the gradient
        hits = op("Equal", x, y).cast()
        return [hits * (dy / hits.sum(axes, keep=True))]
    if node.op == "ReduceL2":
        return [x * (dy / op("Max", y, 1e-30))]
    if node.op == "ReduceL1":
        return [op("Sign", x) * dy]
    if node.op == "ReduceLogSumExp":
        return [op("Exp", x - y) * dy]
    if node.op == "ReduceProd":  # by each factor, the product of the others
        zero = op("Equal", x, 0).cast()
        alone = op("Equal", zero.sum(axes, keep=True), zero).cast()
        return [op("ReduceProd", x + zero, axes) / (x + zero) * alone * dy]
    if node.op == "ReduceLogSum":
        return [op("Expand", dy * op("Exp", -y), shape_of(x))]
    if node.op == "ReduceSumSquare":
        return [x * (dy * 2)]
    return [op("Expand", dy if node.op == "ReduceSum" else dy / size_of(x, axes), shape_of(x))]


def cumulative_sum(node: Node, dy: Edge) -> Gradients:
    exclusive, reverse = node.get("exclusive", 0), 1 - node.get("reverse", 0)
    return [op("CumSum", dy, node.inputs[1], exclusive=exclusive, reverse=reverse)]
