"""Reads any data file as tables, by a job's settings."""

import json
from collections import defaultdict
from pathlib import Path

from fedbus_core.errors import DeviceError
from fedbus_core.onnx.plan import ExampleSpec
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.cells.labels import Labels
from fedbus_edge_client.data.cells.names import listed
from fedbus_edge_client.data.column_values import dtype_for
from fedbus_edge_client.data.formats.columns import ColumnFile
from fedbus_edge_client.data.formats.detection import is_npz, open_columns
from fedbus_edge_client.data.formats.listing import Listing, is_data_file
from fedbus_edge_client.data.formats.npz import read_npz
from fedbus_edge_client.data.recording.layout import for_recording, is_recording
from fedbus_edge_client.data.recording.wide import WideRecording
from fedbus_edge_client.data.schema import are_numbered, find_features
from fedbus_edge_client.data.table import Table
from fedbus_edge_client.data.table_reader import TableReader


class FileReader:
    """Reads the files of one job. `with_y` None reads targets where there are any."""

    def __init__(
        self, settings: DataSettings, spec: ExampleSpec | None, with_y: bool | None
    ) -> None:
        self._settings = settings.model_copy(update={"target": None} if with_y is False else {})
        self._target, self._spec, self._with_y = settings.targets, spec, with_y
        classes = settings.classes
        if not classes and spec and spec.target == "class":
            classes = tuple(map(str, range(spec.outputs[0])))
        missing = settings.missing_in(next(iter(settings.targets), None))
        self._labels = Labels(classes, missing) if classes else None

    def read(self, path: Path, *, is_live: bool = False, numbered: bool = False) -> list[Table]:
        """One table, or two if the file has a held-out part, or none if it has no rows yet."""
        if is_npz(path):
            return read_npz(path, self._settings, self._labels, self._spec, with_y=self._with_y)
        file = open_columns(path, self._settings, is_live=is_live)
        return [self.table_of(file, numbered=numbered)] if file.has_rows() else []

    def table_of(self, file: ColumnFile, *, numbered: bool = False) -> Table:
        return self._reader_of(file).read(numbered=numbered)

    @property
    def names(self) -> list[str]:
        """The columns that are read."""
        return [*(self._settings.features or ()), *self._settings.targets]

    @property
    def is_label(self) -> list[bool]:
        """For each of `names`, whether that column holds labels."""
        settings = self._settings
        features = [name in (settings.categories or ()) for name in settings.features or ()]
        return features + [self._labels is not None] * len(settings.targets)

    @property
    def recording_settings(self) -> DataSettings:
        return for_recording(self._settings)

    def recorded(self, path: Path, numbered: bool) -> Table | None:
        """The readings in a part of a recording, if it has any yet."""
        file = open_columns(path, self.recording_settings, is_live=True)
        if not file.has_rows():
            return None
        if not is_recording(file.names):
            text = f"{path} is named as a part of a recording, but has other columns. Rename it."
            raise DeviceError("bad_file", text)
        table = self._reader_of(file).lines(numbered=numbered)
        return table if len(table.x) else None

    def _reader_of(self, file: ColumnFile) -> TableReader:
        path, spec = file.path, self._spec
        if spec and spec.others:
            names = listed([spec.x_names[0], *(other.name for other in spec.others)])
            text = f"{path} is a table, and the model takes the arrays {names}. Store an .npz file."
            raise DeviceError("missing_array", text)
        if self._with_y and not self._target:
            raise DeviceError(
                "no_target", f"The job names no column of {path} to predict. Set target in [data]."
            )
        if not self._settings.features:
            self._settings = self._settings.model_copy(update={"features": self._features(file)})
        return TableReader(file, self._settings, self._labels, dtype_for(spec))

    def _features(self, file: ColumnFile) -> tuple[str, ...]:
        """The features of a job that lists none. Only numbered columns, such as x1, will do.

        With other names, devices could not be sure to feed their columns in the same order.
        """
        if is_recording(file.names):
            text = f"The job does not say which readings in {file.path} the model takes."
            raise DeviceError("no_features", f"{text} List them under [data] as features.")
        features = find_features(file, self._settings, also_not=self._target)
        if not are_numbered(features):
            raise DeviceError(
                "no_features",
                f"The job does not say which columns of {file.path} the model takes. "
                f"Add this under [data]: features = {json.dumps(features, ensure_ascii=False)}",
            )
        return tuple(features)


def column_files(path: Path, settings: DataSettings) -> list[ColumnFile]:
    """The tables at `path` that have rows and the settings' columns, for a look at their cells.

    A recording is one table. Files named as data come first.
    If there is none, this raises what kept the first file out.
    """
    files, errors, paths = [], [], Listing.of(path, settings.patterns).paths
    recordings = defaultdict[Path, list[ColumnFile]](list)  # the parts in each folder
    for own in sorted(paths, key=lambda own: not is_data_file(own.name)):
        try:
            if not is_npz(own) and (file := open_columns(own, settings)).has_rows():
                if is_recording(file.names):
                    recordings[own.parent].append(file)
                    continue
                file.columns(settings.file_columns)
                files.append(file)
        except FileNotFoundError:  # it has just been rotated away
            continue
        except DeviceError as error:
            errors.append(error)
    for parts in recordings.values():
        try:
            (wide := WideRecording(parts)).narrow(settings.targets)
            if wide.has_rows():
                wide.columns([*settings.targets, *(settings.features or ())])
                files.append(wide)
        except DeviceError as error:
            errors.append(error)
    if errors and not files and not any(map(is_npz, paths)):
        raise errors[0]
    return files
