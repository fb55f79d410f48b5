"""`fedbus init --from-fleet`: a job and a model for data that stays on the devices."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedbus.client.client import Client
from fedbus.client.queries import PATIENCE_SECONDS
from fedbus.client.statistics import describe, find, statistics_job, troubles
from fedbus.init.fleet_profile import profile_fleet
from fedbus.init.fleet_scaling import COUNTED_CODES
from fedbus.init.options import InitOptions, possible_names, reading_keys, split_names
from fedbus.init.scaffold import OWN_TRAINERS, TemplateName, check_vacant, write_job
from fedbus_core.stats.query import StatsQuery


async def init_from_fleet(
    client: Client,
    folder: Path,
    options: InitOptions,
    template: TemplateName = "onnx",
    *,
    tags: Sequence[str] = (),
    plain: bool = False,
    patience: float = PATIENCE_SECONDS,
) -> str:
    """Writes the files, if none of them is there yet, and returns what to tell the user."""
    folder = folder.expanduser()
    check_vacant(folder, ["job.toml"])
    job = statistics_job(tags=tags, plain=plain, data=reading_keys(options))
    found = await find(client, job, query_for(options), None, patience)
    profile = profile_fleet(found, options)
    tables: dict[str, dict[str, Any]] = {"round": {"tags": list(tags)}} if tags else {}
    lines = write_job(folder, profile, template, found.devices, tables=tables)
    lines += troubles(describe(found))
    if template in OWN_TRAINERS:
        lines.append("Copy trainer.py to the devices, and give it to each agent's --trainer.")
    command = shlex.join(["fedbus", "submit", str(folder / "job.toml"), "--wait"])
    return "\n".join([*lines, "", "Train it:", f"  {command}"])


def query_for(options: InitOptions) -> StatsQuery:
    return StatsQuery(
        count=possible_names(options.target),
        count_if_text=possible_names(options.features),
        for_job=bool(options.target),  # without one, the error lists every column
        time=tuple(split_names(options.time)),
        series=options.series,
        codes=COUNTED_CODES,
    )
