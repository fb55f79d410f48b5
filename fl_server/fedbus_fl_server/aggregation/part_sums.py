"""The aggregate of a kind of job whose answers are integers, with or without masks."""

from collections.abc import Mapping, Set

from fedbus_core.blob import digest
from fedbus_core.protocol.device import Announcement
from fedbus_core.secure.sums import Numbers, Sums, step_of
from fedbus_core.secure.terms import Layout
from fedbus_fl_server.aggregation.aggregate import Contribution, Encoded, Update


class PartSums:
    """The sum of plain answers, which have the same parts as masked ones."""

    def __init__(
        self,
        layout: Layout,
        unmasked: Mapping[str, Numbers] | None = None,
        withheld: Set[str] = frozenset(),
    ) -> None:
        self.size = sum(part.size for part in layout)
        self.withheld = withheld  # parts that stay masked, since too few devices have sent them
        self._layout, self._sums, self._unmasked = layout, Sums(), unmasked

    def numbers(self) -> Mapping[str, Numbers]:
        """By part. Empty if nothing has been added."""
        sums = self._sums
        return self._unmasked or {p.name: sums.numbers(p, step_of(p, None)) for p in sums.totals}

    def add_scores(self, device: str, announcement: Announcement) -> None:
        """There are none."""

    def add(self, contribution: Contribution, update: Update) -> str | None:
        announced, data = contribution.announcement.update, update[:]
        if not announced or len(data) != self.size or digest(data) != announced.digest:
            return "wrong_checksum"
        self._sums.add(self._layout, data)
        return None

    def merge(self, other: Encoded) -> None:
        if other.body is not None:
            self._sums.add(self._layout, other.body)

    def encode(self) -> Encoded:
        return Encoded(None, self._sums.encode(self._layout) if self._sums.totals else None)

    def clear(self) -> None:
        self._sums = Sums()
