"""The agent's part on the sensor broker: it records what it hears, and hands it to a predictor."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import structlog

from fedbus_core.errors import FedbusError
from fedbus_core.machine.machine import Machine
from fedbus_edge_client.data.recording.layout import Part, Reading
from fedbus_edge_client.sensors.filters import Filters
from fedbus_edge_client.sensors.listener import Listener
from fedbus_edge_client.sensors.part_files import PartFiles, last_values, parts_in
from fedbus_edge_client.sensors.recorder import LANE, Recorder

if TYPE_CHECKING:
    from fedbus_edge_client.sensors.live.predictor import Predictor

log = structlog.get_logger()

JUMP_SECONDS = 1.0  # a smaller correction of the clock is not followed, so that steps stay even


def clock_offset() -> float:
    """What turns a machine's `now` into Unix time."""
    return time.time() - time.monotonic()


class Gateway(Machine):
    """Has a connection of its own, and takes no message from the fleet."""

    def __init__(
        self, filters: Filters, files: PartFiles, offset: Callable[[], float] = clock_offset
    ) -> None:
        super().__init__()
        self.listener, self.recorder = Listener(filters), Recorder(self, files)
        self.predictor: Predictor | None = None
        self._filters, self._folder, self._find_offset = filters, files.folder, offset
        self._offset = offset()
        self._micros = 0  # the Unix time that the last message got, in microseconds
        self._is_connected = self._is_loaded = self._is_stopping = False
        self._run_has_ended = True  # the next reading begins a new one

    def on_start(self) -> None:
        def load() -> tuple[Part, list[tuple[str, str, str]]]:
            return max(parts_in(self._folder), default=Part(0, 0)), last_values(self._folder)

        self.work(load, lambda found: self._on_loaded(*found), _cannot_load, lane=LANE)

    def _on_loaded(self, newest: Part, values: list[tuple[str, str, str]]) -> None:
        self.recorder.begin(newest, [])
        self.listener.remember(values, self.now + self._offset)
        self._is_loaded = True
        if self.predictor:
            self.predictor.on_start()
        self._subscribe()

    def will(self) -> None:
        return None

    def on_connect(self) -> None:
        self._is_connected = True
        self._subscribe()

    def _subscribe(self) -> None:
        if self._is_connected and self._is_loaded:
            self.subscribe(*self._filters.texts)
            log.info("recording", topics=self._filters.texts, folder=str(self._folder))

    def on_disconnect(self) -> None:
        self._is_connected = False

    def on_message(self, topic: str, payload: bytes, retained: bool) -> None:
        if self._is_stopping:
            return
        has_jumped = abs(jump := self._find_offset() - self._offset) > JUMP_SECONDS
        if has_jumped:
            log.warning("the clock has jumped, so a new run begins", seconds=round(jump, 1))
            self._offset, self._micros, self._run_has_ended = self._offset + jump, 0, True
        # Each message gets a later time than the last, with room before it for a part's labels.
        self._micros = max(round((self.now + self._offset) * 1e6), self._micros + 2)
        recorder, is_overwhelmed = self.recorder, self.recorder.is_overwhelmed
        if has_jumped or (not is_overwhelmed and (self._run_has_ended or recorder.is_full)):
            self._begin_part(self.listener.labels((self._micros - 1) / 1e6))
        if readings := self.listener.hear(topic, payload, retained, self._micros / 1e6):
            if is_overwhelmed:
                self.listener.drop("disk", topic, len(readings))
                self._run_has_ended = True  # a label may have been lost, and the next run has it
            else:
                recorder.add(readings)
            if self.predictor:
                self.predictor.hear(readings)

    def _begin_part(self, labels: list[Reading]) -> None:
        run, number = self.recorder.part
        if not self._run_has_ended:
            self.recorder.begin(Part(run, number + 1), labels)
            return
        self._run_has_ended, written = False, self.recorder.begin(Part(run + 1, 1), labels)
        if self.predictor:
            self.predictor.begin_run(written)

    def on_timer(self) -> None:
        self.deadline = float("inf")
        self.recorder.tick()
        if self.predictor:
            self.predictor.tick()

    def on_stop(self) -> None:
        self._is_stopping = True
        self.recorder.flush()
        self._stop_when_written()

    def _stop_when_written(self, _: None = None) -> None:
        if not self.recorder.is_idle:  # a lane runs in order, so this ends after that write
            self.work(lambda: None, self._stop_when_written, lane=LANE)
            return
        if self.recorder.waiting:
            self.listener.drop("disk", count=self.recorder.waiting)
        log.info("recording has ended", dropped=dict(self.listener.dropped))
        self.stopped = True


def _cannot_load(error: Exception) -> None:
    raise FedbusError(f"Cannot read the recording: {error}") from error
