"""Examples as trees see them: a bin for each column, and the forest's prediction so far."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbus_core import sampling
from fedbus_core.blob import Blob, digest
from fedbus_core.settings.job import Job
from fedbus_core.trees.columns import Columns
from fedbus_core.trees.forest import BINS, GAP, Floats, Forest, Frontier, Level
from fedbus_core.trees.histograms import draw_key, sample_share
from fedbus_edge_client.data.dataset import Examples
from fedbus_edge_client.data.holdout import row_hashes
from fedbus_edge_client.trees.summaries import batches

BLOCK = 16_384  # rows at a time, so that temporaries stay in the cache


def sampled(keys: sampling.Keys, job: Job, frontier: Frontier) -> NDArray[np.bool_]:
    """The round's sample. It follows from each row's own numbers, wherever the row is."""
    chance = sampling.mix(keys ^ draw_key(job, frontier, "rows"))
    return chance < np.uint64(sample_share(frontier) * 2**64)


class BinnedRows:
    """Follows a forest as it grows, at the cost of its new levels alone."""

    def __init__(self, examples: Examples, job: Job, forest: Forest) -> None:
        count, edges = len(examples), edge_table(forest.bins.edges)
        self.examples = examples
        self.bins = np.empty((count, len(edges)), np.uint8)
        self.keys = np.empty(count, np.uint64)
        self.outputs = np.tile(np.array(forest.bins.base, np.float64), (count, 1))
        shape = (count,) if job.data.classes else self.outputs.shape
        self.y: NDArray[Any] = np.empty(shape, np.int16 if job.data.classes else np.float32)
        self.nodes = np.zeros(count, np.int16)  # in the open level; -1 if the row is in a leaf
        self._levels = 0
        self._seen = Blob.of(b"")
        for part, x, y in batches(examples, Columns.of(job.data)):
            self.bins[part], self.keys[part], self.y[part] = binned(x, edges), row_hashes(x), y
        self.follow(forest)

    def can_follow(self, forest: Forest) -> bool:
        """Whether it has grown from the one that was followed last."""
        return digest(memoryview(forest.data)[: self._seen.size]) == self._seen.digest

    def follow(self, forest: Forest) -> None:
        for level in forest.levels(self._levels):
            self._descend(level)
        self._levels, self._seen = len(forest), Blob.of(forest.data)

    def _descend(self, level: Level) -> None:
        # Each table gets a last row, in which node -1 stays what it is.
        columns = np.append(np.maximum(level.columns, 0), 0)
        goes_right = np.pad(level.goes_right, ((0, 1), (0, 0))).ravel()
        steps = np.pad(level.steps.reshape(level.opens.size, -1), ((0, 2), (0, 0))).astype(float)
        following = np.append(np.where(level.opens.ravel(), np.cumsum(level.opens) - 1, -1), -1)
        following = np.append(following, -1) if level.opens.any() else np.zeros(len(steps), int)
        row_starts = np.arange(min(BLOCK, len(self.bins))) * self.bins.shape[1]
        for start in range(0, len(self.bins), BLOCK):
            part = slice(start, start + BLOCK)
            nodes = self.nodes[part].astype(np.intp)
            bins = self.bins[part].take(row_starts[: len(nodes)] + columns[nodes])
            sides = 2 * nodes + goes_right[nodes * (GAP + 1) + bins]
            self.outputs[part] += steps.take(sides, 0)
            self.nodes[part] = following[sides]


def edge_table(edges: list[Floats]) -> Floats:
    """A row of `BINS` for each column: its edges, and then infinity."""
    table = np.full((len(edges), BINS), np.inf, np.float32)
    for row, own in zip(table, edges, strict=True):
        row[: len(own)] = own
    return table


def binned(x: Floats, table: Floats) -> NDArray[np.uint8]:
    """The number of its column's edges below each value, or `GAP`.

    It is a binary search for all values at once. `np.searchsorted` takes them one by one, and is
    several times slower, since the processor cannot predict its branches.
    """
    edges, places = table.ravel(), np.tile(np.arange(len(table)) * BINS, (len(x), 1))
    step = BINS
    while step := step // 2:
        places += (edges[step - 1 :].take(places) < x) * np.uint8(step)
    bins = places.astype(np.uint8)  # which drops the start of the column's row
    bins[np.isnan(x)] = GAP
    return bins
