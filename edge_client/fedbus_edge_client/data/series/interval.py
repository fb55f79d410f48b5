"""The `interval` that suits a log with one reading on each line."""

from collections.abc import Iterable, Sequence
from functools import cache
from statistics import median_high

import numpy as np
from numpy.typing import NDArray

from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.cells.names import column_key
from fedbus_edge_client.data.column_kinds import hashed_cells
from fedbus_edge_client.data.formats.columns import ColumnFile
from fedbus_edge_client.data.formats.decimal_mark import decimal_mark
from fedbus_edge_client.data.series.pace import usual_step
from fedbus_edge_client.data.time_columns import TimeColumns

WHOLE_SECONDS = 10  # from here on, a fraction in the interval is only the jitter of a clock


def usual_interval(
    files: Sequence[ColumnFile], settings: DataSettings, names: Iterable[str]
) -> float:
    """The seconds between readings, of the sensor whose pace is in the middle."""
    steps: dict[str, list[float]] = {column_key(name): [] for name in names}
    for file in files:
        times, sensors, series = _timed_names(file, settings)
        order = np.lexsort((times, series))
        order = order[np.isfinite(times[order])]
        ordered_sensors = sensors[order]
        for key, found in steps.items():
            own = order[ordered_sensors == hash(key)]
            found += filter(None, [usual_step(times[own], series[own])])
    usual = [median_high(found) for found in steps.values() if found]
    return without_jitter(median_high(usual)) if usual else 1


def without_jitter(seconds: float) -> float:
    return round(seconds) if seconds >= WHOLE_SECONDS else seconds


def _timed_names(
    file: ColumnFile, settings: DataSettings
) -> tuple[NDArray[np.float64], NDArray[np.int64], NDArray[np.int64]]:
    """Each line's time, and the hashes of its reading's name and of its series."""
    assert settings.names_from
    places, key_of = file.columns(settings.times), cache(column_key)
    clock = TimeColumns(file, places, lambda: settings.decimal or decimal_mark(file, places))
    for chunk in file.chunks(places):
        clock.add(chunk.columns, chunk.lines[0])
    (sensors,) = hashed_cells(file, [settings.names_from], key_of)
    series = hashed_cells(file, [settings.series])[0] if settings.series else 0 * sensors
    return clock.seconds(), sensors, series
