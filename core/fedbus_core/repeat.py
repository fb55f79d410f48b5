"""A job that runs again and again. Each run is a job of its own, with the same brief."""

import re

from xxhash import xxh3_64_intdigest

from fedbus_core.values import Amount, Positive, Value

UNITS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}
SHORTEST, LONGEST = 1, 366 * UNITS["d"]


class Repeat(Value):
    """How a job repeats, and what each run hands on to the next."""

    seconds: Positive  # from the start of one run to that of the next
    afresh: bool = False  # every run starts from the submitted model, and not from the release
    due: Amount = 0  # the Unix time of the next run


def seconds_of(text: str) -> float:
    """From an interval such as "24h" or "1.5 d"."""
    match = re.fullmatch(r"\s*([0-9]+(?:\.[0-9]+)?)\s*([a-z]+)\s*", text.lower())
    if not match or match[2] not in UNITS:
        raise ValueError('give a number and one of the units s, m, h and d, as in "24h"')
    if not SHORTEST <= (seconds := float(match[1]) * UNITS[match[2]]) <= LONGEST:
        raise ValueError('give an interval from "1s" to "366d"')
    return seconds


def seed_of_run(seed: int, job: str) -> int:
    """With one seed, two runs from one model could have equal updates, whose sums would cancel."""
    return xxh3_64_intdigest(f"{seed}/{job}".encode()) >> 11
