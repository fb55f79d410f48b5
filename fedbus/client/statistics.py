"""What the fleet's devices hold: asks them, and gives the answer as plain data."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedbus.client.client import Client
from fedbus.client.queries import PATIENCE_SECONDS, QueryEnded, QueryStarved, run_query
from fedbus.init.fleet_scaling import broken_sensors
from fedbus.init.options import possible_names, split_names
from fedbus.job.file import job_from
from fedbus_core.brief import Brief
from fedbus_core.errors import FedbusError
from fedbus_core.job_state import STATS, JobState
from fedbus_core.secure.holders import TooFewHolders
from fedbus_core.settings.job import Job
from fedbus_core.stats.findings import ColumnStats, Distribution, Findings
from fedbus_core.stats.query import LARGE_TABLE, MOST_COLUMNS, ROUNDS, StatsQuery
from fedbus_core.stats.survey import Role, id_of
from fedbus_core.tensors.weights import Manifest
from fedbus_edge_client.data.cells.names import column_key, in_full, listed, natural_order, quoted

Statistics = dict[str, Any]  # as `fedbus stats --json` prints them

QUANTILES = 0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99
BINS = 12
UNIX_SECONDS = 1e9, 3e9  # the years 2001 to 2065
PLAIN = "Or add --plain, with which servers see each device's own statistics."
# What each kind of failure says of a device. Its text stays there, since that may quote data.
CAUSES = {
    "no_data": "no data, or none in a table (check --files, and the agent's --data)",
    "no_header": "a first line that may be data (name the columns with --columns)",
    "no_target": "no column that --target names (`fedbus stats` shows those that there are)",
    "other_tables": "mostly tables without the target (choose the job's files with --files)",
    "missing_column": "no column that an option names",
    "ambiguous_number": "numbers that leave the decimal mark open (add --decimal)",
    "several_machines": "a log that may hold several machines (add --series)",
    "too_many_columns": f"over {MOST_COLUMNS:,} columns or sensors (narrow it with --files)",
    "secure_only": "--secure-only set (leave out --plain)",
    "other_columns": "joined or changed between the rounds (ask again)",
    "uneven_columns": "too many columns that only some devices fill (narrow it with --tag)",
    "late": "not answered in time",
    "gone": "gone offline",
}


async def statistics(
    client: Client,
    *,
    count: Sequence[str] = (),
    tags: Sequence[str] = (),
    plain: bool = False,
    data: Mapping[str, Any] = {},
    fleet_size: int | None = None,
    patience: float = PATIENCE_SECONDS,
) -> Statistics:
    """The fleet's rows and columns, with the values of the columns in `count`.

    `data` has keys of a job's [data] table that say how to read files, such as `missing`.
    """
    job = statistics_job(tags=tags, plain=plain, data=data)
    query = StatsQuery(count=tuple(name for own in count for name in possible_names(own)))
    found = await find(client, job, query, fleet_size, patience)
    names = [*filter(None, [_names_from(found)]), *(own.about.name for own in found.columns)]
    # A name that has been cut is known only by its id.
    ids = {own.about.id for own in found.columns} | {id_of(column_key(name)) for name in names}
    asked = (name for own in count for name in split_names(own, names))
    if unknown := [name for name in asked if id_of(column_key(name)) not in ids]:
        raise FedbusError(
            f"No device has a column {quoted(unknown[0])}. They have {listed(names)}."
        )
    return describe(found) | {"secure": not plain}


def statistics_job(
    *, tags: Sequence[str] = (), plain: bool = False, data: Mapping[str, Any] = {}
) -> Job:
    """It has no model file. It asks every device, and goes on with however many have data."""
    everyone = {"fraction": 1.0, "min_devices": 1, "min_updates": 1, "tags": list(tags)}
    job = {"name": STATS, "rounds": ROUNDS, "model": {"file": ""}, "data": {**data}}
    job |= {"round": everyone}
    return job_from(job if plain else job | {"secure": {}})


def statistics_brief(job: Job, query: StatsQuery) -> Brief:
    return Brief(job=job, manifest=Manifest(tensors=()), stats=query)


async def find(
    client: Client, job: Job, query: StatsQuery, fleet_size: int | None, patience: float
) -> Findings:
    """Most fleets' names fit a small table. If they do not, it asks again with a large one."""
    brief, empty = statistics_brief(job, query), Findings().encode()
    try:
        end = await run_query(client, STATS, brief, empty, fleet_size=fleet_size, patience=patience)
    except TooFewHolders as error:
        raise FedbusError(f"Statistics use secure aggregation. {error} {PLAIN}") from None
    except QueryEnded as error:
        found = await _findings(client, error.job)
        if found.is_overfull and query.cells < LARGE_TABLE:
            larger = query.model_copy(update={"cells": LARGE_TABLE})
            return await find(client, job, larger, fleet_size, patience)
        without_figures = found.model_copy(update={"columns": ()})
        hint = [PLAIN] if job.secure and 0 < found.devices < job.secure.min_devices else []
        raise FedbusError(
            "\n".join([str(error), *troubles(describe(without_figures)), *hint])
        ) from None
    except QueryStarved as error:
        raise FedbusError(f"{error} {PLAIN}" if job.secure else str(error)) from None
    return await _findings(client, end)


async def read_statistics(client: Client, job: JobState) -> Statistics:
    """What a finished job of statistics has found."""
    return describe(await _findings(client, job)) | {"secure": job.secure is not None}


