"""The geometry of a kernel that slides over a tensor, for convolutions and pools."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbus_model.graph import Edge, Node, constant, op
from fedbus_model.rules.shapes import fixed

Sizes = NDArray[np.int64]  # one for each spatial axis


@dataclass(frozen=True)
class Windows:
    """The sizes, strides and padding with which a kernel slides over a tensor."""

    sizes: Sizes  # of what the kernel slides over
    steps: Sizes  # how many places it takes
    kernel: Sizes
    strides: Sizes
    dilations: Sizes
    before: Sizes  # padding

    @classmethod
    def of(cls, node: Node, wide: Edge, narrow: Edge, kernel: list[int]) -> "Windows":
        axes, ones = range(2, wide.rank), [1] * len(kernel)
        sizes, steps = np.array(fixed(wide, axes)), np.array(fixed(narrow, axes))
        strides, dilations = (np.array(node.get(key, ones)) for key in ("strides", "dilations"))
        before = np.array(node.get("pads", [0] * len(kernel))[: len(kernel)])
        padding = node.get("auto_pad", "NOTSET")
        if padding.startswith("SAME") or node.get("output_shape"):
            total = np.maximum(
                (steps - 1) * strides + dilations * (np.array(kernel) - 1) + 1 - sizes, 0
            )
            before = total // 2 if padding == "SAME_UPPER" else total - total // 2
        return cls(sizes, steps, np.array(kernel), strides, dilations, before)

    @property
    def reach(self) -> Sizes:
        """From a window's first number to its last."""
        return np.asarray(self.dilations * (self.kernel - 1))

    @property
    def after(self) -> Sizes:
        """The padding that the last window covers. Negative where it stops short of the end."""
        span = (self.steps - 1) * self.strides + self.reach + 1
        return np.asarray(span - self.before - self.sizes)

    @property
    def keeps_places(self) -> bool:
        """Whether a kernel of size 1 reads each number where it is."""
        return bool(((self.steps == self.sizes) & (self.strides == 1) & (self.before == 0)).all())

    @property
    def attributes(self) -> dict[str, Any]:
        return {
            "strides": self.strides.tolist(),
            "dilations": self.dilations.tolist(),
            "pads": [*self.before.tolist(), *np.maximum(self.after, 0).tolist()],
        }

    def positions(self, axis: int) -> Sizes:
        """[steps, kernel]: where each window reads along one axis. Padding is out of range."""
        starts = np.arange(self.steps[axis]) * self.strides[axis] - self.before[axis]
        return np.asarray(starts[:, None] + np.arange(self.kernel[axis]) * self.dilations[axis])

    def without_idle_taps(self) -> tuple["Windows", NDArray[np.float32]]:
        """Cuts off the kernel's edges that read only padding, as on a map smaller than itself.

        Also returns the matrix [taps, taps left] that picks what is left of a kernel.
        """
        cuts = []
        for axis, size in enumerate(self.sizes):
            at = self.positions(axis)
            used = np.flatnonzero(((at >= 0) & (at < size)).any(0)).tolist() or [0]
            cuts.append(slice(used[0], used[-1] + 1))
        taps = np.arange(self.kernel.prod())
        left = taps.reshape(self.kernel)[*cuts]
        before = self.before - self.dilations * np.array([cut.start for cut in cuts], np.int64)
        picks = np.equal.outer(taps, left.ravel()).astype(np.float32)
        return replace(self, kernel=np.array(left.shape), before=before), picks

    def table(self) -> Edge:
        """[taps * places]: the flat position that each tap reads at each place. Padding reads one
        past the end. It is summed from one part for each axis at load time, so plans stay small.
        """
        count, end = len(self.sizes), self.sizes.prod()
        table = constant(np.array(0))
        for axis, size in enumerate(self.sizes):
            at = self.positions(axis).T
            part = np.where((at >= 0) & (at < size), at * self.sizes[axis + 1 :].prod(), end)
            shape = [1] * (2 * count)
            shape[axis], shape[count + axis] = at.shape
            table += part.reshape(shape)
        return op("Min", table, np.array(end)).reshape(-1)

    def patches(self, maps: Edge, channels: int) -> Edge:
        """From [channels, *sizes, batch] to what each tap reads: [channels, taps, places, batch].

        It goes axis by axis from the last, so that the larger copies are of longer rows.
        """
        count, taps = len(self.sizes), 1
        maps = maps.reshape(channels, *self.sizes, -1)
        maps = op("Pad", maps, [0] * count + [1] * count, None, range(1, count + 1))
        for axis, size in reversed(list(enumerate(self.sizes))):
            at = self.positions(axis).T[:, None]
            at = np.where((at >= 0) & (at < size), at, size)  # padding reads the zeros at the end
            rows = maps.reshape(channels * (self.sizes[:axis] + 1).prod(), (size + 1) * taps, -1)
            maps = op("Gather", rows, constant(at * taps) + np.arange(taps)[:, None], axis=1)
            taps *= self.kernel[axis]
        return maps

    def spread(self, dy: Edge, weight: Edge, groups: int = 1) -> Edge:
        """Adds each number of `dy`, times `weight`, over its window."""
        unread = np.maximum(-self.after, 0).tolist()
        return op(
            "ConvTranspose", dy, weight, group=groups, output_padding=unread, **self.attributes
        )
