"""What a server remembers of each device from one round of a job to the next."""

import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

TIMES_KEPT = 4


class Started(NamedTuple):
    """A duty that a device has taken on, and has not yet reported."""

    round: int
    at: float
    whole: bool  # this server saw it from its start, so its time can be measured


@dataclass(slots=True)
class _Activity:
    """One device's entry."""

    sketch: str | None = None  # the last that it was given
    invited: tuple[int, float] | None = None  # round and time, until it answers
    delay: float | None = None  # from its last invitation to its answer
    started: Started | None = None
    times: tuple[float, ...] = ()  # from request to report, in its last few rounds
    usual: float | None = None
    missed: bool = False  # a round closed before it had an outcome, and it has had none since
    restarts: int = 0  # in the middle of a duty, since it last counted


class Activity:
    """For the devices that one job has invited here. After a restart they are all new again.

    Times are those that this server has measured. What a device says of its own is not used.
    """

    def __init__(self) -> None:
        self._devices: defaultdict[str, _Activity] = defaultdict(_Activity)
        self._uncounted: dict[str, int] = {}  # the round of an update that a device holds
        self._duty: str | None = None

    def note_duty(self, duty: str) -> None:
        """A device's time for one duty says little of its time for another."""
        if duty != self._duty:
            self._duty = duty
            for device in self._devices.values():
                device.times, device.usual = (), None

    def sketch(self, id: str) -> str | None:
        return self._devices[id].sketch

    def delay(self, id: str) -> float | None:
        return self._devices[id].delay

    def started(self, id: str) -> Started | None:
        return self._devices[id].started

    def usual_seconds(self, id: str) -> float | None:
        """From its last few times. One stall does not raise it, and two in a row do."""
        return self._devices[id].usual

    def missed(self, id: str) -> bool:
        return self._devices[id].missed

    def holding_updates(self, oldest: int) -> set[str]:
        """The devices with an uncounted update from this round or a later one."""
        return {id for id, round in self._uncounted.items() if round >= oldest}

    def working_since(self, rounds: range) -> set[str]:
        """The devices that are still at a duty from one of these rounds."""
        return {id for id, d in self._devices.items() if d.started and d.started.round in rounds}

    def note_sketch(self, id: str, digest: str | None) -> None:
        self._devices[id].sketch = digest

    def note_invitation(self, id: str, round: int, now: float) -> None:
        device = self._devices[id]
        # The answer to an earlier one may still be on a slow way, and would tell its delay.
        if device.invited is None or device.delay is not None or round - device.invited[0] > 100:
            device.invited = round, now

    def note_answer(self, id: str, round: int, now: float) -> None:
        if (device := self._devices.get(id)) and device.invited and device.invited[0] <= round:
            if device.invited[0] == round:
                device.delay = now - device.invited[1]
            device.invited = None

    def note_request(self, id: str, round: int, now: float, *, whole: bool) -> None:
        self._devices[id].started = Started(round, now, whole)

    def note_update(self, id: str, trained: int) -> None:
        self._uncounted[id] = trained

    def note_report(self, id: str, round: int, now: float, *, complete: bool) -> None:
        """The duty of that round is over. Only a `complete` one says how long the device takes."""
        device = self._devices.get(id)
        if device is None or (started := device.started) is None or started.round != round:
            return
        device.started = None
        if complete and started.whole:
            device.times = (*device.times[1 - TIMES_KEPT :], now - started.at)
            device.usual = max(statistics.median_low(device.times), min(device.times[-2:]))

    def note_miss(self, id: str) -> None:
        self._devices[id].missed = True

    def note_outcome(self, id: str, *, counted: bool) -> None:
        self._uncounted.pop(id, None)
        device = self._devices[id]
        device.missed, device.restarts = False, 0 if counted else device.restarts

    def note_restart(self, id: str) -> int:
        """Returns how often in a row it has restarted in the middle of a duty, or 0 if not now."""
        device = self._devices.get(id)
        if device is None or device.started is None:
            return 0
        device.restarts += 1
        device.started = device.started._replace(whole=False)
        return device.restarts
