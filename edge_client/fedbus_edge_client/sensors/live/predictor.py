"""Runs each released model on the live readings, and changes over when a new one is in place."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path

import structlog

from fedbus_core.machine.machine import Machine
from fedbus_edge_client.data.recording.layout import Reading
from fedbus_edge_client.exported_model import ExportedModel
from fedbus_edge_client.released_files import ONNX
from fedbus_edge_client.sensors.live.examples import LiveExamples
from fedbus_edge_client.sensors.live.loading import History, load, origin_of, released_models
from fedbus_edge_client.sensors.live.stream import Stream
from fedbus_edge_client.sensors.recorder import Recorder

log = structlog.get_logger()

LANE = "models"


@dataclass(slots=True)
class _Loading:
    """A model that is being opened, and what has happened since that began."""

    # For each run, the labels that it began with (None if it was under way), and its messages.
    runs: list[tuple[Sequence[Reading] | None, list[Sequence[Reading]]]] = field(
        default_factory=lambda: [(None, [])]
    )
    is_outdated: bool = False


class Predictor:
    """The old model goes on while the new one reads the run so far, so no row goes without."""

    def __init__(self, machine: Machine, recorder: Recorder, state: Path, recording: Path) -> None:
        self._machine, self._recorder = machine, recorder
        self._state, self._recording = state, recording
        self._streams: dict[str, Stream] = {}  # by model
        self._loading: dict[str, _Loading] = {}
        self._heard_at = -math.inf  # the last reading's time

    def on_start(self) -> None:
        def on_found(models: list[str]) -> None:
            if not models:
                log.info("waiting for a release to predict with")
            for model in models:
                self.on_release(model)

        self._machine.work(partial(released_models, self._state), on_found, lane=LANE)

    def on_release(self, model: str) -> None:
        """A file of this model has been written."""
        if loading := self._loading.get(model):
            loading.is_outdated = True
            return
        self._loading[model], recorder = _Loading(), self._recorder
        history = History(self._recording, recorder.part.run, recorder.unwritten(), self._heard_at)
        usage = self._streams[model].model.usage if model in self._streams else None
        self._machine.work(
            partial(load, self._state / (model + ONNX), usage, history),
            lambda loaded: self._take_over(model, *loaded),
            partial(self._failed, model),
            lane=LANE,
        )

    def hear(self, readings: Sequence[Reading]) -> None:
        """Takes the readings of one message."""
        self._heard_at = readings[0].time
        for stream in self._streams.values():
            stream.hear(readings)
        for loading in self._loading.values():
            loading.runs[-1][1].append(readings)

    def begin_run(self, labels: Sequence[Reading]) -> None:
        self._heard_at = labels[0].time if labels else -math.inf
        for stream in self._streams.values():
            stream.begin_run(labels)
        for loading in self._loading.values():
            loading.runs.append((labels, []))

    def tick(self) -> None:
        for stream in self._streams.values():
            stream.tick()

    def _take_over(self, name: str, model: ExportedModel, examples: LiveExamples | None) -> None:
        old = self._streams.get(name)
        if examples is None:
            self._streams[name].model = model
        else:
            if old:
                old.finish()
            self._streams[name] = stream = Stream(self._machine, model, examples)
            for labels, messages in self._loading[name].runs:
                if labels is not None:
                    stream.begin_run(labels)
                if old:  # it has predicted for these
                    stream.catch_up(list(chain.from_iterable(messages)))
                for readings in () if old else messages:
                    stream.hear(readings)
        log.info("predicting", **origin_of(model))
        self._end_loading(name)

    def _failed(self, name: str, error: Exception) -> None:
        """The old model stops too, since the new release has replaced it on this device."""
        log.error("cannot predict", model=name, cause=str(error))
        if old := self._streams.pop(name, None):
            old.finish()
        self._end_loading(name)

    def _end_loading(self, name: str) -> None:
        if self._loading.pop(name).is_outdated:
            self.on_release(name)