async def _findings(client: Client, job: JobState) -> Findings:
    if (data := await client.view(job.weights)) is None:
        raise FedbusError("No server that is online holds the statistics. See `fedbus status`.")
    return Findings.decode(data)


def describe(found: Findings) -> Statistics:
    return {
        "devices": found.devices,
        "rows": found.rows,
        "columns": {column.about.name: _column(column, found.rows) for column in found.columns},
        "names_from": _names_from(found),
        "online": found.invited,
        "failures": found.refused,
        "failed": dict(sorted(found.failed().items())),
        "partial": sorted(found.partial()),
        "lacking": dict(sorted(found.lacking().items())),
    }


def _names_from(found: Findings) -> str | None:
    return found.survey.roles.get(Role.NAMES) if found.survey else None


def troubles(stats: Statistics) -> list[str]:
    """A sentence on each group of devices that is not in the figures, or lacks a column."""
    lines, failed = [], stats["failed"]
    for cause in dict.fromkeys([*stats["failures"], *failed.values()]):
        named = [id for id in failed if failed[id] == cause]
        what = CAUSES.get(cause, f"the error {cause} (see the agent's log)")
        lines.append(f"{devices_have(stats['failures'].get(cause, 0), named)} {what}.")
    absent = stats["online"] - stats["devices"] - sum(stats["failures"].values())
    if (absent := absent - sum(cause not in stats["failures"] for cause in failed.values())) > 0:
        lines.append(f"{devices_have(absent, [])} not taken part. See `fedbus devices`.")
    if partial := stats["partial"]:
        lines.append(f"{devices_have(0, partial)} left out a file with {CAUSES['no_header']}.")
    lacked = defaultdict[str, list[str]](list)  # columns, by the words on the devices
    full_names = {name: in_full(name, stats["columns"]) for name in stats["columns"]}
    having = Counter[str]()  # devices, with those that cannot decode some letters of the name
    for name, column in stats["columns"].items():
        having[full_names[name]] += column["devices"]
    for name, column in stats["columns"].items():
        if (full := full_names[name]) != name:
            lines.append(
                f"{devices_have(column['devices'], [])} {quoted(full)} in a file that is not "
                f"UTF-8. Training reads it, but these figures count it apart, as {quoted(name)}."
            )
            continue
        named = [id for id, names in stats["lacking"].items() if name in names]
        named = named if having[name] == column["devices"] else []  # some have it, undecoded
        if (lacking := stats["devices"] - having[name]) > 0 or named:
            lacked[devices_have(lacking, named)].append(name)
    return lines + [
        f"{who} no column{'s' * (len(names) > 1)} {listed(names)}." for who, names in lacked.items()
    ]


def devices_have(count: int, named: list[str]) -> str:
    count = max(count, len(named))
    names = f" ({', '.join(named + ['...'] * (count > len(named)))})" if named else ""
    return f"{count:,} device{names} has" if count == 1 else f"{count:,} devices{names} have"


def _column(column: ColumnStats, rows: int) -> dict[str, Any]:
    about, numbers, is_known = column.about, column.numbers, not column.about.is_private
    fields: dict[str, Any] = {
        "holds": about.holds.value,
        "devices": about.devices,
        "count": column.count if is_known else None,
        "missing": rows - column.count if is_known and not about.in_log else None,
        "mean": numbers and numbers.moments.mean,
        "std": numbers and numbers.moments.variance**0.5,
        "quantiles": {},
    }
    if numbers and numbers.resolves(QUANTILES):
        quantiles = numbers.quantiles(QUANTILES).tolist()
        fields["quantiles"] = dict(zip(map(str, QUANTILES), quantiles, strict=True))
        fields["histogram"] = _histogram(numbers, quantiles[0], quantiles[-1])
    if about.location and (unsummed := column.count - (numbers.moments.size if numbers else 0)):
        fields["unsummed"] = unsummed
    broken, named = broken_sensors(column)
    fields |= {"broken": broken, "broken_on": named} if broken else {}
    if column.values is not None:
        fields["values"] = {v: column.values[v] for v in sorted(column.values, key=natural_order)}
        fields["withheld"] = column.count - sum(column.values.values())
    return fields


def _histogram(numbers: Distribution, low: float, high: float) -> dict[str, list[float]]:
    """Equal bins from `low` to `high`. The first and the last also have what lies beyond."""
    size = numbers.moments.size
    ranks = np.linspace(0, size - 1, min(size, 10_000)).astype(np.int64)
    bins = BINS if numbers.fractions else min(BINS, round(high - low) + 1)
    if low == high:
        return {"edges": [low, high], "counts": [size]}
    edges = np.linspace(low, high, bins + 1)
    below = np.searchsorted(numbers.at_ranks(ranks), edges[1:-1]) * size // len(ranks)
    return {"edges": edges.tolist(), "counts": np.diff(below, prepend=0, append=size).tolist()}


def ticks_in_a_second(column: dict[str, Any]) -> float | None:
    """1 for a column of Unix times in seconds, 1,000 in milliseconds, and so on. Else None."""
    if column["holds"] != "times" or column["mean"] is None:
        return None
    times, (first, last) = [column["mean"], *(column["quantiles"] or {}).values()], UNIX_SECONDS
    units = 1, 1e3, 1e6  # devices only count nanoseconds, which are too large to sum
    return next((n for n in units if first <= min(times) / n <= max(times) / n < last), None)
