"""The aggregate of a round of training: checked updates, weighed and added in float64."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from fedbus_core.blob import Digester, digest
from fedbus_core.protocol.device import Announcement
from fedbus_core.screening import Scales
from fedbus_core.tensors.update_codec import Malformed, UpdateCodec
from fedbus_core.tensors.weights import BLOCK, Delta, Manifest
from fedbus_fl_server.aggregation.aggregate import Contribution, Encoded, Update, serves_once
from fedbus_fl_server.aggregation.fedavg import FedAvg
from fedbus_fl_server.aggregation.optimisers import Numbers
from fedbus_fl_server.aggregation.pages import release_pages
from fedbus_fl_server.aggregation.scores import ScoreSums

LEAST_NORM = 1e-15  # squares are summed in float32, so a smaller norm may be announced as 0
FREED_AT_ONCE = 2**21  # numbers

Blocks = Callable[[slice], Delta]  # reads a block of a delta


class UpdateSum:
    """A running sum of weighted deltas, with a row for each of the aggregator's groups."""

    def __init__(
        self, manifest: Manifest, codec: UpdateCodec, aggregator: FedAvg, scores: ScoreSums
    ) -> None:
        self.size = 8 * aggregator.groups * manifest.count
        self.sums: Numbers | None = None
        self.weights = [0.0] * aggregator.groups  # of each group's updates
        self.group_examples = [0] * aggregator.groups
        self.scores = scores
        self._manifest, self._codec, self._aggregator = manifest, codec, aggregator
        self._shape = aggregator.groups, manifest.count

    def add_scores(self, device: str, announcement: Announcement) -> None:
        self.scores.add_scores(device, announcement)

    def add(self, contribution: Contribution, update: Update) -> str | None:
        checked = self._check(update, contribution.announcement)
        if isinstance(checked, str):
            return checked
        delta, norms = checked
        group, weight = self._aggregator.place(contribution)
        factors = self._aggregator.factors(contribution, norms)
        self._add(delta, group, tuple(weight * factor for factor in factors))
        self.weights[group] += weight
        self.group_examples[group] += contribution.announcement.examples
        return None

    def merge(self, other: Encoded) -> None:
        weights, examples, scores = other.head
        for group in range(len(self.weights)):
            self.weights[group] += weights[group]
            self.group_examples[group] += int(examples[group])
        self.scores.merge(Encoded(scores))
        if other.body is None:
            return
        values = np.frombuffer(other.body, "<f8").reshape(self._shape)
        if self.sums is None:
            self.sums = values if values.flags.writeable else values.copy()
        else:
            self.sums += values

    def encode(self) -> Encoded:
        examples = [min(count, 2**63 - 1) for count in self.group_examples]
        body = None if self.sums is None else self.sums.ravel().data.cast("B")
        return Encoded((self.weights, examples, self.scores.encode().head), body)

    def clear(self) -> None:
        self.sums = None

    def using_up(self, mean: Callable[[slice], Numbers]) -> Callable[[slice], Numbers]:
        """`mean`, for one pass over the sums in order. Large sums are freed as it goes."""
        sums, freed = self.sums, 0
        if sums is None or not serves_once(self):
            return mean

        def mean_and_free(part: slice) -> Numbers:
            nonlocal freed
            block = mean(part)
            if part.stop - freed >= FREED_AT_ONCE:
                for row in sums:
                    release_pages(row[freed : part.stop])
                freed = part.stop
            return block

        self.clear()
        return mean_and_free

    def _check(self, update: Update, announcement: Announcement) -> tuple[Blocks, Scales] | str:
        """The delta and its norms, if it is what was announced. Else the reason to refuse it."""
        if not announcement.update or len(update) != announcement.update.size:
            return "wrong_checksum"
        is_plain = self._codec.name == "none" and len(update) == self._codec.largest
        read = self._read_plain if is_plain else self._read_encoded
        if isinstance(result := read(update, announcement.update.digest), str):
            return result
        norms = result[1]
        if not all(map(math.isfinite, norms)):
            return "not_finite"
        for found, announced in zip(norms, announcement.norms, strict=True):
            if not math.isclose(found, announced, rel_tol=0.01, abs_tol=LEAST_NORM):
                return "wrong_norm"
        return result

    def _read_plain(self, update: Update, checksum: str) -> tuple[Blocks, Scales] | str:
        """One pass gives the checksum and the norms, and never needs more than a block."""
        digester = Digester()

        def read(part: slice) -> Delta:
            block = _plain_block(update, part)
            digester.update(block.data)
            return block

        norms = self._manifest.norms_by_block(read)
        if digester.hexdigest() != checksum:
            return "wrong_checksum"
        return partial(_plain_block, update), norms

    def _read_encoded(self, update: Update, checksum: str) -> tuple[Blocks, Scales] | str:
        if digest(data := update[:]) != checksum:
            return "wrong_checksum"
        try:
            delta = self._codec.decode(data)
        except Malformed:
            return "wrong_shape"
        return delta.__getitem__, self._manifest.norms(delta)

    def _add(self, delta: Blocks, group: int, factors: Scales) -> None:
        is_first = self.sums is None
        if self.sums is None:  # the first update fills its row, which so needs no zeros
            self.sums = (np.empty if len(self.weights) == 1 else np.zeros)(self._shape, "<f8")
        total, scratch = self.sums[group], np.empty(min(BLOCK, self._manifest.count))
        for run in self._manifest.runs:
            for _, part in run.blocks():
                weighted = total[part] if is_first else scratch[: part.stop - part.start]
                weighted[:] = delta(part)
                weighted *= factors[run.kind]
                if not is_first:
                    total[part] += weighted


def _plain_block(update: Update, part: slice) -> Delta:
    return np.frombuffer(update[4 * part.start : 4 * part.stop], "<f4")
