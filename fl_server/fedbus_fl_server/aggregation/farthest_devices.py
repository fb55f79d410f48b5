"""The sum of plain statistics, with the devices whose readings are farthest from the fleet's."""

import numpy as np

from fedbus_core.secure.terms import Layout
from fedbus_core.stats.bloom_table import Words
from fedbus_core.stats.findings import ROWS
from fedbus_fl_server.aggregation.aggregate import Contribution, Encoded, Update
from fedbus_fl_server.aggregation.part_sums import PartSums

NAMED = 3  # devices for each column


class FarthestDevices(PartSums):
    """Whether a far device's sensor is broken is judged later, from the pooled readings."""

    def __init__(self, layout: Layout, ring_places: dict[str, Words]) -> None:
        """`ring_places` has, by column, where its rings are among the words after the rows."""
        super().__init__(layout)
        self.farthest: dict[str, dict[str, int]] = {id: {} for id in ring_places}  # with the ring
        self._columns, self._places = list(ring_places), np.array([*ring_places.values()])
        self._to_beat = np.zeros(len(ring_places), int)

    def add(self, contribution: Contribution, update: Update) -> str | None:
        if refusal := super().add(contribution, update):
            return refusal
        words = np.frombuffer(update[:], "<u4", offset=ROWS.size)
        rings = words[self._places].view("<u2").argmax(axis=1)
        for at in np.flatnonzero(rings > self._to_beat).tolist():
            self._note(at, {contribution.device: int(rings[at])})
        return None

    def merge(self, other: Encoded) -> None:
        super().merge(other)
        for at, devices in enumerate(other.head):
            self._note(at, devices)

    def encode(self) -> Encoded:
        return super().encode()._replace(head=list(self.farthest.values()))

    def _note(self, at: int, devices: dict[str, int]) -> None:
        both = self.farthest[self._columns[at]] | devices
        kept = sorted(both.items(), key=lambda own: -own[1])[:NAMED]
        self.farthest[self._columns[at]] = dict(kept)
        self._to_beat[at] = kept[-1][1] if len(kept) == NAMED else 0
