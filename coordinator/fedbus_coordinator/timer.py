"""The timer: it starts at a round's first request, and runs to the second threshold."""


class Timer:
    def __init__(self, seconds: float, now: float) -> None:
        self.seconds = seconds
        self.started = False
        self._since = now  # a round with no request at all waits as long from its opening

    def start(self, now: float) -> None:
        if not self.started:
            self.started, self._since = True, now

    @property
    def end(self) -> float:
        return self._since + self.seconds

    def elapsed(self, now: float) -> float:
        return now - self._since if self.started else 0.0
