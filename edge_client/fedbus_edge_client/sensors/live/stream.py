"""One model's predictions: it gathers each series' readings, and publishes what they give."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import NamedTuple

import structlog
from pydantic_core import to_json

from fedbus_core.errors import FedbusError
from fedbus_core.machine.machine import Machine, Publish
from fedbus_edge_client.data.cells.times import spelled
from fedbus_edge_client.data.recording.layout import Reading
from fedbus_edge_client.exported_model import ExportedModel
from fedbus_edge_client.sensors.filters import PREDICTIONS
from fedbus_edge_client.sensors.listener import MOST_NAMES, MOST_SERIES
from fedbus_edge_client.sensors.live.examples import LiveExamples
from fedbus_edge_client.sensors.live.loading import origin_of
from fedbus_edge_client.sensors.live.open_row import OpenRow

log = structlog.get_logger()

MOST_READY = 100_000  # readings, for a model that is slower than they come
MOST_IN_A_ROW = 1000  # readings that wait for the rest of their row, however long its interval


@dataclass(slots=True)
class _Waiting:
    """Readings of a row that is not whole yet."""

    due: float
    readings: list[Reading] = field(default_factory=list)


class _Batch(NamedTuple):
    """What some readings have given."""

    messages: Sequence[Publish] = ()
    starts: Sequence[tuple[str, float]] = ()  # of each series' last row


class Stream:
    """Has one batch under way at a time. What comes meanwhile goes into the next."""

    def __init__(self, machine: Machine, model: ExportedModel, examples: LiveExamples) -> None:
        self.model = model  # another that reads its data alike may take its place at any time
        self._machine, self._examples = machine, examples
        self._lane = f"predict {model.path.stem}"
        self._place_of = lru_cache(MOST_NAMES)(examples.values.place_of)
        self._rows: dict[str, OpenRow] = {}  # by series; the one heard last comes last
        self._waiting: dict[str, _Waiting] = {}
        self._ready: list[Reading] = []
        self._starts: dict[str, float] = {}  # as the open rows had them, for what is ready
        self._under_way, self._cause = 0, ""

    def hear(self, readings: Sequence[Reading]) -> None:
        """Takes the readings of one message."""
        if not (own := [r for r in readings if not math.isnan(self._place_of(r.name))]):
            return
        if len(self._ready) >= MOST_READY:
            self._complain("The readings come faster than it can predict, so some are passed over.")
            self._ready = []
            self.begin_run([])
        series, time, now = own[0].series, own[0].time, self._machine.now
        row = self._open_row(series)
        start = row.start
        features = {self._place_of(r.name) for r in own if not r.earlier}
        if features and row.hear(features, time) and series in self._waiting:
            self._release(series, start)
        waiting = self._waiting.setdefault(series, _Waiting(now))
        waiting.readings += own
        waiting.due = now + row.wait(time) if features else waiting.due
        if waiting.due <= now or len(waiting.readings) >= MOST_IN_A_ROW:
            self._release(series, row.start)
        # Even what is ready waits for the end of this turn, so that one batch takes all that came.
        self._machine.wake(now if self._ready else waiting.due)

    def begin_run(self, labels: Sequence[Reading]) -> None:
        self.finish()
        self._rows = {}
        self._machine.work(self._examples.forget, lane=self._lane)
        self.catch_up(labels)

    def catch_up(self, readings: Sequence[Reading]) -> None:
        """Takes in readings for which no prediction is wanted."""

        def take_in() -> _Batch:
            self._examples.catch_up(self._examples.table_of(readings))
            return _Batch()

        if readings:
            self._submit(take_in, {})

    def finish(self) -> None:
        """Predicts for all that waits, due or not."""
        for series in list(self._waiting):
            self._release(series, math.nan)
        self._predict_ready()

    def tick(self) -> None:
        for series in [key for key, own in self._waiting.items() if self._machine.due(own.due)]:
            self._release(series, self._open_row(series).start)
        if not self._under_way:
            self._predict_ready()

    def _open_row(self, series: str) -> OpenRow:
        row = self._rows.pop(series, None)
        if row is None:
            row = OpenRow(
                set(map(self._place_of, self._examples.features)), self._examples.interval
            )
            if len(self._rows) >= MOST_SERIES:
                del self._rows[next(iter(self._rows))]
        self._rows[series] = row
        return row

    def _release(self, series: str, start: float) -> None:
        self._ready += self._waiting.pop(series).readings
        self._starts[series] = start

    def _predict_ready(self) -> None:
        if self._ready:
            self._submit(partial(self._predict, self.model, self._ready), self._starts)
            self._ready, self._starts = [], {}

    def _submit(self, run: Callable[[], _Batch], starts: dict[str, float]) -> None:
        self._under_way += 1
        self._machine.work(run, partial(self._publish, starts), self._failed, lane=self._lane)

    def _predict(self, model: ExportedModel, readings: Sequence[Reading]) -> _Batch:
        if (fresh := self._examples.add(self._examples.table_of(readings))) is None:
            return _Batch()
        messages, name, origin = [], model.path.stem, origin_of(model)
        predictions = model.predict(fresh.examples, fresh.which)
        for row, fields in zip(fresh.rows, predictions, strict=True):
            about = {"series": row.series, "time": spelled(row.time), "missing": row.missing}
            fields |= {key: value for key, value in about.items() if value} | origin
            topic = PREDICTIONS + "/".join(filter(None, [name, row.series]))
            messages.append(Publish(topic, to_json(fields)))
        return _Batch(messages, list(fresh.starts.items()))

    def _publish(self, assumed: dict[str, float], batch: _Batch) -> None:
        self._under_way -= 1
        self._machine.effects += batch.messages
        for series, start in batch.starts:
            if (row := self._rows.get(series)) and not math.isnan(assumed[series]):
                row.align(assumed[series], start)
        self.tick()

    def _failed(self, error: Exception) -> None:
        """The model is the job's, so nothing that it does may end the recording."""
        self._complain(str(error) if isinstance(error, FedbusError) else repr(error))
        self._publish({}, _Batch())

    def _complain(self, cause: str) -> None:
        if cause != self._cause:
            log.error("cannot predict", model=self.model.path.stem, cause=cause)
        self._cause = cause
