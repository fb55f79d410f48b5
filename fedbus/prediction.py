"""`fedbus predict`: an exported model on a file, which is read by the code that training uses."""

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from operator import itemgetter
from pathlib import Path

import numpy as np

from fedbus.runner.partition.devices import Parts
from fedbus.runner.partition.record import SplitRecord, load_parts
from fedbus.runner.partition.source_file import Rows
from fedbus_core.errors import FedbusError
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.cells.times import spelled
from fedbus_edge_client.data.dataset import Examples
from fedbus_edge_client.data.examples import JoinedExamples
from fedbus_edge_client.data.formats.listing import Listing
from fedbus_edge_client.data.out_of_scale import Purpose
from fedbus_edge_client.data.source import DataSource
from fedbus_edge_client.data.table import Table
from fedbus_edge_client.exported_model import ExportedModel, Prediction


def predict(
    model: Path | str, data: Path | str, *, stride: int | None = None, held_out: bool = False
) -> list[Prediction]:
    """A dict for each example, in order, as `fedbus predict --json` prints them.

    `stride` replaces the job's. With `held_out`, these are only the examples that a device with
    this data holds out, each with its `target`; for the file that `fedbus run` divided, those
    that its devices held out. What was left out is told in a warning.
    """
    predictions = Predictions(Path(model).expanduser(), Path(data).expanduser(), stride, held_out)
    for note in predictions.notes:
        warnings.warn(f"{data}: {note}", stacklevel=2)
    return list(predictions)


def _for_data_at(data: Path, settings: DataSettings) -> DataSettings:
    """`[data] files` selects within a device's folder. Other data need not lie as it does there."""
    with suppress(OSError):  # loading the data says why it cannot be read
        if data.is_dir() and Listing.of(data, settings.patterns).versions:
            return settings
    return settings.model_copy(update={"files": None})


class Predictions:
    """A model's prediction for each example at `data`. `notes` say what gave no example."""

    def __init__(self, path: Path, data: Path, stride: int | None, held_out: bool) -> None:
        self._model = model = ExportedModel(path)
        self._is_folder, keys = data.is_dir(), model.usage.data
        if held_out and stride not in (None, keys.get("stride", keys.get("window"))):
            raise FedbusError(
                "The held-out part follows from the job's stride. Leave out --stride or --held-out."
            )
        self._settings = _for_data_at(data, model.settings(stride, held_out=held_out))
        source = partial(
            DataSource,
            settings=self._settings,
            spec=model.spec(with_target=held_out),
            traced=True,
            purpose=Purpose.TRAINING if held_out else model.purpose,
        )
        self._lines: dict[Path, Rows] = {}  # where the examples are from parts of `data`
        with tempfile.TemporaryDirectory(prefix="fedbus-") as scratch:
            if held_out and (parts := self._parts_of_run(data, Path(scratch))):
                self._lines = parts.lines
                datasets, self.notes = load_parts(map(source, parts.paths.values()))
            else:
                datasets = [source(data).load()]
                self.notes = datasets[0].notes()
        self._examples = [own.held_out if held_out else own.train for own in datasets]

    def _parts_of_run(self, data: Path, scratch: Path) -> Parts | None:
        """What the devices had, if `fedbus run` divided this file to train the model."""
        if not (record := SplitRecord.of(self._model)):
            return None
        parts = record.repeat(data, self._settings, scratch)
        # A single row keeps its side in any file. A window's side depends on where its file begins.
        if parts is None and self._settings.window:
            raise FedbusError(
                f"`fedbus run` divided one file among devices to train {self._model.path}, and "
                f"{data} is not that file as it was then, so its held-out part may have been "
                "trained on. Name that file, or leave out --held-out."
            )
        return parts

    def __iter__(self) -> Iterator[Prediction]:
        predictions = chain.from_iterable(map(self._predictions, self._examples))
        return iter(sorted(predictions, key=itemgetter("line"))) if self._lines else predictions

    def _predictions(self, examples: Examples) -> Iterator[Prediction]:
        assert isinstance(examples, JoinedExamples)
        first, last_row = 0, (self._settings.window or 1) - 1
        for path, table, starts in examples.origins():
            rows = starts + (last_row if table.x.ndim <= 2 else 0)
            lines = rows + 1 if table.lines is None else table.lines[rows]
            if self._lines:
                lines = self._lines[path][lines - 1]
            order = np.arange(len(rows))
            if table.is_recording or not self._settings.names_from:
                order = np.argsort(lines, kind="stable")  # a series may have been sorted
            answers = self._model.predict(examples, first + order)
            for row, line, answer in zip(rows[order], lines[order], answers, strict=True):
                yield self._origin(path, table, row, int(line)) | answer
            first += len(rows)

    def _origin(self, path: Path, table: Table, row: int, line: int) -> Prediction:
        path, before = next((own for own in reversed(table.files) if own[1] < line), (path, 0))
        fields: Prediction = {"file": str(path)} if self._is_folder else {}
        fields["line"] = line - before
        if table.series is not None and table.series_names:
            if series := table.series_names[table.series[row]]:
                fields["series"] = series
        if table.times is not None:
            fields["time"] = spelled(float(table.times[row]))
        return fields
