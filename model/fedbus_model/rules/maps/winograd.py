"""A convolution's gradients by minimal filtering (Lavin and Gray, arXiv 1509.09308).

Maps are cut into tiles. Tiles and kernels are read as polynomials and evaluated at a few points,
where convolving is one matrix product for each point. That takes about a quarter of the
multiplications, and no copy of every window.

The forward pass stays direct, since rounding would move exact zeros to either side of a Relu.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedbus_model.graph import Edge, Node, constant, op
from fedbus_model.rules.maps.channels import channel_sums
from fedbus_model.rules.maps.transposes import PLACES_FIRST, maps_from, places_first
from fedbus_model.rules.maps.windows import Windows
from fedbus_model.rules.shapes import (
    Backward,
    Gradients,
    fixed,
    indices,
    reshape_like,
    transposed,
)

POINTS = 9  # at most, along an axis. Each one more loses about another bit of precision
PASS_COST = 16  # multiplications that take as long as writing one number and reading it back
LANES = 16  # a matrix product with fewer columns takes no less time


@dataclass(frozen=True)
class _Axis:
    """One axis of a convolution, cut into tiles, and the matrices that take it to the points."""

    size: int  # of the input
    steps: int  # of the output
    taps: int
    before: int  # padding

    @property
    def width(self) -> int:
        """Of a tile of the output."""
        widths = range(1, POINTS + 2 - self.taps)
        return min(widths, key=lambda n: math.ceil(self.steps / n) * (n + self.taps - 1))

    @property
    def points(self) -> int:
        return self.width + self.taps - 1

    @property
    def values(self) -> int:
        """One for each point of each tile."""
        return self.points * math.ceil(self.steps / self.width)

    def of_input(self) -> Edge:
        """[values, size]"""
        return self._tiled(np.linalg.inv(self._powers(self.points)).T, self.size, self.before)

    def of_output(self) -> Edge:
        """[values, steps]"""
        return self._tiled(self._powers(self.width), self.steps, 0)

    def of_kernel(self) -> Edge:
        """[points, taps]"""
        return constant(self._powers(self.taps).astype(np.float32))

    def _powers(self, terms: int) -> NDArray[np.floating]:
        """Evaluates a polynomial at the points. At the last, infinity, it is its last term."""
        # Of the powers of a tangent, this one spaces the points for the least rounding error.
        slopes = np.tan(np.pi * (np.arange(1, self.points) / self.points - 0.5))
        finite = np.vander(np.sign(slopes) * np.abs(slopes) ** 0.75, terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    def _tiled(self, matrix: NDArray[np.floating], length: int, before: int) -> Edge:
        """Applies `matrix` to each tile. It is built at load time, so plans stay small."""
        terms, starts = matrix.shape[1], np.arange(0, self.steps, self.width) - before
        at = indices(np.array(terms)).reshape(-1, 1, 1) + starts[:, None]
        picks = op("Equal", at, indices(np.array(length))).cast().reshape(terms, -1)
        return (constant(matrix.astype(np.float32)) @ picks).reshape(-1, length)


def winograd_conv(node: Node, batch: int) -> Backward | None:
    """The gradient of a plain 2-D Conv, if it takes less time and memory this way."""
    x, weight, y = node.inputs[0], node.inputs[1], node.outputs[0]
    if x.rank != 4 or None in (*x.shape[1:], *weight.shape) or node.get("group", 1) > 1:
        return None
    outputs, inputs, *kernel = fixed(weight, range(4))
    windows = Windows.of(node, x, y, kernel)
    if max(kernel) >= POINTS or (windows.strides * windows.dilations > 1).any():
        return None
    geometry = zip(windows.sizes, windows.steps, kernel, windows.before, strict=True)
    down, across = (_Axis(*map(int, axis)) for axis in geometry)
    if not _pays(down, across, inputs, outputs, batch):
        return None
    points = down.points * across.points

    def at_points(like: Edge, maps: Edge, high: Edge, wide: Edge) -> Edge:
        """From [batch, channels, height, width] to [points, tiles * batch, channels]."""
        channels, height, width = fixed(like, range(1, 4))
        rows = wide @ places_first(maps).reshape(height, width, -1)
        rows = rows.reshape(height, across.points, -1).transpose(1, 0, 2)
        return (high @ rows).reshape(points, -1, channels)

    def back_from_points(dvalues: Edge, high: Edge, wide: Edge) -> Edge:
        """The gradient of `at_points` of the input."""
        drows = high.transpose(1, 0) @ dvalues.reshape(across.points, down.values, -1)
        drows = drows.transpose(1, 0, 2).reshape(down.size, across.values, -1)
        return maps_from(PLACES_FIRST, wide.transpose(1, 0) @ drows, x)

    def gradient(_: Node, dy: Edge) -> Gradients:
        high, wide = down.of_input(), across.of_input()
        tiles = at_points(x, x, high, wide)
        dproducts = at_points(y, dy, down.of_output(), across.of_output())
        of_kernel = across.of_kernel().reshape(-1, 1, 1, across.taps)
        of_kernel = (of_kernel * down.of_kernel().reshape(-1, down.taps, 1)).reshape(points, -1)

        dkernels = transposed(transposed(tiles) @ dproducts).reshape(points, -1)
        dweight = (of_kernel.transpose(1, 0) @ dkernels).transpose(1, 0)
        kernels = op("Gemm", of_kernel, op("Flatten", weight, axis=2), transB=1)
        dx = back_from_points(dproducts @ kernels.reshape(points, outputs, inputs), high, wide)
        return [dx, reshape_like(dweight, weight), channel_sums(dy)]

    return gradient


def _pays(down: _Axis, across: _Axis, inputs: int, outputs: int, batch: int) -> bool:
    """Counts multiplications and numbers for both gradients, here and in the direct way."""
    taps, values = down.taps * across.taps, batch * down.values * across.values
    places = batch * down.steps * across.steps
    patches, maps = places * taps * inputs, places * (2 * inputs + outputs)
    direct = 2 * patches * outputs + PASS_COST * (2 * patches + maps)

    kernels, tiles = down.points * across.points * inputs * outputs, values * (2 * inputs + outputs)
    products = values * (inputs * max(outputs, LANES) + outputs * max(inputs, LANES))
    transforms = tiles * down.size * (1 + across.size / down.values) + 2 * kernels * taps
    ours = products + transforms + PASS_COST * (2 * tiles + 3 * kernels)
    return ours < direct and tiles + 2 * kernels <= patches + maps
