"""A job's trees so far. They stand where another job has its weights.

The bytes are a row of msgpack arrays: the `Bins`, and then a `Level` and a `Frontier` for each
round. Rounds only append, so a device downloads no more than what it has missed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Self

import msgpack
import numpy as np
from numpy.typing import NDArray

from fedbus_core import limits
from fedbus_core.blob import Buffer
from fedbus_core.trees.columns import Columns

BINNING_ROUNDS = 5
BINS = 256  # of a column, at most. The last is for a gap.
GAP = BINS - 1
MOST_BYTES = 64 * limits.MIB

Floats = NDArray[np.float32]


class Bins(NamedTuple):
    """Where each column is cut. A bin ends with its edge, and the last has none.

    The first rounds narrow the edges down. Until they have, targets that are numbers follow the
    columns here, so that their size is found too.
    """

    rounds_left: int
    edges: list[Floats]
    has_gaps: list[bool]
    base: list[float]  # for each output, the prediction without any tree
    scale: list[float]  # and the unit of its gradients
    filled: Sequence[Floats] = ()  # while rounds are left: each column's `edges.filled_ranges`

    def encode(self) -> bytes:
        return bytes(msgpack.packb(self, default=lambda array: array.astype("<f4").tobytes()))

    @classmethod
    def unpacked(cls, fields: list[Any]) -> Self:
        bins = cls(*fields)
        edges, filled = (
            [np.frombuffer(own, "<f4") for own in f] for f in (bins.edges, bins.filled)
        )
        return bins._replace(edges=edges, filled=filled)


class Level(NamedTuple):
    """What one round has made of each open node. A node has two sides, which take a step each.

    A leaf's value is the sum of the steps on the way to it.
    """

    columns: NDArray[np.int32]  # -1 if the node is not split. All its rows then take the left side.
    goes_right: NDArray[np.bool_]  # [nodes, BINS]
    steps: Floats  # [nodes, 2, outputs]
    gains: Floats  # how much each split has lowered the loss
    opens: NDArray[np.bool_]  # [nodes, 2]: the sides that are the next level's nodes, in this order

    def packed(self) -> list[bytes]:
        arrays = self.columns.astype("<i4"), np.packbits(self.goes_right), self.steps.astype("<f4")
        return [own.tobytes() for own in (*arrays, self.gains.astype("<f4"), self.opens)]

    @classmethod
    def unpacked(cls, fields: list[bytes]) -> Self:
        columns, bits, steps, gains, opens = map(
            np.frombuffer, fields, ("<i4", "u1", "<f4", "<f4", "?")
        )
        nodes = len(columns)
        goes_right = np.unpackbits(bits).view(np.bool_).reshape(nodes, BINS)
        return cls(columns, goes_right, steps.reshape(nodes, 2, -1), gains, opens.reshape(nodes, 2))


class Node(NamedTuple):
    """An open node, as far as the rounds before can tell."""

    rows: int  # that a round's sample has in it
    mass: int  # a bound on every sum of its histograms, with room for devices that were away


class Frontier(NamedTuple):
    """What the next round begins with."""

    draw: int = 0  # counts the samples of rows, so that no two sums are over the same one
    examples: int = 0  # in the last round that has counted all rows
    depth: int = 0
    nodes: tuple[Node, ...] = ()
    root: Node = Node(0, 0)  # of the newest tree
    top: float = 1.0  # the largest gradient that is sent, in the units of `Bins.scale`
    is_new: bool = False  # the last round has changed the predictions
    most_examples: int = 0  # in any round so far


@dataclass(frozen=True, slots=True)
class Forest:
    """A view of the bytes."""

    data: Buffer
    bins: Bins
    frontier: Frontier
    _levels: list[list[bytes]]

    @classmethod
    def start(cls, bins: Bins, frontier: Frontier) -> bytes:
        """The bytes of a forest that has no trees."""
        return bins.encode() + _step(None, frontier)

    @classmethod
    def decode(cls, data: Buffer) -> Self:
        unpacker = msgpack.Unpacker(max_buffer_size=2 * MOST_BYTES)
        unpacker.feed(data)
        levels, last = [], 0
        try:
            bins = Bins.unpacked(unpacker.unpack())
            while unpacker.tell() < len(data):
                unpacker.read_array_header()
                if level := unpacker.unpack():
                    levels.append(level)
                last = unpacker.tell()
                unpacker.skip()  # only the last frontier counts, and the rest would take most time
        except msgpack.OutOfData:
            raise ValueError("the trees are cut short") from None
        frontier = Frontier(*msgpack.unpackb(data[last:]))
        nodes, root = tuple(map(Node._make, frontier.nodes)), Node(*frontier.root)
        return cls(data, bins, frontier._replace(nodes=nodes, root=root), levels)

    def extended(self, level: Level | None, frontier: Frontier) -> bytes:
        return b"".join([self.data, _step(level, frontier)])

    def revised(self, **fields: Any) -> bytes:
        """The same trees, with these fields of the frontier changed."""
        return self.extended(None, self.frontier._replace(**fields))

    def __len__(self) -> int:
        """The number of levels."""
        return len(self._levels)

    def levels(self, first: int = 0) -> Iterator[Level]:
        return map(Level.unpacked, self._levels[first:])

    def splits(self, first: int = 0) -> tuple[NDArray[np.int32], Floats]:
        """Each node's column and gain, from that level on. The gain is 0 if it is not split."""
        columns, gains = (b"".join(level[at] for level in self._levels[first:]) for at in (0, 3))
        return np.frombuffer(columns, "<i4"), np.frombuffer(gains, "<f4")

    def trees(self) -> list[list[Level]]:
        """The last may be unfinished. It counts as far as it has come."""
        return [list(map(Level.unpacked, self._levels[a:b])) for a, b in pairwise(self._bounds())]

    @property
    def tree_count(self) -> int:
        return len(self._bounds()) - 1

    def importances(self, columns: Columns) -> dict[str, float]:
        """Each feature's share of the gain of all splits, from the largest down."""
        features = columns.features
        gains, source_of = np.zeros(len(features)), np.array(columns.sources)
        split_columns, split_gains = self.splits()
        np.add.at(gains, source_of[split_columns], split_gains)
        shares = (gains / (gains.sum() or 1)).round(4)
        return {features[at]: float(shares[at]) for at in np.argsort(-shares, kind="stable")}

    def _bounds(self) -> list[int]:
        ends = [at for at, level in enumerate(self._levels, 1) if b"\1" not in level[-1]]
        return sorted({0, *ends, len(self)})


def _step(level: Level | None, frontier: Frontier) -> bytes:
    step: Any = level and level.packed(), frontier
    return bytes(msgpack.packb(step))
