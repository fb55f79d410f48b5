"""The timer: it starts at a round's first request, and runs to the second threshold."""

import math

from fedbus_coordinator.round.thresholds import LONGEST_SECONDS

SLOWEST = 100.0  # times the median device's time: the cap on waiting for any one device
STRAGGLER = 2.5  # the same where late updates count, for a device that loses nothing by it
JITTER_SECONDS = 0.05


class Timer:
    """The time since a round's first request, and when it runs out.

    An automatic threshold stretches for devices that servers still wait for, up to the cap. A
    preset one is itself the cap.
    """

    def __init__(self, seconds: float, now: float, least_cap: float | None) -> None:
        """`least_cap` is None for a preset threshold."""
        self.cap = seconds if least_cap is None else LONGEST_SECONDS
        self._threshold, self._least_cap = seconds, least_cap
        self._stretched = 0.0
        self._cut = math.inf
        self._started = self._half_in = False
        self._since = now  # a round with no request at all waits as long from its opening

    @property
    def seconds(self) -> float:
        """The second threshold as it stands."""
        return round(min(max(self._threshold, self._stretched), self.cap), 2)

    def end(self, *, enough: bool) -> float:
        """Only a round with `enough` updates to be committed is cut short for late updates."""
        threshold = min(self._threshold, self._cut) if enough else self._threshold
        return self._since + min(max(threshold, self._stretched), self.cap)

    def elapsed(self, now: float) -> float:
        return now - self._since if self._started else 0.0

    def start(self, now: float) -> None:
        if not self._started:
            self._started, self._since = True, now

    def stretch(self, wait: float, now: float) -> None:
        """Servers wait so many more seconds for a device."""
        self._stretched = now - self._since + wait if wait else 0.0

    def note_half_in(self, now: float, *, late_updates: bool) -> None:
        """Half of the devices have reported, so the time until now is the median device's."""
        if self._half_in:
            return
        self._half_in, median = True, self.elapsed(now)
        if self._least_cap is not None:
            self.cap = min(max(self._least_cap, SLOWEST * median), LONGEST_SECONDS)
        if late_updates:
            self._cut = STRAGGLER * median + JITTER_SECONDS
