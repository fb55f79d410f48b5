"""Opens the released models, and brings a new one up to date. It blocks, so call it from `Work`."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedbus_core.errors import DeviceError, FedbusError
from fedbus_core.onnx.usage import Usage
from fedbus_core.release import JOB_KEY, PERSONAL_KEY, ROUND_KEY
from fedbus_edge_client.data.file_reader import FileReader
from fedbus_edge_client.data.recording.layout import Reading
from fedbus_edge_client.exported_model import ExportedModel
from fedbus_edge_client.released_files import ONNX
from fedbus_edge_client.sensors.live.examples import LiveExamples
from fedbus_edge_client.sensors.part_files import parts_in


@dataclass(frozen=True)
class History:
    """A run's readings up to a moment: those on disk, and then those that may not be."""

    folder: Path
    run: int
    unwritten: Sequence[Reading]
    until: float


def released_models(state: Path) -> list[str]:
    return sorted(path.stem for path in state.glob(f"[!.]*{ONNX}"))


def origin_of(model: ExportedModel) -> dict[str, object]:
    """What each prediction says of the model that made it."""
    job, round = (model.metadata.get(key) for key in (JOB_KEY, ROUND_KEY))
    origin = {"model": model.path.stem, "job": job, "round": round and int(round)}
    return origin | {"personal": PERSONAL_KEY in model.metadata}


def load(
    path: Path, usage: Usage | None, history: History
) -> tuple[ExportedModel, LiveExamples | None]:
    """The examples are None if the model reads its data as `usage` says: the old ones will do."""
    if not path.exists():
        raise FedbusError("It is released as bare weights, and only an ONNX file can be run.")
    model = ExportedModel(path)
    if model.usage == usage:
        return model, None
    examples = LiveExamples(model)
    reader = FileReader(model.settings(), model.spec(), with_y=False)
    end = history.unwritten[0].time if history.unwritten else math.inf
    for part in parts_in(history.folder) if history.until > -math.inf else ():
        # A part may be dropped meanwhile. If one does not suit the model, later readings may.
        with suppress(FileNotFoundError, DeviceError):
            file = history.folder / part.file_name
            if part.run == history.run and (readings := reader.recorded(file, numbered=False)):
                assert readings.times is not None
                is_known = (readings.times < end) & (readings.times <= history.until)
                examples.catch_up(readings.rows(np.flatnonzero(is_known)))
    if history.unwritten:
        examples.catch_up(examples.table_of(history.unwritten))
    return model, examples
