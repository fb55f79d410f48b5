"""Which histograms a round asks for. Devices and servers each work that out from the forest.

A round has a budget of bins. Each open node spends its part on a sample of the columns, which
favours those that have helped lately. It joins their bins into coarser ones: the fewer its rows,
the coarser. Where they are joined changes from round to round, so any threshold can be found.
"""

import math

import numpy as np
from numpy.typing import NDArray

from fedbus_core import sampling
from fedbus_core.secure.terms import Layout, Part
from fedbus_core.settings.job import Job
from fedbus_core.trees.columns import Columns
from fedbus_core.trees.edges import ROWS_IN_A_BIN
from fedbus_core.trees.forest import BINS, GAP, Forest, Frontier

TOP = 32  # a gradient is sent as 0, or as a power of two up to this with its sign
NARROW = 2**15  # sums below this fit 16 bits
USUAL_BINS = 8  # a node looks at fewer columns sooner than at fewer bins of each
RECENT_LEVELS, LEAST_FAVOUR = 32, 0.3
EXPONENTS = 128  # of the residuals that are counted, from 2**-64 on
MOST_SHARE, LARGE_FLEET = 0.8, 50_000

COUNTS, SUMS, NODES, RESIDUALS = "trees/counts", "trees/sums", "trees/nodes", "trees/residuals"

Integers = NDArray[np.int64]


def sample_share(frontier: Frontier) -> float:
    """Of the rows, in a round. Never all, or a node's sums and its children's would cancel."""
    return MOST_SHARE * math.sqrt(LARGE_FLEET / max(frontier.examples, LARGE_FLEET))


def draw_key(job: Job, frontier: Frontier, use: str) -> np.uint64:
    return np.uint64(sampling.key(f"{job.seed}/{frontier.draw}/{use}"))


def class_weights(job: Job) -> NDArray[np.float64]:
    weights = job.model.weights_by_label(job.data.classes)
    return np.array([weights.get(label, 1.0) for label in job.data.classes or ()])


def curvature_top(job: Job, frontier: Frontier) -> float:
    """The largest second derivative that a row can have in a job with classes."""
    return frontier.top / (4 if len(job.data.classes or ()) == 2 else 2)


def binning_layout(forest: Forest) -> Layout:
    """For each column: the rows in each of its buckets, and then its gaps."""
    return (Part(COUNTS, sum(len(edges) + 2 for edges in forest.bins.edges), 4),)


