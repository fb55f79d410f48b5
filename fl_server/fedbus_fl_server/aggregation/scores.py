"""The devices' scores in a round, as a value that adds."""

import operator
from collections.abc import Iterable
from functools import lru_cache, reduce

from fedbus_core.metrics import names
from fedbus_core.metrics.confusion import Confusion
from fedbus_core.metrics.scored import Scores
from fedbus_core.metrics.tally import Tally, imbalance
from fedbus_core.onnx.plan import THRESHOLD
from fedbus_core.protocol.device import Announcement
from fedbus_core.settings.job import Job
from fedbus_fl_server.aggregation import means
from fedbus_fl_server.aggregation.aggregate import Encoded
from fedbus_fl_server.aggregation.round_stats import MOST_FAULTS

FAVOURED = ("loss", "accuracy", "mae", "train_loss", names.SKIPPED_ROWS, THRESHOLD)
APART = 16  # the largest devices, whose tallies are kept apart so that each can be left out

DeviceScores = dict[str, tuple[float, float]]  # each device's value and weight in one metric


class ScoreSums:
    """Gives the metrics of all devices' held-out data together."""

    anonymous = False  # `by_device` has rough values, and no names
    withheld = False  # some scores stay masked, as nearly the same devices have summed them before
    dominated = False  # one anonymous device claims so many examples that the metrics are its own
    unranked = False  # scores lie too close together for the buckets of a masked sum

    def __init__(self, job: Job) -> None:
        self.examples = 0  # held out, as far as devices say or their weights show
        self.scorers = 0  # devices that scored the model
        self.without_data = 0  # devices that say they have nothing held out
        self.malformed: list[str] = []  # some of the devices whose tally was unusable
        watched = [job.stop.metric] if job.stop else []
        self._job, self._means = job, means.Means({*FAVOURED, *watched})
        # Decisions must withstand one device, so for their metrics each device has a record.
        self._records: dict[str, dict[str, tuple[float, float | None]]] = {
            name: {} for name in (THRESHOLD, *watched)
        }
        self.squared_errors: DeviceScores = {}  # their mean on each device, if [stop] watches rmse
        self._tallied = 0  # the scorers that sent a tally
        self._without_recalls = 0  # those that sent neither a tally nor recalls by name
        self._apart: dict[str, Tally] = {}
        self._rest: Tally | None = None

    def add_scores(self, device: str, announcement: Announcement) -> None:
        scores, held_out = announcement.scores, announcement.held_out
        if held_out == 0:
            self.without_data += 1
            self._means.add(scores, means.TRAINED)
            return
        if tally := self._tally_of(device, announcement):
            self._tallied += 1
            self._add_tallies({device: tally})
            scores = scores | tally.recalls(self._job)
            if tally.squares is not None and "rmse" in self._records:
                mean = float(tally.squares.mean()) / tally.examples
                self.squared_errors[device] = mean, float(tally.examples)
        weights = [weight for name, (_, weight) in scores.items() if names.may_be_held_out(name)]
        if weights or held_out:
            self.scorers += 1
            self._without_recalls += not (tally or any(n.startswith(names.RECALL) for n in scores))
            self._add_examples(held_out or max(weights))
        if unweighed := announcement.unweighed:
            self._means.add(_only(scores, names.SKIPPED_ROWS), means.WEIGHED)
            scores = {n: (v, 1.0) for n, (v, _) in scores.items() if n != names.SKIPPED_ROWS}
        trained = {name: scores[name] for name in announcement.of_training or () if name in scores}
        others = {name: score for name, score in scores.items() if name not in trained}
        self._means.add(trained, means.TRAINED)
        self._means.add(others, means.UNWEIGHED if unweighed else means.WEIGHED)
        for name, records in self._records.items():
            value, weight = scores.get(name, (0, 0))
            if weight > 0:
                records[device] = value, None if unweighed else weight

    def _add_examples(self, count: float) -> None:
        self.examples = int(min(self.examples + count, 2**53))  # whatever devices claim

    def merge(self, other: Encoded) -> None:
        counts, malformed, rows, left_out, records, squared_errors, apart, rest = other.head
        self._add_examples(counts[0])
        self.scorers += counts[1]
        self.without_data += counts[2]
        self._tallied += counts[3]
        self._without_recalls += counts[4]
        self.malformed = sorted(self.malformed + malformed)[:MOST_FAULTS]
        self._means.merge(rows, left_out)
        for name, devices in records.items():
            self._records[name] |= devices
        self.squared_errors |= squared_errors
        self._rest = _sum([self._rest, Tally.decode(rest) if rest else None])
        self._add_tallies({device: Tally.decode(data) for device, data in apart.items()})

    def encode(self) -> Encoded:
        counts = (
            float(self.examples),
            self.scorers,
            self.without_data,
            self._tallied,
            self._without_recalls,
        )
        apart = {device: tally.encode() for device, tally in self._apart.items()}
        named = self._means.rows, self._means.left_out, self._records, self.squared_errors
        return Encoded((counts, self.malformed, *named, apart, self._rest and self._rest.encode()))

    @property
    def left_out(self) -> str | None:
        """A metric that is not reported, since the devices have too many between them."""
        return self._means.left_out

    def tally(self, without: str | None = None) -> Tally | None:
        """None unless every scorer sent one: part of a fleet would give wrong metrics."""
        if self._tallied < self.scorers:
            return None
        return _sum([self._rest, *(t for device, t in self._apart.items() if device != without)])

    def metrics(self, detailed: int = names.DETAILED) -> dict[str, float]:
        scores, tally = self._means.scores(), self.tally()
        recalls = {name: scores[name][1] for name in scores if name.startswith(names.RECALL)}
        metrics = {name: value for name, (value, _) in scores.items()}
        if tally:
            metrics |= tally.metrics(self._job, detailed)
        elif self._tallied and self._without_recalls:
            metrics = {name: value for name, value in metrics.items() if name not in recalls}
        else:
            metrics |= imbalance(recalls.values())
        return dict(sorted(metrics.items()))

    def of_training(self) -> tuple[str, ...]:
        """The metrics that come from training, though their names do not say so."""
        return self._means.of_training()

    def confusion(self) -> Confusion | None:
        tally = self.tally()
        return tally.confusion(self._job) if tally else None

    def by_device(self, name: str) -> DeviceScores:
        """Of the anomaly threshold, or of the [stop] metric. Empty unless that is a mean."""
        if not (records := self._records[name]):
            return {}
        usual = self._means.usual_weight(name)
        return {device: (v, weight or usual) for device, (v, weight) in sorted(records.items())}

    def without_each(self, name: str) -> list[float]:
        """A metric of the tally, as it would be without each of the largest devices in turn."""
        tallies = filter(None, map(self.tally, self._apart))
        values = (tally.metrics(self._job, detailed=0).get(name) for tally in tallies)
        return [value for value in values if value is not None]

    def _tally_of(self, device: str, announcement: Announcement) -> Tally | None:
        tally = sound_tally(announcement.tally, announcement.held_out)
        if tally is None and announcement.tally is not None:
            self.malformed = sorted([*self.malformed, device])[:MOST_FAULTS]
        return tally

    def _add_tallies(self, tallies: dict[str, Tally]) -> None:
        self._apart |= tallies
        while len(self._apart) > APART:
            least = min(self._apart, key=lambda device: (self._apart[device].examples, device))
            self._rest = _sum([self._rest, self._apart.pop(least)])


@lru_cache(maxsize=1)  # a device's tally goes into several sums, one after another
def sound_tally(data: bytes | None, examples: int | None) -> Tally | None:
    """None if the device has sent none, or one that cannot be of so many examples."""
    try:
        tally = None if data is None else Tally.decode(data)
        return tally if tally and tally.examples == examples and tally.adds_up() else None
    except ValueError:
        return None


def _only(scores: Scores, name: str) -> Scores:
    return {name: scores[name]} if name in scores else {}


def _sum(tallies: Iterable[Tally | None]) -> Tally | None:
    present = [tally for tally in tallies if tally]
    return reduce(operator.add, present) if present else None
