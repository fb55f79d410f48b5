"""Finds how many rows have been cut from a series' head, by its landmarks.

A log loses rows at its head and gains them at its end. So if any rows of an earlier read are left,
the last ones are, and a landmark there gives every row the number that it had then.
"""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from fedbus_core.sampling import mix
from fedbus_core.tensors.weights import BLOCK
from fedbus_edge_client.data.holdout import Series
from fedbus_edge_client.data.table import Indices
from fedbus_edge_client.landmarks import Landmark, Landmarks

RUN = 16  # changes from one row to the next that make a landmark
Hashes = NDArray[np.uint64]


class Positions:
    """One pass over a device's files. Call `remember` at its end."""

    def __init__(self, landmarks: Landmarks | None = None) -> None:
        self._landmarks = landmarks or Landmarks()
        self._old: list[Landmark] = []
        self._new: list[Landmark] = []

    def locate(self, hashes: Hashes, window: int, file: Path) -> Series:
        """The series whose rows have these hashes."""
        path = xxh3_64_intdigest(os.fsencode(file))
        keys, rows = _runs(hashes[:-1], window)  # the last row may get more readings
        ordered = np.sort(keys)
        # Each landmark that is still there, with the number that it gives the first row.
        found = [
            (landmark, landmark.row - int(rows[(keys == np.uint64(landmark.key)).argmax()]))
            for landmark in self._among(ordered)
        ]
        if found:
            # Other files may hold the same rows. The file's own landmarks decide, and then the one
            # that implies the smallest cut.
            best, first = min(found, key=lambda f: (f[0].path != path, abs(f[1] - f[0].first)))
            series = Series(len(hashes), best.phase, first)
        else:
            series = Series(len(hashes), float(hashes[:window].sum()) / 2**64, 0)
        is_single = ~np.isin(keys, ordered[1:][ordered[1:] == ordered[:-1]])
        if is_single.any():
            # One at the head too, so that a late row that is sorted in moves none before it.
            ends = is_single.argmax(), len(keys) - 1 - is_single[::-1].argmax()
            self._old += [landmark for landmark, _ in found if landmark.path == path]
            self._new += [
                Landmark(
                    int(keys[at]), series.first + int(rows[at]), series.first, series.phase, path
                )
                for at in ends
            ]
        return series

    def remember(self) -> None:
        if self._new:
            self._landmarks.replace(self._old, self._new)

    def _among(self, keys: Hashes) -> Iterator[Landmark]:
        """The landmarks that have one of these keys."""
        known, known_keys = self._index
        for start in range(0, len(keys) if known else 0, BLOCK):
            own = keys[start : start + BLOCK]
            is_known = known_keys.take(known_keys.searchsorted(own), mode="clip") == own
            for key in np.unique(own[is_known]):
                yield from known[
                    known_keys.searchsorted(key) : known_keys.searchsorted(key, "right")
                ]

    @cached_property
    def _index(self) -> tuple[list[Landmark], Hashes]:
        known = sorted(self._landmarks.all())
        return known, np.array([landmark.key for landmark in known], np.uint64)


def _runs(hashes: Hashes, window: int) -> tuple[Hashes, Indices]:
    """The key of each run, and the row where it begins.

    Runs are of changes, so that the equal rows of an idle machine neither make nor hide a landmark.
    Another window has other stretches, and so gets other keys.
    """
    changes = np.flatnonzero(hashes[1:] != hashes[:-1]) + 1
    keys = np.full(max(len(changes) - RUN, 0), window, np.uint64)
    for start in range(0, len(keys), BLOCK):
        own, rows = keys[start : start + BLOCK], changes[start : start + BLOCK + RUN]
        events = mix(hashes[rows[1:]] + np.diff(rows).astype(np.uint64))
        for at in range(RUN):
            own *= np.uint64(0x9E3779B97F4A7C15)
            own += events[at : at + len(own)]
    return keys, changes