class Histograms:
    """One level's, one after another. Each is of a node and a column.

    A bin holds `channels` sums: a gradient for each output, the second derivative that all classes
    share, and the number of rows. For numbers the last stands for the second derivative too.
    """

    def __init__(self, job: Job, forest: Forest) -> None:
        assert job.trees
        self._job, self._frontier, bins = job, forest.frontier, forest.bins
        self.outputs = len(bins.base)
        self.channels = self.outputs + 1 + bool(job.data.classes)
        self._has_gaps = np.array(bins.has_gaps)
        self._is_category = np.array(Columns.of(job.data).sizes) > 0
        lowest, spans = self._ranges(forest)
        self.nodes, self.columns, self.sizes, self._chance = self._choose(forest, spans)
        self._lowest, self._spans = (own[self.nodes, self.columns] for own in (lowest, spans))
        self.starts = np.r_[0, np.cumsum(self.sizes)]  # of each histogram, and the end of the last
        # The first histogram of each node, and the end of the last.
        self.firsts = np.searchsorted(self.nodes, np.arange(len(forest.frontier.nodes) + 1))
        # Gaps have the last bin, where that leaves enough for the readings.
        is_whole = self.sizes > self._spans
        self.has_gap_bin = self._has_gaps[self.columns] & (is_whole | (self.sizes >= 4))
        self.is_category = self._is_category[self.columns]

    @property
    def layout(self) -> Layout:
        nodes = self._frontier.nodes
        is_narrow = 1.25 * max(node.mass for node in nodes) < NARROW
        sums = Part(SUMS, int(self.starts[-1]) * self.channels, 2 if is_narrow else 4)
        residuals = () if self._job.data.classes else (Part(RESIDUALS, EXPONENTS, 4),)
        return sums, Part(NODES, 2 * len(nodes), 4), *residuals

    def coarse_bins(self, which: slice | Integers = slice(None)) -> NDArray[np.uint8]:
        """[histograms, BINS]: the bin of the histogram that each of its column's bins falls in."""
        fine, chance = self._spans[which, None], self._chance[which, None]
        coarse = (self.sizes - self.has_gap_bin)[which, None]
        place = np.clip(np.arange(BINS) - self._lowest[which, None], 0, fine - 1)
        if (is_category := self.is_category[which]).any():  # they have no order to keep
            keys = sampling.mix(np.add(chance[is_category], np.arange(BINS, dtype=np.uint64)))
            keys[np.arange(BINS) >= fine[is_category]] = 2**64 - 1
            shuffled = np.argsort(keys, kind="stable")
            place[is_category] = np.take_along_axis(shuffled, place[is_category], 1)
        # The joins move by a random shift. One coarse bin is spare, for what that pushes out.
        shift = (chance >> np.uint64(8) & np.uint64(2**24 - 1)).astype(np.int64) % fine
        table = np.where(coarse < fine, (place * (coarse - 1) + shift) // fine, place)
        # A gap without a bin goes with one end, or with the middle if the fleet had none.
        end = (chance[:, 0] & np.uint64(1)).astype(np.int64) * (coarse[:, 0] - 1)
        middle = table[np.arange(len(table)), self._lowest[which] + fine[:, 0] // 2]
        shared = np.where(self._has_gaps[self.columns[which]], end, middle)
        table[:, GAP] = np.where(self.has_gap_bin[which], coarse[:, 0], shared)
        return np.asarray(table, np.uint8)

    def _ranges(self, forest: Forest) -> tuple[Integers, Integers]:
        """[nodes, columns]: the first bin that the splits above a node leave it, and how many."""
        counts = np.array([len(edges) + 1 for edges in forest.bins.edges])
        firsts, ends = np.zeros_like(counts)[None], counts[None]
        for level in forest.levels(len(forest) - forest.frontier.depth):
            parents, sides = np.nonzero(level.opens)
            firsts, ends, columns = firsts[parents], ends[parents], level.columns[parents]
            cuts = (~level.goes_right[parents] & (np.arange(BINS) < counts[columns, None])).sum(1)
            at = np.arange(len(parents)), columns
            cuts, is_ordered = cuts.clip(firsts[at], ends[at]), ~self._is_category[columns]
            firsts[at] = np.where(is_ordered & (sides == 1), cuts, firsts[at]).clip(0, ends[at] - 1)
            ends[at] = np.where(is_ordered & (sides == 0), cuts, ends[at]).clip(firsts[at] + 1)
        return firsts, ends - firsts

    def _choose(
        self, forest: Forest, spans: Integers
    ) -> tuple[Integers, Integers, Integers, sampling.Keys]:
        """For each histogram: its node, its column, its number of bins, and random bits."""
        assert self._job.trees
        budget = self._job.trees.bins
        rows = np.array([max(node.rows, 1) for node in self._frontier.nodes])[:, None]
        whole = spans + self._has_gaps
        usable = np.flatnonzero(whole.max(0) > 1) if whole.max() > 1 else np.array([0])
        # Half of the budget is shared evenly, and half by rows.
        own = budget // (2 * len(rows)) + budget * rows // (2 * rows.sum())
        most = np.minimum(np.maximum(own // len(usable), USUAL_BINS), rows // ROWS_IN_A_BIN)
        numbers = np.arange(len(rows) * len(usable), dtype=np.uint64).reshape(len(rows), -1)
        chance = sampling.mix(numbers + draw_key(self._job, self._frontier, "columns"))
        order = np.argsort((chance >> np.uint64(32)) / _favour(forest)[usable], kind="stable")
        sizes = np.minimum(np.take_along_axis(whole, usable[order], 1), np.maximum(most, 2))
        nodes, at = np.nonzero(np.cumsum(sizes, 1) <= np.maximum(own, sizes[:, :1]))
        return nodes, usable[order[nodes, at]], sizes[nodes, at], chance[nodes, order[nodes, at]]


def _favour(forest: Forest) -> NDArray[np.float64]:
    """How much likelier each column is to be looked at, by the gain that it has lately brought."""
    gains = np.zeros(len(forest.bins.edges))
    np.add.at(gains, *forest.splits(max(len(forest) - RECENT_LEVELS, 0)))
    return LEAST_FAVOUR + gains * len(gains) / (math.fsum(gains) or 1)
