"""A device's data in a job of trees: what it adds to a round, and how a forest scores on it."""

from fedbus_core.brief import Brief
from fedbus_core.metrics.scored import Scored
from fedbus_core.secure.terms import Layout
from fedbus_core.task import Task
from fedbus_core.trees.forest import Forest
from fedbus_core.trees.histograms import Histograms, Integers, binning_layout
from fedbus_edge_client.data.dataset import Dataset, data_path
from fedbus_edge_client.data.source import CachedSource
from fedbus_edge_client.trees.rows import BinnedRows
from fedbus_edge_client.trees.scoring import ForestScorer
from fedbus_edge_client.trees.sums import bucket_counts, level_sums

# New rows must pass through every level so far, and a logger adds some all the time. So the files
# are read again only once the forest has grown by this share, and by this many levels.
GROWTH, LEAST_GROWTH = 0.25, 32


class Booster:
    """Keeps one job's data, in bins, from one round to the next."""

    def __init__(self) -> None:
        self._source, self._scorer = CachedSource(), ForestScorer()
        self._kept: tuple[Dataset, BinnedRows] | None = None
        self.last_forest = b""  # the next forest begins with these bytes
        self._read_at = 0  # how many levels the forest had when the files were last read

    def sums(
        self, brief: Brief, forest: Forest, task: Task
    ) -> tuple[Dataset, Layout, dict[str, Integers]]:
        """The data that was summed, the parts of the answer, and the numbers of each part."""
        if forest.bins.rounds_left:
            data = self._training_data(brief, task)
            return data, binning_layout(forest), bucket_counts(data.train, brief.job, forest)
        data, rows = self._rows(brief, forest, task)
        plan, self.last_forest = Histograms(brief.job, forest), bytes(forest.data)
        return data, plan.layout, level_sums(rows, brief.job, forest, plan)

    def score(
        self, brief: Brief, forest: Forest, task: Task, data: Dataset | None = None
    ) -> Scored:
        return self._scorer.score(brief.job, forest, (data or self._load(brief, task)).held_out)

    def _rows(self, brief: Brief, forest: Forest, task: Task) -> tuple[Dataset, BinnedRows]:
        kept = self._kept if self._kept and self._kept[1].can_follow(forest) else None
        if not kept or len(forest) - self._read_at >= max(GROWTH * self._read_at, LEAST_GROWTH):
            data, self._read_at = self._training_data(brief, task), len(forest)
            if not kept or data is not kept[0]:
                self._kept = kept = None  # so that two are never in memory
                self._kept = kept = data, BinnedRows(data.train, brief.job, forest)
        kept[1].follow(forest)
        return kept

    def _training_data(self, brief: Brief, task: Task) -> Dataset:
        data = self._load(brief, task)
        data.check_trainable(task.data)
        return data

    def _load(self, brief: Brief, task: Task) -> Dataset:
        assert brief.plan
        return self._source.load(data_path(task.data), brief.job.data, brief.plan.example)
