"""A device's data: a file or a folder of them, read again when it changes."""

import math
import warnings
import weakref
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import structlog

from fedbus_core import limits
from fedbus_core.errors import DeviceError
from fedbus_core.onnx.plan import ExampleSpec, X, Y
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.cells.names import listed
from fedbus_edge_client.data.dataset import Dataset, by_kind
from fedbus_edge_client.data.examples import FileExamples, JoinedExamples, make_examples
from fedbus_edge_client.data.faulty_targets import in_larger_unit, target_columns
from fedbus_edge_client.data.file_reader import FileReader
from fedbus_edge_client.data.formats.listing import FileVersion, Listing, is_data_file
from fedbus_edge_client.data.out_of_scale import Column, Purpose, has_unusual_features, out_of_scale
from fedbus_edge_client.data.recording.runs import Runs
from fedbus_edge_client.data.series.positions import Positions
from fedbus_edge_client.data.table import MostlyDamaged
from fedbus_edge_client.landmarks import Landmarks

log = structlog.get_logger()

DAMAGED = "bad_file", "unknown_format"
Outcome = list[FileExamples] | DeviceError  # of reading one file


class DataSource:
    """Loads a device's data files as a `Dataset`, and reads only changed files again.

    Without a `spec`, examples keep the shape and the dtype that the files give them. With
    `traced`, each can tell where it came from.
    """

    def __init__(
        self,
        path: Path,
        settings: DataSettings,
        spec: ExampleSpec | None,
        *,
        traced: bool = False,
        purpose: Purpose = Purpose.TRAINING,
    ) -> None:
        self._path, self._settings, self._spec, self._traced = path, settings, spec, traced
        self._purpose = purpose
        self._reader = FileReader(settings, spec, spec.target != "input" if spec else None)
        self._runs = Runs(self._reader, numbered=traced)
        self._outcomes: dict[FileVersion, Outcome] = {}  # by content, so a rotation reads nothing
        self._landmarks = Landmarks.of_agent or Landmarks()
        self._first_sizes: dict[str, int] = {}
        self._loaded: tuple[Listing, Dataset] | None = None

    def load(self) -> Dataset:
        """Returns the same object for as long as no file changes."""
        try:
            listing = Listing.of(self._path, self._settings.patterns)
        except OSError as error:
            raise _unreadable(error) from None
        if self._loaded is None or self._loaded[0] != listing:
            self._loaded = None  # frees the old arrays before the new ones are read
            outcomes = self._newest(self._runs.among(listing.versions))
            self._loaded = listing, self._assemble(listing, outcomes)
        return self._loaded[1]

    def _newest(self, versions: list[FileVersion]) -> dict[FileVersion, Outcome]:
        """Reads the files that changed, and none that are too old to be used."""
        present = {version.content for version in versions}
        known = {key: own for key, own in self._outcomes.items() if key in present}
        self._outcomes = {}
        self._first_sizes = {v.path: self._first_sizes.get(v.path, v.size) for v in versions}
        positions = Positions(self._landmarks)
        room = self._settings.max_examples
        chosen: dict[FileVersion, Outcome] = {}
        for version in reversed(versions):
            if room == 0:
                break
            if not isinstance(files := known.get(version.content), list):
                files = self._read(version, positions)
            self._outcomes[version.content] = files
            if isinstance(files, list) and room is not None and (total := sum(map(len, files))):
                # A file's own held-out part shrinks in step with the rest.
                first = -(-room * len(files[0]) // total)
                files = [p.newest(n) for p, n in zip(files, (first, room - first), strict=False)]
                room -= sum(map(len, files))
            chosen[version] = files
        positions.remember()
        # By name, so that the order of examples does not depend on when files were copied.
        return dict(sorted(chosen.items(), key=lambda pair: pair[0].path))

    def _read(self, version: FileVersion, positions: Positions) -> Outcome:
        path, is_live = Path(version.path), version.size != self._first_sizes[version.path]
        try:
            if version in self._runs:
                tables = self._runs.read(version)
            else:
                tables = self._reader.read(path, is_live=is_live, numbered=self._traced)
            files = [
                make_examples(t, self._settings, self._spec, path, positions, self._purpose)
                for t in tables
            ]
            if self._traced:
                return [replace(f, origin=(path, t)) for f, t in zip(files, tables, strict=True)]
            return files
        except OSError as error:
            return _unreadable(error)
        except DeviceError as error:
            return error.with_traceback(None)  # which would keep the arrays

    def _assemble(self, listing: Listing, outcomes: dict[FileVersion, Outcome]) -> Dataset:
        """One bad file is passed over. If most of the data is bad, the device must say so."""
        read = {version: own for version, own in outcomes.items() if isinstance(own, list)}
        failed = {version: own for version, own in outcomes.items() if isinstance(own, DeviceError)}
        files = [file for own in read.values() for file in own]
        # A name such as notes.txt promises nothing, and the size of a damaged file says nothing.
        lost = [v for v in failed if is_data_file(v.path) and failed[v].kind not in DAMAGED]
        is_mostly_bad = sum(v.size for v in lost) > sum(v.size for v in read)
        # A model predicts for the files that suit it, however few they are.
        if failed and ((is_mostly_bad and self._purpose == Purpose.TRAINING) or not any(files)):
            worst = failed[max(lost or failed, key=lambda version: version.size)]
            raise DeviceError(worst.kind, str(worst))
        for column, rows in sum((f.far_rows for f in files), Counter[Column]()).most_common(1):
            if 2 * rows > sum(file.rows for file in files):
                raise out_of_scale(self._path, column)
        skipped = Counter[str]()
        for file in files:
            skipped.update(file.skipped)
        for version, error in failed.items():
            if isinstance(error, MostlyDamaged) and is_data_file(version.path):
                skipped[error.kind] += error.rows
        if not (files := [file for file in files if len(file)]):
            raise self._no_examples(listing, skipped)
        if len(shapes := {tuple(file.shapes.values()) for file in files}) > 1:
            raise DeviceError(
                "wrong_shape",
                f"The files in {self._path} give examples of shapes {sorted(shapes)}. "
                "Give them all one shape.",
            )
        train = JoinedExamples(files, self._spec, held_out=False)
        if (columns := target_columns(self._settings)) and Y in files[0].arrays:
            size = math.prod(files[0].shapes[Y])
            y = np.concatenate([file.arrays[Y][file.train].reshape(-1, size) for file in files])
            if odd := in_larger_unit(y, columns):
                some = train.take(np.arange(0, len(train), len(train) // 100 + 1))
                if not has_unusual_features(some[X], self._settings):
                    raise out_of_scale(self._path, odd)
        return Dataset(
            train=train,
            held_out=JoinedExamples(files, self._spec, held_out=True),
            skipped=dict(skipped),
            passed_over=listing.notes([*failed.values(), *self._runs.errors()]),
        )

    def _no_examples(self, listing: Listing, skipped: Counter[str]) -> DeviceError:
        causes = listing.notes([])
        if (patterns := self._settings.patterns) and not listing.versions:
            causes.insert(0, f"No data file there matches [data] files: {listed(patterns)}.")
        if skipped:
            causes.append(f"Rows are skipped ({by_kind(skipped)}).")
        if skipped["gap"] and self._settings.gaps == "skip":
            causes.append("A gap is an empty cell: leave empty columns out, or set gaps in [data].")
        if window := self._settings.window:
            span = window + (self._settings.horizon or 0)
            pause = f", and no pause in {listed(self._settings.times)}" * bool(self._settings.time)
            causes.append(f"It needs over {span} rows with no break between them{pause}.")
            if len(self._outcomes) > 1:
                causes.append(
                    "The end of each file is a break: join the files of one machine into one, "
                    "or shorten the window."
                )
        cause = " ".join(causes) or "It needs rows of data."
        return DeviceError("no_data", f"{self._path} holds no examples. {cause}")


@dataclass(slots=True)
class _Cached:
    """A source, and what has been logged of it."""

    arguments: tuple[Path, DataSettings, ExampleSpec | None]  # with a copy of the settings
    source: DataSource
    user: "weakref.ref[DataSettings]"
    logged: list[str] = field(default_factory=list)


class CachedSource:
    """Keeps sources from call to call, and logs what each leaves out when that changes.

    It keeps the last one, and those of jobs that take turns: their settings are still in use.
    """

    def __init__(self) -> None:
        self._cached: list[_Cached] = []

    def load(self, path: Path, settings: DataSettings, spec: ExampleSpec | None) -> Dataset:
        own = next((c for c in self._cached if c.arguments == (path, settings, spec)), None)
        others = [c for c in self._cached if c is not own and c.user() and c.arguments[0] == path]
        if own is None:
            arguments = path, settings.model_copy(), spec
            own = _Cached(arguments, DataSource(*arguments), weakref.ref(settings))
        self._cached = [*others[-limits.JOBS :], own]
        own.user = own.user if own.user() else weakref.ref(settings)
        dataset = own.source.load()
        notes = dataset.notes()
        for note in [note for note in notes if note not in own.logged]:
            if structlog.is_configured():
                log.warning("data left out", data=str(path), cause=note)
            else:  # a user's own program, whose standard output is its own
                warnings.warn(f"{path}: {note}", stacklevel=3)
        own.logged = notes
        return dataset


def _unreadable(error: OSError) -> DeviceError:
    return DeviceError(
        "no_data" if isinstance(error, FileNotFoundError) else "unreadable_data",
        f"{error.filename or 'A file'} cannot be read: {error.strerror}. Check --data.",
    )
