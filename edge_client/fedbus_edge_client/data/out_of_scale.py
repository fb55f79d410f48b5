"""Finds readings so far from the job's mean that a sensor, and not the machine, is at fault."""

import math
import re
import unicodedata
from collections.abc import Iterator
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedbus_core.errors import DeviceError
from fedbus_core.settings.data import DataSettings, feature_axis
from fedbus_edge_client.data.table import Indices, blocks

Numbers = NDArray[np.float64]

OUT_OF_SCALE = "out_of_scale"
FAR = 100  # deviations. A real fault lies tens of them out, and must be learnt
SUSPECT = 20  # deviations, past which an error code is no reading
STUCK_FAR = 5  # deviations, past which a value that never changes is a stuck sensor's
UNUSUAL = 1.5  # deviations, from which a feature's median shows a machine in a state of its own
# What loggers write for "no reading": runs of nines, and the ends of 8, 16 and 32 bits.
CODES = (
    *(sign * (10**digits - 1) for digits in range(2, 8) for sign in (1, -1)),
    *(-99.9, -99.99, -999.9, -999.99, -9999.9, 999.9, 9999.9, -6999, -7999),
    *(-127, -128, -32767, -32768, 32767, 65535, 2**31, -(2**31), 2**32),
)
STUCK_ROWS = 20  # the fewest that show a sensor to be stuck
STUCK_SHARE = 0.9  # of a file's rows, that hold the very same value


class Purpose(Enum):
    """What examples are read for."""

    TRAINING = auto()
    PREDICTING = auto()
    DETECTING = auto()  # anomalies: extreme readings are there to be judged, so only codes go


class Column(NamedTuple):
    """A feature or a target, and what the job says its values are like."""

    name: str
    place: str  # such as "x3" or "y0", which stands in for a name that a message cannot carry
    mean: float
    scale: float


def few_wild(count: int) -> int:
    """How many of so many readings may be wild. More than that are the column's own peaks."""
    return max(count // 1000 + 1, min(count // 50, 5))


def feature_column(settings: DataSettings, at: int) -> Column:
    assert settings.mean and settings.scale
    name = settings.features[at] if settings.features else f"x{at}"
    return Column(name, f"x{at}", settings.mean[at], settings.scale[at])


def far_readings(
    x: NDArray[Any],
    settings: DataSettings,
    purpose: Purpose = Purpose.TRAINING,
    *,
    is_recording: bool = False,
) -> NDArray[np.bool_] | None:
    """For each row and feature, whether it is out of scale. None if nothing is."""
    if not settings.mean or not settings.scale or not x.size:
        return None
    count = len(settings.mean)
    if (feature := _feature_of_each_number(x.shape[1:], count, settings.window)) is None:
        return None
    mean, scale = (np.array(numbers)[feature] for numbers in (settings.mean, settings.scale))
    if categories := settings.categories:
        scale[np.array([name in categories for name in settings.features or ()])[feature]] = np.inf
    far = None
    reach = None if purpose == Purpose.DETECTING else FAR * scale
    # Only a whole file shows a sensor to be stuck, and a live prediction cannot wait for that.
    finds_stuck = purpose == Purpose.TRAINING or not is_recording
    for part, row, at in far_cells(x, mean, scale, reach, finds_stuck=finds_stuck):
        far = np.zeros((len(x), count), np.bool_) if far is None else far
        far[part][row, feature[at]] = True
    return far


def has_unusual_features(x: NDArray[Any], settings: DataSettings) -> bool:
    """Whether the features of these rows may explain a target that is unlike the job's."""
    if not settings.mean or not settings.scale or not x.size:
        return False
    feature = _feature_of_each_number(x.shape[1:], len(settings.mean), settings.window)
    _, rows = next(blocks(x[:: len(x) // 100 + 1]))
    for at in range(0 if feature is None else len(settings.mean)):
        column, values = feature_column(settings, at), rows[:, feature == at]
        if column.name in settings.targets or not len(values := values[np.isfinite(values)]):
            continue
        middle = np.sort(values)[len(values) // 2]
        if column.name in (settings.categories or ()):
            # The job does not say how common each category is, so any that lasts may be "off".
            if np.mean(values == middle) >= STUCK_SHARE:
                return True
        elif abs(middle - column.mean) > UNUSUAL * column.scale:
            return True
    return False


def far_cells(
    x: NDArray[Any],
    mean: Numbers,
    scale: Numbers,
    reach: Numbers | None,
    *,
    finds_stuck: bool = True,
) -> Iterator[tuple[slice, Indices, Indices]]:
    """Error codes and, with a `reach`, stuck values and those that are farther from the mean.

    The arguments have an entry for each number of a row. For each block of rows that has any, it
    gives the block, and the row within that and the place of each.
    """
    low, high = ((mean + sign * SUSPECT * scale).astype(np.float32) for sign in (-1, 1))
    stuck = _stuck_values(x) if finds_stuck else np.full(len(mean), np.nan, np.float32)
    # A flag may well never change.
    is_flag = ((stuck == 0) | (stuck == 1)) & (mean >= 0) & (mean <= 1)
    stuck[is_flag | ~(np.abs(stuck - mean) > STUCK_FAR * scale)] = np.nan
    is_stuck = not np.isnan(stuck).all()
    for part, rows in blocks(x):
        row, at = np.nonzero((rows < low) | (rows > high) | (is_stuck and rows == stuck))
        if not len(row):
            continue
        values = rows[row, at]
        absurd = np.isin(values, np.array(CODES, np.float32))
        if reach is not None:
            absurd |= (np.abs(values - mean[at]) > reach[at]) | (values == stuck[at])
        if (absurd := absurd & np.isfinite(values)).any():
            yield part, row[absurd], at[absurd]


def out_of_scale(path: Path, column: Column) -> DeviceError:
    """The kind names the column as the job does, since nothing of the data may leave."""
    letters = unicodedata.normalize("NFKD", column.name).encode("ascii", "ignore").decode()
    plain = re.sub(r"[^A-Za-z0-9_.]+", "_", letters).strip("_") or column.place
    return DeviceError(
        f"{OUT_OF_SCALE}:{plain}"[:64],
        f"{path}: in most rows, {column.name!r} does not fit the job's mean of {column.mean:g} and "
        f"scale of {column.scale:g}. Check that sensor and its unit, or the job's [data].",
    )


def _feature_of_each_number(
    shape: tuple[int, ...], count: int, window: int | None
) -> NDArray[np.intp] | None:
    """As the model's own scaling has it."""
    size = math.prod(shape)
    if count == 1 or (window and shape == (window * count,)):
        return np.arange(size) % count
    if (axis := feature_axis(shape, count, window)) is None:
        return None
    return np.arange(size) // math.prod(shape[axis + 1 :]) % count


def _stuck_values(x: NDArray[Any]) -> NDArray[np.float32]:
    """For each number of a row, the value that nearly all rows have there, or else NaN."""
    _, rows = next(blocks(x[:: len(x) // 100 + 1]))
    middle = np.sort(rows, axis=0)[len(rows) // 2]
    is_stuck = ((rows == middle).mean(axis=0) >= STUCK_SHARE) & (len(rows) >= STUCK_ROWS)
    return np.where(is_stuck, middle, np.float32("nan"))
