"""Which devices have had far less than their share of a job's model, or far more."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from fedbus_core.limits import MOST_NAMED
from fedbus_core.values import Amount, Count, Id, Value

CAUSES = {
    "late": "it had not finished when the round stopped waiting",
    "busy": "it was still at an earlier round",
    "gone": "it dropped off the broker",
    "offline": "it was offline",
    "silent": "it did not answer its invitation",
    "restarts": "its agent keeps restarting in the middle of a round, as when memory runs out",
    "not_now": "its --only-if did not hold",
    "daily_bytes": "its --daily-bytes were used up",
    "privacy_budget": "its privacy budget was spent",
    "secure_only": "it has --secure-only, and the job is not secure",
    "spare_flash": "it has --spare-flash, and a private job keeps a count on disk",
    "left_out": "it was left out, so that a secure sum would differ enough from an earlier one",
    "scaled": "its updates were far larger than the others', and were scaled down",
    "too_large": "its updates were far larger than the others'",
    "stale": "its updates came late, and counted at a discount or not at all",
}


class ShortShare(Value):
    """A device that missed many of the rounds that it was sampled for."""

    device: Id
    missed: Amount  # rounds; an update that counted in part is a part of one
    cause: str  # of most of that


class Dominant(Value):
    """A device that had over half of a round's weight."""

    device: Id
    share: Amount
    examples: Count


class Shares(Value):
    """Shown in status while a job runs, and in its last lines."""

    turns: Amount = 0  # how often a device has been sampled so far, on average
    short: Annotated[tuple[ShortShare, ...], Field(max_length=MOST_NAMED)] = ()  # the worst
    short_count: Count = 0
    dominant: Dominant | None = None

    def describe(self, least: float = 0) -> Iterator[str]:
        """A sentence for each device that has missed at least so many rounds."""
        named = [short for short in self.short if short.missed >= least]
        for short in named:
            missed = max(1, round(short.missed))
            yield (
                f"Device {short.device} counted far less than its share: it missed {missed:,} of "
                f"about {max(missed, round(self.turns)):,} turns. "
                f"{_sentence(CAUSES.get(short.cause, f'the cause was {short.cause}'))}"
            )
        if len(named) == MOST_NAMED < self.short_count:
            yield f"So did {self.short_count - MOST_NAMED:,} more devices."
        if heavy := self.dominant:
            yield (
                f"Device {heavy.device} had {heavy.share:.0%} of a round's weight, with "
                f"{heavy.examples:,} examples. Check that it really has so many."
            )


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."
