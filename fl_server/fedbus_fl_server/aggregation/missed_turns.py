"""Adds up the turns that each device has missed in a job, to name those that lose their share."""

import heapq
from collections.abc import Mapping

import msgpack

from fedbus_core.blob import Buffer
from fedbus_core.limits import MOST_NAMED
from fedbus_core.shares import Shares, ShortShare

SECTION = "missed_turns"
MOST_DEVICES = 10_000  # in the table; those that have missed least make room
FAIR = 0.8  # of its turns

# A turn, or the part of one, that a device has missed, and the cause. A late update that makes up
# for earlier turns is below zero.
Miss = tuple[float, str]


class MissedTurns:
    """By device, the turns missed for each cause. A fleet in which all count has no table."""

    def __init__(self, data: Buffer | None) -> None:
        self._devices: dict[str, dict[str, float]] = msgpack.unpackb(data) if data else {}

    def add(self, misses: Mapping[str, Miss]) -> Buffer:
        """Returns the table, to be stored."""
        for device, (turns, cause) in misses.items():
            causes = self._devices.setdefault(device, {})
            causes[cause] = causes.get(cause, 0) + turns
        self._devices = dict(heapq.nlargest(MOST_DEVICES, self._devices.items(), key=_missed))
        return bytes(msgpack.packb(self._devices))

    def shares(self, before: Shares, sampled: float) -> Shares:
        """After a round that sampled this fraction of the fleet."""
        turns = before.turns + sampled
        # One missed turn is chance, unless the job gives a device hardly more.
        least = max((1 - FAIR) * turns, min(2.0, turns / 2))
        short = [entry for entry in self._devices.items() if _missed(entry) > least - 1e-9]
        named = tuple(
            ShortShare(
                device=id, missed=sum(causes.values()), cause=max(causes, key=causes.__getitem__)
            )
            for id, causes in short[:MOST_NAMED]
        )
        return before.model_copy(update={"turns": turns, "short": named, "short_count": len(short)})


def _missed(entry: tuple[str, dict[str, float]]) -> float:
    return sum(entry[1].values())
