"""The aggregate of a secure round, whatever its kind: masked parts, added as integers."""

from collections.abc import Collection
from typing import Any, NamedTuple

from fedbus_core import limits
from fedbus_core.blob import Blob
from fedbus_core.protocol.device import Announcement
from fedbus_core.screening import UpdateStats
from fedbus_core.secure.device_set import layout_of
from fedbus_core.secure.sums import Sums
from fedbus_core.secure.terms import Layout, Part
from fedbus_fl_server.aggregation.aggregate import Contribution, Encoded, Update

MOST_SMALL_BYTES = 16 * limits.MIB  # of all the parts that devices name themselves


class Answer(NamedTuple):
    """What stays visible of a device's answer."""

    examples: int
    held_out: int | None
    norms: tuple[float, ...]
    scales: tuple[float, ...]  # zeros, if the limits have refused it
    bounds: dict[str, float]
    parts: Layout
    envelopes: bytes

    @property
    def stats(self) -> UpdateStats:
        return UpdateStats(self.examples, self.norms)


class MaskedSum:
    """`large` are the parts that every device must have. Their sum is the aggregate's body."""

    def __init__(self, large: Layout, left_out: Collection[str] = ()) -> None:
        self._left_out = left_out
        self.size = sum(part.size for part in large)
        self.large, self.sums = large, Sums()
        self.answers: dict[str, Answer] = {}
        self._layouts: dict[Layout, Layout] = {}  # so that devices share one copy of each

    @property
    def small(self) -> list[Part]:
        return sorted(part for part in self.sums.totals if part not in self.large)

    def add_scores(self, device: str, announcement: Announcement) -> None:
        """They are among the parts."""

    def add(self, contribution: Contribution, update: Update) -> str | None:
        said, masked = contribution.announcement, contribution.announcement.masked
        assert masked
        if contribution.device in self._left_out:
            return "left_out"
        if masked.parts:
            data = update[:]
            if Blob.of(data) != said.update:
                return "wrong_checksum"
            new = [p for p in masked.parts if p not in self.sums.totals and p not in self.large]
            if new and sum(part.size for part in (*new, *self.small)) > MOST_SMALL_BYTES:
                return "wrong_metrics"
            uploaded = len(self.large) if masked.rest else len(masked.parts)
            self.sums.add(masked.parts[:uploaded], data)
            self.sums.add(masked.parts[uploaded:], masked.rest)
        self.answers[contribution.device] = Answer(
            said.examples,
            said.held_out,
            said.norms,
            (0.0,) * len(masked.scales) if masked.refused else masked.scales,
            {} if masked.refused else masked.bounds,
            self._layouts.setdefault(masked.parts, masked.parts),
            masked.envelopes,
        )
        return masked.refused

    def merge(self, other: Encoded) -> None:
        layouts, answers, small, data = other.head
        shared = [self._layouts.setdefault(own := layout_of(rows), own) for rows in layouts]
        for id, row in answers.items():
            answer = Answer(*row)
            self.answers[id] = answer._replace(parts=shared[row[5]])
        self.sums.add(layout_of(small), data)
        if other.body is not None:
            self.sums.add(self.large, other.body)

    def encode(self) -> Encoded:
        numbers = {layout: number for number, layout in enumerate(self._layouts)}
        answers: dict[str, Any] = {
            id: (*answer[:5], numbers[answer.parts], answer.envelopes)
            for id, answer in self.answers.items()
        }
        small = self.small
        head = list(numbers), answers, small, bytes(self.sums.encode(small))
        filled = any(part in self.sums.totals for part in self.large)
        return Encoded(head, self.sums.encode(self.large) if filled else None)

    def clear(self) -> None:
        self.sums = Sums()
