"""Keeps one device's broken sensor or slip from deciding for the fleet.

The reported metrics stay those of all devices. Only decisions go by what is here.
"""

import math
import statistics
from collections.abc import Collection

from fedbus_fl_server.aggregation.scores import DeviceScores

THRESHOLD_FACTOR = 4.0  # a device's anomaly threshold is far off past this times the median
HEAVY = 20.0  # times the median weight


def mean(scores: DeviceScores, without: Collection[str] = ()) -> float:
    kept = [score for device, score in scores.items() if device not in without]
    return math.fsum(v * w for v, w in kept) / math.fsum(w for _, w in kept)


def bounded(scores: DeviceScores) -> DeviceScores:
    """A device that claims far more examples than is usual weighs as the others do together."""
    if len(scores) < 2:
        return scores
    weights = sorted(weight for _, weight in scores.values())
    most = max(HEAVY * statistics.median_low(weights), math.fsum(weights[:-1]))
    return {device: (value, min(weight, most)) for device, (value, weight) in scores.items()}


def anomaly_threshold(scores: DeviceScores) -> tuple[float, list[str]]:
    """The mean of the sound devices' thresholds, and the other devices.

    A low threshold moves the mean by no more than its share, so only high ones are left out. The
    median of two is their geometric mean, so that neither sets it.
    """
    logs = [math.log(value) for value, _ in scores.values() if value > 0]
    limit = THRESHOLD_FACTOR * math.exp(statistics.median(logs)) if logs else 0.0
    far = [device for device, (value, _) in scores.items() if value > limit]
    sound = {device: score for device, score in scores.items() if device not in far}
    return mean(bounded(sound)), far
