"""`fedbus predict`: an exported model on a file, which is read by the code that training uses."""

import json
import math
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbus.runner.partition.devices import Parts
from fedbus.runner.partition.record import SplitRecord, load_parts
from fedbus.runner.partition.source_file import Rows
from fedbus_core import limits
from fedbus_core.errors import FedbusError
from fedbus_core.onnx.plan import ARRAY, THRESHOLD, ExampleSpec, X, Y
from fedbus_core.onnx.session import Session, open_session
from fedbus_core.onnx.usage import SPLIT, USAGE, Usage
from fedbus_edge_client.data.arrays import data_settings
from fedbus_edge_client.data.cells.times import spelled
from fedbus_edge_client.data.dataset import Examples
from fedbus_edge_client.data.examples import JoinedExamples
from fedbus_edge_client.data.source import DataSource

BATCH_NUMBERS = 65_536
DTYPES = {"float": "float32", "double": "float64"}  # where ONNX and numpy differ

Prediction = dict[str, Any]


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


class Predictions:
    """A model's prediction for each example at `data`. `notes` say what gave no example."""

    def __init__(self, model: Path, data: Path, stride: int | None, held_out: bool) -> None:
        self._model, self._is_folder = model, data.is_dir()
        self._session = _open(model)
        self._metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        self._usage = usage = _usage_of(self._session, self._metadata, model)
        if held_out and stride not in (None, usage.data.get("stride", usage.data.get("window"))):
            raise FedbusError(
                "The held-out part follows from the job's stride. Leave out --stride or --held-out."
            )
        changes: dict[str, Any] = {"stride": stride} if stride else {}
        if not held_out:
            changes |= {"holdout": 0, "max_examples": None}
        self._settings = data_settings(usage.data | changes)
        spec = usage.example if held_out else usage.example.model_copy(update={"target": "input"})
        inputs = {own.name for own in self._session.get_inputs()}
        spec = spec.model_copy(update={"others": tuple(o for o in spec.others if o.name in inputs)})
        # An anomaly detector is there to judge the extreme readings that its training left out.
        keep_outliers = usage.meaning == "anomaly_score" and not held_out
        source = partial(
            DataSource, settings=self._settings, spec=spec, traced=True, keep_outliers=keep_outliers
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
        if SPLIT not in self._metadata:
            return None
        try:
            record = SplitRecord.model_validate_json(self._metadata[SPLIT])
        except ValueError:
            raise _damaged(self._model) from None
        parts = record.repeat(data, self._settings, scratch)
        # A single row keeps its side in any file. A window's side depends on where its file begins.
        if parts is None and self._settings.window:
            raise FedbusError(
                f"`fedbus run` divided one file among devices to train {self._model}, and {data} "
                "is not that file as it was then, so its held-out part may have been trained on. "
                "Name that file, or leave out --held-out."
            )
        return parts

    def __iter__(self) -> Iterator[Prediction]:
        predictions = chain.from_iterable(map(self._predictions, self._examples))
        return iter(sorted(predictions, key=itemgetter("line"))) if self._lines else predictions

    def _predictions(self, examples: Examples) -> Iterator[Prediction]:
        assert isinstance(examples, JoinedExamples)
        first, last_row = 0, (self._settings.window or 1) - 1
        shape = examples.take(np.arange(0))[X].shape[1:]
        size = BATCH_NUMBERS // math.prod(shape) + 1
        for path, table, starts in examples.origins():
            rows = starts + (last_row if table.x.ndim <= 2 else 0)
            lines = rows + 1 if table.lines is None else table.lines[rows]
            if self._lines:
                lines = self._lines[path][lines - 1]
            order = np.arange(len(rows))
            if not self._settings.names_from:
                order = np.argsort(lines, kind="stable")  # a series may have been sorted
            for start in range(0, len(order), size):
                part = order[start : start + size]
                fields = {"file": [str(path)] * len(part)} if self._is_folder else {}
                columns: dict[str, list[Any]] = {**fields, "line": lines[part].tolist()}
                if table.series is not None:
                    columns["series"] = [table.series_names[at] for at in table.series[rows[part]]]
                if table.times is not None:
                    columns["time"] = list(map(spelled, table.times[rows[part]].tolist()))
                columns |= self._answers(examples.take(first + part))
                for values in zip(*columns.values(), strict=True):
                    yield dict(zip(columns, values, strict=True))
            first += len(rows)

    def _answers(self, batch: dict[str, NDArray[Any]]) -> dict[str, list[Any]]:
        first, *others = (own.name for own in self._session.get_inputs())
        try:
            inputs = {first: batch[X], **{name: batch[ARRAY + name] for name in others}}
            (output,) = self._session.run([self._usage.output], inputs)
        except Exception as error:  # onnxruntime's errors share no base class
            raise FedbusError(f"{self._model} cannot run on this data: {error}") from None
        if isinstance(output, list):  # scikit-learn gives a map from each label to its share
            output = np.array([list(shares.values()) for shares in output])
        values = output.reshape(len(output), -1)
        answers = self._meaning(values)
        if Y in batch:
            y = batch[Y].reshape(len(values), -1)
            is_label = self._usage.example.target == "class" or (
                self._settings.classes and y.shape[1] == 1
            )
            answers["target"] = self._labels(y[:, 0].astype(int)) if is_label else _numbers(y)
        return answers

    def _meaning(self, values: NDArray[Any]) -> dict[str, list[Any]]:
        meaning = self._usage.meaning
        if meaning == "values":
            return {"prediction": _numbers(values)}
        if meaning == "anomaly_score":
            if THRESHOLD not in self._metadata:
                return {"prediction": _numbers(values)}
            alarms = values[:, 0] > float(self._metadata[THRESHOLD])
            labels = np.where(alarms, "anomaly", "normal").tolist()
            return {"prediction": labels, "anomaly_score": _numbers(values)}
        if meaning == "classes":
            return {"prediction": self._labels(values.argmax(axis=1))}
        is_yes = (values > (0 if meaning == "logits" else 0.5)).astype(int)
        return {
            "prediction": self._labels(is_yes[:, 0]) if values.shape[1] == 1 else is_yes.tolist()
        }

    def _labels(self, places: NDArray[Any]) -> list[Any]:
        classes = self._settings.classes
        return [classes[at] if classes else at for at in places.tolist()]


def _damaged(model: Path) -> FedbusError:
    return FedbusError(f"The metadata of {model} is damaged. Export it again.")


def _numbers(values: NDArray[Any]) -> list[Any]:
    """A number for each example, or a list of them. JSON has no NaN, so that is None."""
    rows = [
        [float(n) if math.isfinite(float(n)) else None for n in row]
        for row in values.astype(str).tolist()
    ]
    return [row[0] for row in rows] if values.shape[1] == 1 else rows


def _open(model: Path) -> Session:
    try:
        if model.stat().st_size > 2 * limits.MODEL_BYTES:
            raise FedbusError(f"{model} is over the limit of a model's size.")
        return open_session(model.read_bytes())
    except OSError as error:
        raise FedbusError(f"Cannot read {model}: {error.strerror}.") from None
    except FedbusError as error:
        raise FedbusError(f"{model}: {error}") from None
    except Exception:
        raise FedbusError(f"{model} is no ONNX model. Name one that Fedbus exported.") from None


def _usage_of(session: Session, metadata: dict[str, str], model: Path) -> Usage:
    """A model that release 0.1.0 exported states only its columns, classes and window."""
    try:
        if USAGE in metadata:
            return Usage.model_validate_json(metadata[USAGE])
        if not any(key.startswith("fedbus") for key in metadata):
            raise FedbusError(
                f"{model} does not say how its data is read. Name a model that a job has trained: "
                "from `fedbus run`, `fedbus export` or a device."
            )
        keys = {"features", "classes", "window"} & metadata.keys()
        data = {key: json.loads(metadata[key]) for key in keys}
    except ValueError:
        raise _damaged(model) from None
    x, outputs = session.get_inputs()[0], session.get_outputs()
    dtype = x.type.removeprefix("tensor(").removesuffix(")")
    shape = tuple(size if isinstance(size, int) else None for size in x.shape[1:])
    example = ExampleSpec(shape=shape, dtype=DTYPES.get(dtype, dtype), target="input", outputs=(1,))
    if outputs[-1].name == "anomaly_score":
        return Usage(data=data, example=example, output=outputs[-1].name, meaning="anomaly_score")
    output = next((own for own in outputs if "float" in own.type), outputs[0])
    has_classes = "classes" in data and output.shape[-1:] != [1]
    meaning = "classes" if has_classes else "values"
    return Usage.model_validate(
        {"data": data, "example": example, "output": output.name, "meaning": meaning}
    )
