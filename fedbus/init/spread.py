"""The mean and scale of a column, unspoiled by error codes and by a device with a broken sensor."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.faulty_targets import far_targets, in_larger_unit, target_columns
from fedbus_edge_client.data.out_of_scale import CODES, FAR, far_readings, few_wild

Values = NDArray[np.float32]


def mean_and_scale(values: Values) -> tuple[float, float]:
    """Rounded to the scale's third significant digit. The scale is the standard deviation.

    A few wild values are left out. Rare peaks widen the scale, so that they are not out of it.
    """
    if not len(values):
        return 0.0, 1.0
    tame = without_wild(values)
    return scaling(float(tame.mean()), float(tame.std()) if tame[0] < tame[-1] else 0.0, tame)


def without_wild(values: NDArray[np.floating]) -> NDArray[np.float64]:
    """The values in order, without the few that lie far beyond all the others."""
    ordered = np.sort(values).astype(np.float64)
    few = few_wild(len(values))
    if len(values) >= 20 and (reach := FAR / 5 * (ordered[-1 - few] - ordered[few])):
        ordered = ordered[(ordered > ordered[few] - reach) & (ordered < ordered[-1 - few] + reach)]
    return ordered


def scaling(mean: float, deviation: float, values: NDArray[np.float64]) -> tuple[float, float]:
    """The job's mean and scale for `values`, which have this mean and deviation."""
    scale = max(deviation, float(np.abs(values - mean).max()) / (FAR / 2))
    if not deviation:
        scale = max(1.0, abs(mean) / 10)
    digits = 2 - math.floor(math.log10(scale))
    return round(mean, digits) + 0.0, round(scale, digits)


def broken_sensors(files: Sequence[Values], *, is_target: bool = False) -> list[int]:
    """The files in which most of a column is out of the scale that the other files have."""
    known = [at for at, values in enumerate(files) if len(values)]
    middles = {at: float(np.median(files[at])) for at in known}
    coded = [at for at in known if np.float32(middles[at]) in np.array(CODES, np.float32)]
    sound = [at for at in known if at not in coded]
    if len(sound) > 2:  # begin with the greater half, and take in those that fit its scale
        middle = np.median([middles[at] for at in sound])
        sound.sort(key=lambda at: (abs(middles[at] - middle), files[at].std(dtype=np.float64)))
        sound = sound[: len(sound) // 2 + 1]
    while sound and (rest := sorted(set(known) - set(sound))):
        values = np.concatenate([files[at] for at in sound])
        if values.min() == values.max():
            return [at for at in coded if at in rest]
        mean, scale = mean_and_scale(values)
        if not (fitting := [at for at in rest if _fits(files[at], mean, scale, is_target)]):
            return rest
        sound += fitting
    return []


def _fits(values: Values, mean: float, scale: float, is_target: bool) -> bool:
    """By the rules with which a device checks its own readings."""
    settings = DataSettings(mean=(mean,), scale=(scale,), target_mean=(mean,), target_std=(scale,))
    if (far := far_readings(values[:, None], settings)) is not None and far.mean() > 0.5:
        return False
    target = target_columns(settings)
    return not is_target or not (
        far_targets(values, target).suspect.mean() > 0.5 or in_larger_unit(values, target)
    )
