"""A column's mean and scale from the fleet's statistics, by the rules that hold for a sample.

No reading is known here, so values that are spread like the fleet's histogram stand in for them.
The histogram's bins are *buckets*. A *ring* is a band of distances from the column's middle, and
begins twice as far out as the one before. The statistics count the devices in each ring, which
shows a device that reads far from the others.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from fedbus.init.spread import scaling, without_wild
from fedbus_core.stats.findings import ColumnStats, Distribution
from fedbus_core.stats.holds import Holds
from fedbus_core.stats.location import Readings
from fedbus_core.stats.moments import Moments
from fedbus_edge_client.data.out_of_scale import CODES, FAR, STUCK_FAR, STUCK_ROWS, STUCK_SHARE

SAMPLE = 20_000  # values that stand in for the readings
RINGS_APART = 5  # at least, from the sound devices to one that is far from them
PEAKING_SHARE = 0.1  # of the sound devices. If so many reach as far, that one is sound too
# Those that devices count in each column, so that `init` can tell them from readings.
COUNTED_CODES = (*CODES, *range(-100, -1001, -100))


class FleetColumn:
    """The pooled readings of a column, without the broken sensors."""

    def __init__(self, numbers: Distribution) -> None:
        self._numbers, size = numbers, numbers.moments.size
        buckets = np.array(numbers.buckets)
        ends = np.cumsum(buckets)
        # Each bucket's first reading is among them, so that a lone wild one is seen.
        even = np.linspace(0, size - 1, min(size, SAMPLE)).astype(np.int64)
        ranks = np.union1d(even, (ends - buckets)[buckets > 0])
        self._is_even = np.isin(ranks, even)
        self._places = np.searchsorted(ends, ranks, "right")  # each value's bucket
        self._is_free = np.ones(len(ranks), bool)
        self._broken_rings = set[int]()
        reach = math.inf
        if numbers.resolves([0.5]):
            self._all = numbers.at_ranks(ranks)
            reach = self._reach(self._all[self._is_even])
        else:  # the histogram says nothing, and only the sums are known
            self._all = np.full(len(ranks), numbers.moments.mean)
        # A query that is not for a job counts no codes.
        self._coded = {c: n for c, n in zip(COUNTED_CODES, numbers.codes, strict=False) if n}
        self._uncounted = set[float]()  # codes that have more rows than were counted
        places = {c: int(numbers.location.edges().searchsorted(c, "right")) for c in self._coded}
        for code, rows in self._coded.items():
            self._all[self._claim(places[code], rows)] = code
        # Without masks a device does not count a code that it has only a few times. So all of a
        # bucket that stands alone is taken for its code.
        for code, at in places.items():
            rest = buckets[at] - sum(n for c, n in self._coded.items() if places[c] == at)
            if rest and buckets[max(at - 1, 0) : at + 2].sum() == buckets[at]:
                self._all[self._claim(at, buckets[at])] = code
                self._uncounted.add(code)
        self._is_sound = np.abs(self._all - numbers.location.middle) <= reach
        self._stuck = list(self._stuck_sensors())

    @property
    def sample(self) -> Readings:
        """Values that are spread as the readings are, with the error codes in full."""
        return self._all[self._is_sound]

    @property
    def broken(self) -> int:
        """The devices that are left out. Stuck ones are known only after `mean_and_scale`."""
        return sum(self._numbers.rings[ring] for ring in self._broken_rings)

    def broken_among(self, rings: Mapping[str, int]) -> list[str]:
        """Of these devices, whose rings are known."""
        return sorted(device for device, ring in rings.items() if ring in self._broken_rings)

    def mean_and_scale(self, missing: list[float]) -> tuple[float, float]:
        """Without these codes. From the exact sums, unless those hold readings that are wild."""
        is_reading = ~np.isin(self._all, missing)
        is_kept = self._is_sound & is_reading
        if not len(tame := without_wild(self._all[is_kept])):
            return 0.0, 1.0
        is_kept = self._without_stuck(is_kept & (tame[0] <= self._all) & (self._all <= tame[-1]))
        exact, numbers, values = self._numbers.moments, self._numbers, self._all[is_kept]
        for code in self._coded.keys() & missing:
            exact = exact.without(Moments(self._coded[code], code, 0))
        # Taking a code out of the sums leaves only rounding errors, if it dwarfs the readings.
        is_lost = exact.variance < 1e-10 * numbers.moments.variance
        if is_lost or len(values) < is_reading.sum() or not self._uncounted.isdisjoint(missing):
            return scaling(*self._mean_and_deviation(is_kept), values)
        return scaling(exact.mean, exact.variance**0.5, values)

    def _mean_and_deviation(self, is_chosen: NDArray[np.bool_]) -> tuple[float, float]:
        """Of the values at even ranks, since the others would give the tails too much weight."""
        is_even = is_chosen & self._is_even
        values = self._all[is_even if is_even.any() else is_chosen]
        return float(values.mean()), float(values.std())

    def _claim(self, bucket: int, rows: int) -> NDArray[np.intp]:
        """The places of values that stand for so many of the bucket's rows, each given once."""
        own = np.flatnonzero(self._places == bucket)
        share = math.ceil(len(own) * rows / max(self._numbers.buckets[bucket], 1))
        own = own[self._is_free[own]][:share]
        self._is_free[own] = False
        return own

    def _reach(self, even: Readings) -> float:
        """How far from the middle the sound devices' readings lie. It notes the rings past that."""
        numbers = self._numbers
        starts, devices = numbers.location.rings(), numbers.rings
        distances = np.abs(even - numbers.location.middle)

        def varies(reach: float) -> bool:
            return (
                len(np.unique(numbers.location.edges().searchsorted(even[distances < reach]))) > 1
            )

        for inner, outer in pairwise(np.flatnonzero(devices)):
            sound = sum(devices[:outer])
            # Beside devices whose readings never change, any other one would seem far out.
            is_measure = 2 * sound > sum(devices) and varies(starts[inner + 1])
            # Machines that mostly idle have their peaks where a busy one has its usual readings.
            peaking = sum(numbers.ring_peaks[outer - 1 :]) - sum(devices[outer:])
            if is_measure and outer - inner >= RINGS_APART and peaking < PEAKING_SHARE * sound:
                reach = _end_of_sound(distances, starts[inner + 1 : outer])
                if starts[outer] > FAR / 2 * np.sqrt(np.mean(distances[distances <= reach] ** 2)):
                    self._broken_rings.update(range(outer, len(devices)))
                    return reach
        return math.inf

    def _stuck_sensors(self) -> Iterator[tuple[int, NDArray[np.intp]]]:
        """Each ring in which all devices are stuck, and the places of their values."""
        numbers, location = self._numbers, self._numbers.location
        if 2 * sum(numbers.ring_stuck) >= sum(numbers.rings):
            return
        edges = np.concatenate([[-math.inf], location.edges(), [math.inf]]) - location.middle
        nearest, farthest = np.maximum(edges[:-1], -edges[1:]), np.maximum(-edges[:-1], edges[1:])
        for ring, (start, end) in enumerate(pairwise([*location.rings(), math.inf])):
            if not 0 < numbers.ring_stuck[ring] == numbers.rings[ring]:
                continue
            # Their values are in the fullest buckets that reach into the ring.
            rows = np.where((nearest < end) & (farthest >= start), numbers.buckets, 0)
            fullest = np.argsort(-rows)[: numbers.rings[ring]].tolist()
            places = [
                self._claim(bucket, int(rows[bucket]))
                for bucket in fullest
                if rows[bucket] >= STUCK_SHARE * STUCK_ROWS
            ]
            if places:
                yield ring, np.concatenate(places)

    def _without_stuck(self, is_kept: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Leaves out the sensors that never change, and are far from where the others move."""
        is_kept, is_moving = is_kept.copy(), is_kept.copy()
        for _, places in self._stuck:
            is_moving[places] = False
        # Beside readings that are all in one bucket, any other would seem far out.
        if len(np.unique(self._places[is_moving])) < 2:
            return is_kept
        mean, deviation = self._mean_and_deviation(is_moving)
        for ring, places in self._stuck:
            values = self._all[places[is_kept[places]]]
            is_flag = np.isin(values, (0, 1)).all() and 0 <= mean <= 1
            if (
                len(values)
                and not is_flag
                and np.mean((values - mean) ** 2) > (STUCK_FAR * deviation) ** 2 > 0
            ):
                is_kept[places] = False
                self._broken_rings.add(ring)
        return is_kept


def broken_sensors(column: ColumnStats) -> tuple[int, list[str]]:
    """The devices that are stuck or far from the others: how many, and some whose id is known."""
    if not (numbers := column.numbers) or column.about.holds != Holds.NUMBERS:
        return 0, []
    if not any(numbers.ring_stuck) and (np.diff(np.flatnonzero(numbers.rings)) < RINGS_APART).all():
        return 0, []  # as for most columns, which are spared the work
    pooled = FleetColumn(numbers)
    pooled.mean_and_scale([])
    return pooled.broken, pooled.broken_among(column.farthest)


def _end_of_sound(distances: Readings, starts: Readings) -> float:
    """Where the sound readings end, among the rings that lie between sound and broken devices.

    A sensor in another unit leaves the outer ones empty, and all within those is sound. One that
    gives noise fills all rings evenly, so the end is before the first ring that holds little else,
    where the readings thin out to a few times the noise.
    """
    rows = np.histogram(distances, starts)[0]
    if not (noise := rows[-2:].sum() / (starts[-1] - starts[-3])):
        return float(starts[-2])
    is_noise = rows <= 2 * noise * np.diff(starts) + 2
    near = np.sort(distances[distances <= starts[is_noise.argmax()]])
    return float(near[np.argmax(np.arange(len(near)) - 5 * noise * near)])
