"""A device's data: a CSV or .npz file, or a folder of them, read again when it changes."""

import json
import os
import string
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedbus_core.errors import DeviceError
from fedbus_core.onnx.plan import ExampleSpec
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.csv.cells import Labels
from fedbus_edge_client.data.csv.file import CSV_ENDINGS, CsvFile, known_names
from fedbus_edge_client.data.csv.reader import CsvReader
from fedbus_edge_client.data.csv.schema import find_features
from fedbus_edge_client.data.dataset import Dataset
from fedbus_edge_client.data.holdout import Series
from fedbus_edge_client.data.npz import read_npz
from fedbus_edge_client.data.out_of_scale import out_of_scale
from fedbus_edge_client.data.table import Table
from fedbus_edge_client.data.windows import FileExamples, JoinedExamples, make_examples

HIDDEN = (".", "~$", "__MACOSX")  # how the names of lock files and other litter begin


class FileVersion(NamedTuple):
    """Identifies one state of a file on disk. Versions sort from old to new."""

    modified: int
    path: str
    size: int
    inode: int


def is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def is_data_file(name: str) -> bool:
    """Whether the name is that of a CSV or .npz file, or a rotated one such as `log.csv.1`."""
    name = name.lower()
    return name.endswith(".npz") or name.rstrip("0123456789-.").endswith(CSV_ENDINGS)


def data_files(path: Path) -> list[str]:
    """The file itself, or the data files in the folder and the folders below it."""
    if not path.is_dir():
        return [str(path)]
    found = []
    for folder, folders, names in os.walk(path, onerror=_fail):
        folders[:] = [name for name in folders if not name.startswith(HIDDEN)]
        found += [
            os.path.join(folder, name)
            for name in names
            if is_data_file(name) and not name.startswith(HIDDEN)
        ]
    return sorted(found)


def _fail(error: OSError) -> None:
    raise error


