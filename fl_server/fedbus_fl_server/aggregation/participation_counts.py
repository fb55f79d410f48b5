"""For each device, its last committed update and how many it has had. It is in the checkpoint."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from fedbus_core import sampling
from fedbus_core.blob import Buffer
from fedbus_core.sampling import Keys

SECTION = "participations"
ENTRY = np.dtype([("key", "<u8"), ("round", "<u4"), ("count", "<u4")])
Entries = NDArray[np.void]


def pack_entries(updates: Iterable[tuple[str, int, int]]) -> bytes:
    """From each device's id, the round that it trained in, and its own count, which may be 0."""
    return np.array(
        [(sampling.key(id), round, count) for id, round, count in updates], ENTRY
    ).tobytes()


def entries(data: Buffer) -> Entries:
    return np.frombuffer(data, ENTRY)


class ParticipationCounts:
    """Each device's last round and its count of updates, by the key of the device."""

    def __init__(self, data: Buffer | None) -> None:
        self._entries = entries(data or b"")  # sorted by key
        self._keys = np.ascontiguousarray(self._entries["key"])

    def __len__(self) -> int:
        return len(self._entries)

    def look_up(self, keys: Keys) -> Entries:
        """A device that has never counted has round 0 and count 0."""
        found = np.zeros(len(keys), ENTRY)
        if len(self._entries):
            at = np.searchsorted(self._keys, keys).clip(max=len(self._entries) - 1)
            known = self._keys[at] == keys
            found[known] = self._entries[at[known]]
        return found

    def last_round(self, key: int) -> int:
        return int(self.look_up(np.array([key], np.uint64))["round"][0])

    @property
    def counts(self) -> NDArray[np.uint32]:
        return self._entries["count"]

    def after(self, counted: Entries, budget: int) -> bytes:
        """The table with a round's entries. One with round 0 only puts a count right.

        A device that claims to have spent more than the `budget` is believed only that far.
        """
        new = counted.copy()
        before = self.look_up(counted["key"])
        trained = new["round"] > 0
        new["count"] = np.maximum(new["count"].clip(max=budget), before["count"] + trained)
        new["round"] = np.where(trained, new["round"], before["round"])
        merged = np.concatenate([self._entries[~np.isin(self._keys, new["key"])], new])
        return merged[np.argsort(merged["key"])].tobytes()
