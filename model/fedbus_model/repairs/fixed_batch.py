"""Frees the batch of a model that was exported for one size, as exporters do unless told.

The model runs node by node on a batch of that size, and on one three times as large. A node that
has the size written into it is rewritten. Each example must still give what it gave before.
"""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbus_core.errors import FedbusError
from fedbus_core.onnx.session import open_session
from fedbus_model.graph import ABSENT, Edge, Network, Node, constant, nodes_behind, op
from fedbus_model.probing import FREE_BATCH, probe, sample_shape
from fedbus_model.repairs.noise import NORMAL
from fedbus_model.writing import write

FREE_AXIS = 64  # the size to try


def probe_with_free_batch(network: Network) -> None:
    if network.fixed_batch:
        _Freeing(network, network.fixed_batch).run()
    try:
        probe(network)
    except FedbusError:  # its input may have been declared free by hand
        if network.fixed_batch or not _Freeing(network, 1).run():
            raise
        probe(network)
    for edge in network.inputs + network.outputs:
        declared = network.types[edge.name].type.tensor_type.shape.dim
        if declared and declared[0].dim_value and edge.shape[:1] == (None,):
            declared[0].dim_param = "batch"


@dataclass
class _Values:
    """An edge's value for the declared batch, and for the large one, whose middle is the same."""

    small: NDArray[Any]
    large: NDArray[Any]
    outer: int = 1  # where the batch shares its axis, the size of the part that varies slower

    @property
    def axis(self) -> int | None:
        """The one that holds the batch."""
        pairs = enumerate(zip(self.small.shape, self.large.shape, strict=False))
        return next((axis for axis, (small, large) in pairs if small != large), None)

    @property
    def is_constant(self) -> bool:
        return np.array_equal(self.small, self.large)

    def agree(self, batch: int) -> bool:
        if self.axis is None or self.small.shape[self.axis] != batch:
            return True
        if self.small.dtype.kind != "f" or self.large.shape[self.axis] != 3 * batch:
            return True
        middle = np.split(self.large, 3, self.axis)[1]
        tolerance = 1e-3 * np.abs(self.small[np.isfinite(self.small)]).max(initial=1e-3)
        return middle.shape == self.small.shape and np.allclose(
            middle, self.small, 0, tolerance, equal_nan=True
        )


