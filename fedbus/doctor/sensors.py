"""`fedbus doctor` on the sensor broker: what is heard, what is dropped, and what a job lacks."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path

from fedbus.doctor.broker import connection_fault
from fedbus.doctor.finding import Finding
from fedbus_broker.mqtt.address import Broker
from fedbus_broker.mqtt.errors import Failure
from fedbus_broker.mqtt.probe import probe
from fedbus_core.errors import FedbusError
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.cells.labels import Labels
from fedbus_edge_client.data.cells.names import column_key, listed, quoted
from fedbus_edge_client.data.cells.numbers import is_number
from fedbus_edge_client.data.recording.layout import FOLDER
from fedbus_edge_client.sensors import listener, payloads
from fedbus_edge_client.sensors.filters import Filters
from fedbus_edge_client.sensors.part_files import last_values

CAUSES = {
    "garbage": "neither text nor JSON",
    "too_large": f"over {payloads.PAYLOAD_BYTES:,} bytes",
    "too_deep": f"JSON of over {payloads.DEEPEST} levels",
    "too_many_values": f"over {payloads.MOST_VALUES} values",
    "too_long": f"a value, a name or a series of over {payloads.LONGEST_TEXT} characters",
    "ambiguous_number": "a comma that may be a decimal mark or a thousands separator",
    "too_many_sensors": f"past {listener.MOST_SERIES:,} series, {listener.MOST_NAMES} names or "
    f"{listener.MOST_SENSORS:,} pairs of them",
}


class SensorExamination:
    """Listens as the agent would. It publishes nothing, and the agent may go on running."""

    def __init__(self, broker: Broker, filters: Filters, data: Path | None) -> None:
        self._broker, self._filters = broker, filters
        self._listener = listener.Listener(filters)
        self._counts = Counter[tuple[str, str]]()  # new readings, by series and name
        self._retained = 0
        self._values = defaultdict[str, dict[str, str]](dict)  # the last, by series and name
        with suppress(FileNotFoundError, NotADirectoryError):
            for series, name, value in last_values(data / FOLDER) if data else ():
                self._values[series][name] = value

    async def findings(self, seconds: float, jobs: Mapping[str, DataSettings]) -> list[Finding]:
        """`jobs` has the [data] table of each job or model, under the words that name it."""
        faults = []
        for address in self._broker.addresses:
            try:
                async with probe(self._broker, address) as connection:
                    connection.on_message = self._on_message
                    for filter in self._filters.texts:
                        connection.subscribe(filter)
                    await asyncio.sleep(seconds)
            except Failure as failure:
                faults.append(connection_fault(address, failure, to_sensors=True))
                continue
            found = [*faults, Finding("sensor broker", "ok", f"{address} lets this client in.")]
            found += [*self._heard(seconds), *self._dropped()]
            if not jobs:
                text = "No released model to check them against. Give --state, or --job JOB.toml."
                found.append(Finding("readings", "warning", text))
            return found + [own for who in jobs for own in self._lacking(who, jobs[who])]
        return faults

    def _on_message(self, topic: str, payload: bytes, retained: bool) -> None:
        self._retained += retained
        for reading in self._listener.hear(topic, payload, retained, time.time()):
            self._values[reading.series][reading.name] = reading.value
            self._counts[reading.series, reading.name] += not reading.earlier

    def _heard(self, seconds: float) -> Iterator[Finding]:
        counts = +self._counts
        if not counts:
            old = f" {self._retained:,} retained messages came, which are no new readings."
            yield Finding(
                "heard",
                "warning",
                f"No reading in {seconds:g} s on {listed(self._filters.texts)}."
                f"{old * bool(self._retained)} Check the filter and the broker's access rules, "
                "or wait for slow sensors with --listen SECONDS.",
            )
            return
        machines = sorted({series for series, _ in counts if series})
        whose = f", from the series {listed(machines)}" if machines else ""
        yield Finding("heard", "ok", f"{counts.total():,} readings in {seconds:g} s{whose}.")
        by_name = defaultdict[str, list[str]](list)
        for series, name in counts:
            by_name[name].append(series)
        for name, series_ in sorted(by_name.items()):
            total, last = sum(counts[own, name] for own in series_), self._values[series_[0]][name]
            where = f" in {len(series_):,} series" * bool(machines)
            yield Finding("heard", "ok", f"{name!r}: {total:,}{where}, such as {quoted(last)}.")

    def _dropped(self) -> Iterator[Finding]:
        for cause, count in self._listener.dropped.most_common():
            topic = self._listener.examples[cause]
            text = f"{count:,} for {cause} ({CAUSES[cause]}), the first on {topic!r}."
            yield Finding("dropped", "warning", text)

    def _lacking(self, who: str, settings: DataSettings) -> list[Finding]:
        """A reading in the recording's newest file counts too, since a label may be rare."""
        wanted = list(dict.fromkeys([*(settings.features or ()), *settings.targets]))
        known = {
            series: {column_key(name): value for name, value in own.items() if value}
            for series, own in self._values.items()
        }
        # Other things on the broker, such as lamps, have none of the names.
        known = {s: own for s, own in known.items() if own.keys() & set(map(column_key, wanted))}
        found, heard = [], {column_key(name) for _, name in +self._counts}
        for name in wanted:
            key = column_key(name)
            values = {series: own[key] for series, own in known.items() if key in own}
            if not values:
                names = sorted({name for own in self._values.values() for name in own})
                near = [own for own in names if key in column_key(own)]
                near = near or get_close_matches(name, names, 1)
                hint = f" Did you mean {near[0]!r}?" if near else " If it is slow, raise --listen."
                text = f"{who} needs {name!r}, which is neither heard nor recorded.{hint}"
                found.append(Finding("missing", "fault", text))
                continue
            if not _labels_of(name, settings) and key not in heard:
                text = f"{who} needs {name!r}, which is recorded, but was not heard just now."
                found.append(Finding("missing", "warning", text))
            if others := sorted(known.keys() - values.keys()):
                text = f"{who} needs {name!r}, which is missing in the series {listed(others)}."
                found.append(Finding("missing", "warning", text))
            if odd := _unusable(name, sorted({*values.values()}), settings):
                found.append(Finding("values", "warning", f"{who} cannot use {name!r}: {odd}"))
        return found or [Finding("readings", "ok", f"{who} has all that it needs.")]


def released_jobs(state: Path) -> dict[str, DataSettings]:
    """What each released model in a state folder reads. To predict, it needs no target."""
    from fedbus_edge_client.exported_model import ExportedModel
    from fedbus_edge_client.released_files import ONNX
    from fedbus_edge_client.sensors.live.loading import released_models

    jobs = {}
    for name in released_models(state):
        with suppress(FedbusError):  # the agent's log says why it cannot be used
            settings = ExportedModel(state / (name + ONNX)).settings()
            if settings.features:
                jobs[f"The model {name!r}"] = settings.model_copy(update={"target": None})
    return jobs


def _labels_of(name: str, settings: DataSettings) -> tuple[str, ...] | None:
    return settings.classes if name in settings.targets else (settings.categories or {}).get(name)


def _unusable(name: str, values: list[str], settings: DataSettings) -> str | None:
    if not (labels := _labels_of(name, settings)):
        words = [
            own for own in values if not is_number(own) and own not in settings.missing_in(name)
        ]
        return f"{listed(words)} is no number." if words else None
    _, unknown = Labels(labels, settings.missing_in(name)).read(values)
    return (
        f"{listed([values[at] for at in unknown])} is none of {listed(labels)}."
        if unknown
        else None
    )
