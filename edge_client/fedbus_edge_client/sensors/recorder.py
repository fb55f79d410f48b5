"""Gathers readings into batches, and has each batch written to its part of the recording."""

import math
from collections import deque
from collections.abc import Sequence
from functools import partial

import structlog

from fedbus_core.machine.machine import Machine
from fedbus_edge_client.data.recording.layout import Part, Reading
from fedbus_edge_client.sensors.part_files import PartFiles

log = structlog.get_logger()

LANE = "recording"
BATCH_SECONDS = 4.0  # a flash card wears by the number of writes, and a power cut costs one batch
BATCH_READINGS = 20_000
MOST_WAITING = 100_000  # readings in memory, while the disk is slow or full
PARTS = 16  # that fit under the cap
LINE_BYTES = 32  # beside the series, the name and the value


class Recorder:
    """Writes one batch at a time, and tries a failed one again."""

    def __init__(self, machine: Machine, files: PartFiles) -> None:
        self._machine, self._files = machine, files
        self._part_bytes = files.cap // PARTS
        self.part, self._size = Part(0, 0), 0
        self._batches: deque[tuple[Part, list[Reading]]] = deque()  # the first may be under way
        self._open: list[Reading] = []
        self._write_at, self._is_writing, self._cause = math.inf, False, ""
        self.waiting = 0  # readings

    @property
    def is_full(self) -> bool:
        return self._size >= self._part_bytes

    @property
    def is_overwhelmed(self) -> bool:
        return self.waiting >= MOST_WAITING

    @property
    def is_idle(self) -> bool:
        return not self._is_writing

    def begin(self, part: Part, labels: Sequence[Reading]) -> Sequence[Reading]:
        """Returns the labels that the part begins with: as many as fit in half of it."""
        if self._open:
            self.flush()
        self.part, self._size, room, fitting = part, 0, self._part_bytes // 2, []
        for label in labels:
            if (room := room - _size(label)) > 0:
                fitting.append(label)
        self.add(fitting)
        return fitting

    def add(self, readings: Sequence[Reading]) -> None:
        self._open += readings
        self.waiting += len(readings)
        self._size += sum(map(_size, readings))
        if len(self._open) >= BATCH_READINGS:
            self.flush()
        elif self._write_at == math.inf and readings:
            self._write_later()

    def unwritten(self) -> list[Reading]:
        """The readings of this run that may not be on disk yet."""
        batches = [batch for part, batch in self._batches if part.run == self.part.run]
        return [reading for batch in (*batches, self._open) for reading in batch]

    def tick(self) -> None:
        if self._machine.due(self._write_at):
            self.flush()

    def flush(self) -> None:
        self._write_at = math.inf
        if self._open:
            self._batches.append((self.part, self._open))
            self._open = []
        self._write()

    def _write_later(self) -> None:
        self._write_at = min(self._write_at, self._machine.now + BATCH_SECONDS)
        self._machine.wake(self._write_at)

    def _write(self) -> None:
        if self._batches and not self._is_writing:
            self._is_writing = True
            append = partial(self._files.append, *self._batches[0])
            self._machine.work(append, self._written, self._failed, lane=LANE)

    def _written(self, _: None) -> None:
        self.waiting -= len(self._batches.popleft()[1])
        self._is_writing = False
        if self._cause:
            log.info("recording again")
            self._cause = ""
        self._write()

    def _failed(self, error: Exception) -> None:
        if not isinstance(error, OSError):
            raise error
        if (cause := error.strerror or str(error)) != self._cause:
            log.error("cannot write the recording", folder=str(self._files.folder), cause=cause)
        self._is_writing, self._cause = False, cause
        self._write_later()


def _size(reading: Reading) -> int:
    return LINE_BYTES + len(reading.series) + len(reading.name) + len(reading.value)