class _Freeing:
    """One pass over a network, which keeps only the values that later nodes read."""

    def __init__(self, network: Network, batch: int) -> None:
        self._nodes, self._batch = nodes_behind(network.outputs), batch
        self._values: dict[Edge, _Values] = {}
        random = np.random.default_rng(0)
        for x in network.inputs:
            large = (2 * random.random(sample_shape(x, 3 * batch, FREE_AXIS))).astype(x.dtype)
            self._values[x] = _Values(large[batch : 2 * batch], large)

    def run(self) -> bool:
        """Whether any node was rewritten."""
        readers = Counter(edge for node in self._nodes for edge in node.inputs + node.captured)
        is_changed, spoilt = False, None
        for node in self._nodes:
            read, made = node.inputs + node.captured, [y for y in node.outputs if y is not ABSENT]
            try:
                small = self._compute(made, "small")
                is_changed |= self._rewrite(node, small[0])
                self._keep(node, made, small, self._compute(made, "large"))
            except Exception:  # onnxruntime's errors share no base class
                spoilt = spoilt or node
                break
            if node.op not in NORMAL:
                if not all(self._values[y].agree(self._batch) for y in made if y in self._values):
                    spoilt = spoilt or node
            if all(y in self._values for y in made):  # a sequence is made anew for each reader
                readers.subtract(read)
                for edge in read:
                    if not readers[edge]:
                        self._values.pop(edge, None)
        for edge in (y for node in self._nodes for y in node.outputs):
            edge.shape, edge.dtype = (), ""  # they held for these two batches only
        if is_changed and spoilt:
            raise FedbusError(f"{spoilt} works only on batches of {self._batch}. {FREE_BATCH}")
        return is_changed

    def _compute(self, outputs: list[Edge], side: str) -> list[Any]:
        known = [edge for edge in self._values if edge not in outputs]
        nodes = nodes_behind(outputs, known)
        read = dict.fromkeys(edge for node in nodes for edge in node.inputs + node.captured)
        inputs = [edge for edge in read if edge in self._values or edge.is_stored]
        session = open_session(write(inputs, outputs).data, optimise=False)
        values = [getattr(self._of(edge), side) for edge in inputs]
        names = [info.name for info in session.get_inputs()]
        return list(session.run(None, dict(zip(names, values, strict=True))))

    def _of(self, edge: Edge) -> _Values:
        if edge.is_stored:
            return _Values(np.asarray(edge.value), np.asarray(edge.value))
        return self._values[edge]

    def _keep(self, node: Node, made: list[Edge], small: list[Any], large: list[Any]) -> None:
        for edge, one, other in zip(made, small, large, strict=True):
            if not isinstance(one, np.ndarray):
                continue
            sizes = zip_longest(one.shape, other.shape[: one.ndim])
            edge.shape, edge.dtype = tuple(a if a == b else None for a, b in sizes), one.dtype.name
            values = self._values[edge] = _Values(one, other)
            for source in filter(None, map(self._values.get, node.inputs)):
                if values.axis is None or source.axis is None:
                    continue
                if node.op == "Reshape":
                    before = math.prod(one.shape[: values.axis])
                    values.outer = max(_before_batch(source) // before, 1)
                elif source.small.shape[source.axis] == one.shape[values.axis]:
                    values.outer = source.outer
                break

    def _rewrite(self, node: Node, result: Any) -> bool:
        before = list(node.inputs)
        batched = [x for x in node.inputs if x in self._values and self._of(x).axis is not None]
        if not batched:
            return False
        x, values = batched[0], self._of(batched[0])
        assert values.axis is not None
        count = op("Shape", x, start=values.axis, end=values.axis + 1)
        if node.op == "Reshape" and self._of(node.inputs[1]).is_constant:
            target = self._of(node.inputs[1]).small.tolist()
            axis = _batch_axis(values, result.shape, target, self._batch)
            if target[axis] != -1 and (target[axis], axis) != (0, values.axis):
                node.inputs[1] = constant([*result.shape[:axis], -1, *result.shape[axis + 1 :]])
        elif node.op == "Expand" and self._batch > 1 and self._of(node.inputs[1]).is_constant:
            sizes = self._of(node.inputs[1]).small.tolist()
            with suppress(IndexError):
                sizes[values.axis - values.small.ndim] = 1
            node.inputs[1] = constant(sizes)
        elif node.op == "Resize" and node.input(3) is not ABSENT and not node.get("axes"):
            if values.axis == 0 and (sizes := self._of(node.inputs[3])).is_constant:
                node.inputs[3] = op("Concat", count, sizes.small[1:], axis=0)
        elif node.op == "Concat" and node.get("axis") % result.ndim != values.axis:
            node.inputs = [
                edge if edge in batched else self._repeated(edge, values.axis, count)
                for edge in node.inputs
            ]
        elif node.op in ("LSTM", "GRU") and x is node.inputs[0]:
            for index in 5, 6:  # the first states, which have the batch where the input has it
                if (state := node.input(index)) is not ABSENT and state not in batched:
                    is_zero = not self._of(state).small.any()
                    repeated = self._repeated(state, values.axis, count)
                    node.inputs[index] = ABSENT if is_zero else repeated
        return node.inputs != before

    def _repeated(self, edge: Edge, axis: int, count: Edge) -> Edge:
        """What all examples share, once for each."""
        after = [1] * (self._of(edge).small.ndim - axis - 1)
        one = edge.part(axis, 0, 1) if self._batch > 1 else edge
        return op("Expand", one, op("Concat", count, after, axis=0) if after else count)


def _before_batch(x: _Values) -> int:
    return math.prod(x.small.shape[: x.axis]) * x.outer


def _batch_axis(x: _Values, shape: tuple[int, ...], target: list[int], batch: int) -> int:
    """The axis of `shape` that the batch goes into. A batch of 1 often fits several."""
    before = _before_batch(x)
    fitting = [
        axis
        for axis in range(len(shape))
        if before % math.prod(shape[:axis]) == 0
        and math.prod(shape[: axis + 1]) % (before * batch) == 0
    ]

    def likelihood(axis: int) -> tuple[bool, ...]:
        is_own = shape[axis] == batch
        in_place = is_own and axis == x.axis and len(shape) == x.small.ndim
        # Attention joins the batch to the heads after it, and a dense layer to the steps before.
        is_joined_to_next = math.prod(shape[:axis]) == before and axis < len(shape) - 1
        return in_place, is_own, target[axis] == -1, is_joined_to_next

    return max(fitting, key=likelihood)
