"""Exponential back-off, for everything that tries again."""


def backoff(failures: int, first: float, longest: float) -> float:
    """The seconds to pause: `first`, doubled for each failure so far, and at most `longest`."""
    return min(first * (1 << min(failures, 32)), longest)