class DataSource:
    """Loads a device's data files as a `Dataset`, and reads only changed files again.

    Without a `spec`, examples keep the shape and the dtype that the files give them.
    """

    def __init__(self, path: Path, settings: DataSettings, spec: ExampleSpec | None) -> None:
        self._path, self._settings, self._spec = path, settings, spec
        self._labels = None
        if settings.classes:
            self._labels = Labels(settings.classes)
        elif spec and spec.target == "class":
            self._labels = Labels([str(at) for at in range(spec.outputs[0])])
        self._features = settings.features
        self._examples: dict[FileVersion, list[FileExamples]] = {}
        self._series: dict[FileVersion, list[Series]] = {}  # kept even if a read fails
        self._first_seen: dict[str, FileVersion] = {}
        self._loaded: tuple[list[FileVersion], Dataset] | None = None

    def load(self) -> Dataset:
        """Returns the same object for as long as no file changes."""
        try:
            versions = sorted(map(_version, data_files(self._path)))
            if self._loaded is None or self._loaded[0] != versions:
                self._loaded = None  # frees the old arrays before the new ones are read
                self._loaded = versions, self._assemble(self._newest(versions))
        except OSError as error:
            raise DeviceError(
                "no_data" if isinstance(error, FileNotFoundError) else "unreadable_data",
                f"{error.filename or self._path} cannot be read: {error.strerror}. Check --data.",
            ) from None
        return self._loaded[1]

    def _newest(self, versions: list[FileVersion]) -> list[FileExamples]:
        """Reads the files that changed, and none that are too old to be used."""
        known = {
            version: self._examples[version] for version in versions if version in self._examples
        }
        self._examples = {}
        self._first_seen = {v.path: self._first_seen.get(v.path, v) for v in versions}
        gone = self._series.keys() - versions
        earlier = [series for version in sorted(gone) for series in self._series[version]]
        room = self._settings.max_examples
        chosen: list[tuple[str, FileExamples]] = []
        for version in reversed(versions):
            if room == 0:
                break
            if (files := known.get(version)) is None:
                path, first_seen = Path(version.path), self._first_seen[version.path]
                tables = self._read(path, is_live=version.size != first_seen.size)
                files = [
                    make_examples(table, self._settings, self._spec, path, earlier)
                    for table in tables
                ]
            self._examples[version] = files
            if room is not None and (total := sum(map(len, files))):
                # A file's own held-out part shrinks in step with the rest.
                first = -(-room * len(files[0]) // total)
                files = [p.newest(n) for p, n in zip(files, (first, room - first), strict=False)]
                room -= sum(map(len, files))
            chosen += [(version.path, file) for file in files]
        self._series = {
            version: [file.series for file in files if file.series]
            for version, files in self._examples.items()
        }
        # By name, so that the order of examples does not depend on when files were copied.
        return [file for _, file in sorted(chosen, key=lambda pair: pair[0])]

    def _assemble(self, files: list[FileExamples]) -> Dataset:
        far = np.sum([file.far_rows for file in files if file.far_rows is not None], axis=0)
        if 2 * far.max() > sum(file.rows for file in files):
            raise out_of_scale(self._path, self._settings, int(far.argmax()), int(far.max()))
        skipped = sum(file.skipped_rows for file in files)
        files = [file for file in files if len(file)]
        if not files:
            cause = "It needs rows of data, in CSV or .npz files."
            if skipped:
                cause = f"{skipped} rows have an empty cell; leave empty columns out of features."
            elif self._settings.window:
                cause = f"It needs a CSV or .npz file of at least {self._settings.window} rows."
            raise DeviceError("no_data", f"{self._path} holds no examples. {cause}")
        if len(shapes := {file.shape for file in files}) > 1:
            raise DeviceError(
                "wrong_shape",
                f"The files in {self._path} give examples of shapes {sorted(shapes)}. "
                "Give them all one shape.",
            )
        return Dataset(
            train=JoinedExamples(files, self._spec, held_out=False),
            held_out=JoinedExamples(files, self._spec, held_out=True),
            skipped_rows=skipped,
        )

    def _read(self, path: Path, *, is_live: bool) -> list[Table]:
        settings, spec = self._settings, self._spec
        with_y = spec.target != "input" if spec else None
        if is_npz(path):
            return read_npz(path, self._labels, with_y=with_y)
        file = CsvFile(path, known_names(settings))
        if file.is_new or next(file.rows(), None) is None:
            return []
        if with_y and not settings.target:
            raise DeviceError(
                "no_target", f"The job names no column of {path} to predict. Set target in [data]."
            )
        self._features = self._features or _numbered_features(file, settings.target)
        target = None if with_y is False else settings.target
        reader = CsvReader(
            file, self._features, target, self._labels, settings.decimal, is_live=is_live
        )
        # float32 holds whole numbers, such as an embedding's tokens, only up to 2**24.
        narrow = spec is None or spec.dtype in ("float16", "float32")
        return [reader.read(np.float32 if narrow else np.float64)]


class CachedSource:
    """Keeps one `DataSource` from call to call, and opens another when the arguments change."""

    def __init__(self) -> None:
        self._arguments: tuple[Path, DataSettings, ExampleSpec | None] | None = None
        self._source: DataSource | None = None

    def load(self, path: Path, settings: DataSettings, spec: ExampleSpec | None) -> Dataset:
        if self._source is None or self._arguments != (path, settings, spec):
            self._source, self._arguments = DataSource(path, settings, spec), (path, settings, spec)
        return self._source.load()


def _version(path: str) -> FileVersion:
    status = os.stat(path)
    return FileVersion(status.st_mtime_ns, path, status.st_size, status.st_ino)


def _numbered_features(file: CsvFile, target: str | None) -> tuple[str, ...]:
    """The features for a job that lists none. Only numbered columns, such as x1 and x2, will do.

    With other names, devices could not be sure to feed their columns in the same order.
    """
    features, _ = find_features(file, target)
    stem = features[0].rstrip(string.digits)
    numbers = [name.removeprefix(stem).lstrip("0") or "0" for name in features]
    counts = ([str(first + at) for at in range(len(features))] for first in (0, 1))
    if stem == features[0] or numbers not in counts:
        raise DeviceError(
            "no_features",
            f"The job does not say which columns of {file.path} the model takes. "
            f"Add this under [data]: features = {json.dumps(features, ensure_ascii=False)}",
        )
    return tuple(features)
