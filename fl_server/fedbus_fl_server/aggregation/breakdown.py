"""The scores of each device, tag and site, as a value that adds."""

import sys
from collections import Counter
from collections.abc import Collection
from typing import Any

from fedbus_core import limits
from fedbus_core.metrics import comparison, names
from fedbus_core.metrics.breakdown import Row
from fedbus_core.protocol.device import Announcement
from fedbus_core.settings.job import Job
from fedbus_fl_server.aggregation.aggregate import Encoded
from fedbus_fl_server.aggregation.scores import ScoreSums, sound_tally

WORST = 5


class BreakdownSums:
    """A small record for each device. A group has sums of its own, since F1 and AUC are no means.

    Past the limit it keeps the first tags in the alphabet, whatever the order of the devices.
    """

    def __init__(self, job: Job) -> None:
        self.devices: dict[str, Row] = {}
        self.tags_left_out = False
        self._job = job
        self._tags: dict[str, ScoreSums] = {}
        self._sites: dict[str, ScoreSums] = {}

    def add(self, device: str, tags: Collection[str], announcement: Announcement) -> None:
        if not (row := self._row(announcement)):
            return
        self.devices[device] = row
        for tag in set(tags):
            if sums := self._of_tag(tag):
                sums.add_scores(device, announcement)

    def add_site(self, site: str, scores: Encoded) -> None:
        """All of a server's devices are at its site, so its scores are added as one."""
        self._sites.setdefault(site, ScoreSums(self._job)).merge(scores)

    def merge(self, head: Any) -> None:
        devices, tags, left_out = head
        self.devices |= devices
        self.tags_left_out |= left_out
        for tag, scores in tags.items():
            if sums := self._of_tag(tag):
                sums.merge(Encoded(scores))

    def encode(self) -> Any:
        tags = {tag: sums.encode().head for tag, sums in self._tags.items()}
        return self.devices, tags, self.tags_left_out

    def tags(self) -> dict[str, Row]:
        return _rows(self._tags)

    def sites(self) -> dict[str, Row]:
        return _rows(self._sites)

    def usual_metrics(self) -> list[str]:
        """Those that at least half as many devices have as have the commonest."""
        counts = Counter(
            name for row in self.devices.values() for name in row if name != "examples"
        )
        return [name for name, count in counts.items() if 2 * count >= max(counts.values())]

    def values(self, metric: str) -> dict[str, float]:
        return {id: row[metric] for id, row in self.devices.items() if metric in row}

    def worst(self, metric: str) -> list[str]:
        """Nobody, if the metric's name does not say which way is better."""
        if (more := comparison.more_is_better(metric, self._job)) is None:
            return []
        values = self.values(metric)
        return sorted(values, key=lambda id: (values[id] if more else -values[id], id))[:WORST]

    def _of_tag(self, tag: str) -> ScoreSums | None:
        if tag not in self._tags:
            self._tags[tag] = ScoreSums(self._job)
            if len(self._tags) > limits.SCORED_TAGS:
                del self._tags[max(self._tags)]
                self.tags_left_out = True
        return self._tags.get(tag)

    def _row(self, announcement: Announcement) -> Row:
        """Empty if the device has scored nothing."""
        if (examples := announcement.held_out) == 0:
            return {}
        values = {name: value for name, (value, _) in announcement.scores.items()}
        if tally := sound_tally(announcement.tally, examples):
            values |= tally.metrics(self._job, detailed=0)
        details = (*names.PER_CLASS, names.IMBALANCE)
        own = [n for n in values if names.may_be_held_out(n) and not n.startswith(details)]
        main = comparison.spread_metric(own, self._job)
        own.sort(key=lambda name: (name != main, name not in comparison.DECIDING, name))
        row = {sys.intern(name): values[name] for name in own[: limits.DEVICE_METRICS]}
        return row | {"examples": examples} if row and examples else row


def _rows(groups: dict[str, ScoreSums]) -> dict[str, Row]:
    return {
        name: sums.metrics() | {"devices": sums.scorers, "examples": sums.examples}
        for name, sums in sorted(groups.items())
        if sums.scorers
    }
