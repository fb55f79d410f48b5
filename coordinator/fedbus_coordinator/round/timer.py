"""The timer: it starts at a round's first request, and runs to the second threshold."""

STRAGGLER = 2.5  # times the median device's time
JITTER_SECONDS = 0.05


class Timer:
    """The time since a round's first request, and when it runs out."""

    def __init__(self, seconds: float, now: float) -> None:
        self.seconds = seconds
        self.started = False
        self._cut = float("inf")
        self._since = now  # a round with no request at all waits as long from its opening

    def start(self, now: float) -> None:
        if not self.started:
            self.started, self._since = True, now

    @property
    def end(self) -> float:
        return self._since + min(self.seconds, self._cut)

    def cut_short(self, now: float) -> None:
        """Half of the updates are in, and late ones can join a later round: end this one soon."""
        self._cut = min(self._cut, STRAGGLER * self.elapsed(now) + JITTER_SECONDS)

    def elapsed(self, now: float) -> float:
        return now - self._since if self.started else 0.0
