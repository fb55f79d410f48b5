"""What a server remembers of each device from one round of a job to the next."""

from collections import defaultdict
from dataclasses import dataclass


@dataclass(slots=True)
class _Activity:
    """One device's entry."""

    sketch: str | None = None  # the last that it was given
    began: tuple[int, float] | None = None  # the round and time of its request, until it reports


class Activity:
    """For the devices that have taken part in one job here. A restart forgets it, harmlessly."""

    def __init__(self) -> None:
        self._devices: defaultdict[str, _Activity] = defaultdict(_Activity)
        self._uncounted: dict[str, int] = {}  # the round of an update that a device holds

    def sketch(self, id: str) -> str | None:
        return self._devices[id].sketch

    def note_sketch(self, id: str, digest: str | None) -> None:
        self._devices[id].sketch = digest

    def note_request(self, id: str, round: int, now: float) -> None:
        self._devices[id].began = round, now

    def elapsed(self, id: str, now: float) -> float:
        began = self._devices[id].began
        return now - began[1] if began else 0.0

    def note_report(self, id: str, round: int, now: float) -> float:
        """Returns the seconds since its request in this round, or 0 for a repeated report."""
        device = self._devices[id]
        if device.began is None or device.began[0] != round:
            return 0.0
        since, device.began = device.began[1], None
        return now - since

    def note_update(self, id: str, trained: int) -> None:
        self._uncounted[id] = trained

    def note_outcome(self, id: str) -> None:
        self._uncounted.pop(id, None)

    def holding_updates(self, oldest: int) -> set[str]:
        """The devices with an uncounted update from this round or a later one."""
        return {id for id, round in self._uncounted.items() if round >= oldest}
