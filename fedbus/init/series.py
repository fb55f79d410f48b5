"""Finds the columns of a log that give its times and its machines."""

from fedbus.init.options import InitOptions
from fedbus.init.sample import Columns, named_columns
from fedbus_core.errors import FedbusError
from fedbus_core.stats.holds import Holds
from fedbus_edge_client.data import counters
from fedbus_edge_client.data.cells.names import quoted
from fedbus_edge_client.data.column_kinds import Sample, as_numbers
from fedbus_edge_client.data.formats.columns import ColumnFile
from fedbus_edge_client.data.recording.layout import TIME
from fedbus_edge_client.data.recording.wide import WideRecording
from fedbus_edge_client.data.series.log_columns import time_columns
from fedbus_edge_client.data.series.machines import machine_column


def find_series(
    chosen: Columns, options: InitOptions, sample: Sample, kinds: dict[str, Holds]
) -> None:
    """Sets `time`, `series` and `interval` in `chosen.keys`, from the options or the sample.

    `kinds` has the columns that every file has.
    """
    file, keys = chosen.files[0], chosen.keys
    time = named_columns(options.time, sample, file)
    series = named_columns(options.series, sample, file)
    if isinstance(file, WideRecording):
        # It has its own clock and series, whatever times and ids the sensors send.
        time = time or ([TIME] if options.window or options.interval else [])
    elif options.window or options.interval or "names_from" in keys:
        taken = {keys.get("names_from"), keys.get("values_from")}
        excluded = []
        if "names_from" not in keys:
            taken |= {*named_columns(options.target, sample, file)}
            excluded = named_columns(options.exclude, sample, file)
            kinds = {name: kind for name, kind in kinds.items() if name not in taken}
            taken |= {*named_columns(options.features, sample, file)}
        time = time or time_columns(sample, kinds)
        free = {name: kind for name, kind in kinds.items() if name not in {*taken, *time}}
        if not time:
            _check_oldest_first(file, sample, {n: free[n] for n in free if n not in excluded})
        if options.series is None:
            series = machine_column(
                chosen.sampled_files,
                time,
                sample,
                free,
                names_from=keys.get("names_from"),
                window=options.window,
            )
    if options.interval and not time:
        raise FedbusError("--interval needs a column of times. Name it with --time.")
    keys |= {"time": time} if time else {}
    keys |= {"series": series[0]} if series else {}
    keys |= {"interval": options.interval} if options.interval else {}


def _check_oldest_first(file: ColumnFile, sample: Sample, kinds: dict[str, Holds]) -> None:
    """Without times, windows follow the rows. Counters that all fall put that order in doubt."""
    names = [name for name, kind in kinds.items() if kind in (Holds.COUNTER, Holds.IDS)]
    numbers = {name: as_numbers(sample[name]) for name in names}
    names = [name for name in names if counters.runs_one_way(numbers[name])]
    if names and all(counters.rising_share(numbers[name]) < 0.5 for name in names):
        raise FedbusError(
            f"{quoted(names[0])} falls all through {file.path}, so the newest row may be first. "
            "If so, give that column to --time; if not, to --exclude."
        )
