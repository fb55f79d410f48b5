"""An exported or released ONNX file, run by what its metadata says of its use."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbus_core import limits
from fedbus_core.errors import FedbusError
from fedbus_core.onnx.plan import ARRAY, THRESHOLD, Batch, ExampleSpec, X, Y
from fedbus_core.onnx.session import Session, open_session
from fedbus_core.onnx.usage import USAGE, Usage
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.arrays import data_settings
from fedbus_edge_client.data.dataset import Examples
from fedbus_edge_client.data.out_of_scale import Purpose
from fedbus_edge_client.data.table import Indices

BATCH_NUMBERS = 65_536
DTYPES = {"float": "float32", "double": "float64"}  # where ONNX and numpy differ

Prediction = dict[str, Any]
Answers = dict[str, list[Any]]  # each field of a prediction, for some examples


class ExportedModel:
    """Says how data becomes its examples, and turns its output into predictions."""

    def __init__(self, path: Path) -> None:
        self.path, self._session = path, _open(path)
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        self.usage = _usage_of(self._session, self.metadata, path)
        self._inputs = [own.name for own in self._session.get_inputs()]
        self._classes = data_settings(self.usage.data).classes
        is_detector = self.usage.meaning == "anomaly_score"
        self.purpose = Purpose.DETECTING if is_detector else Purpose.PREDICTING

    def settings(self, stride: int | None = None, *, held_out: bool = False) -> DataSettings:
        """The settings that give every example. With `held_out`, they keep the job's split."""
        changes: dict[str, Any] = {"stride": stride} if stride else {}
        if not held_out:
            changes |= {"holdout": 0, "max_examples": None}
        return data_settings(self.usage.data | changes)

    def spec(self, *, with_target: bool = False) -> ExampleSpec:
        spec = self.usage.example
        others = tuple(other for other in spec.others if other.name in self._inputs)
        return spec.model_copy(
            update={"others": others, "target": spec.target if with_target else "input"}
        )

    def predict(self, examples: Examples, which: Indices) -> Iterator[Prediction]:
        size = BATCH_NUMBERS // math.prod(examples.take(which[:0])[X].shape[1:]) + 1
        for first in range(0, len(which), size):
            answers = self._answers(examples.take(which[first : first + size]))
            for values in zip(*answers.values(), strict=True):
                yield dict(zip(answers, values, strict=True))

    def _answers(self, batch: Batch) -> Answers:
        first, *others = self._inputs
        try:
            inputs = {first: batch[X], **{name: batch[ARRAY + name] for name in others}}
            (output,) = self._session.run([self.usage.output], inputs)
        except Exception as error:  # onnxruntime's errors share no base class
            raise FedbusError(f"{self.path} cannot run on this data: {error}") from None
        if isinstance(output, list):  # scikit-learn gives a map from each label to its share
            output = np.array([list(shares.values()) for shares in output])
        values = output.reshape(len(output), -1)
        answers = self._meaning(values)
        if Y in batch:
            y = batch[Y].reshape(len(values), -1)
            is_label = self.usage.example.target == "class" or (self._classes and y.shape[1] == 1)
            answers["target"] = self._labels(y[:, 0].astype(int)) if is_label else _numbers(y)
        return answers

    def _meaning(self, values: NDArray[Any]) -> Answers:
        meaning = self.usage.meaning
        if meaning == "values":
            return {"prediction": _numbers(values)}
        if meaning == "anomaly_score":
            if THRESHOLD not in self.metadata:
                return {"prediction": _numbers(values)}
            alarms = values[:, 0] > float(self.metadata[THRESHOLD])
            labels = np.where(alarms, "anomaly", "normal").tolist()
            return {"prediction": labels, "anomaly_score": _numbers(values)}
        if meaning == "classes":
            labels = self._labels(values.argmax(axis=1))
            return {"prediction": labels, "confidence": _numbers(_highest_share(values))}
        is_yes = (values > (0 if meaning == "logits" else 0.5)).astype(int)
        shares = 1 / (1 + np.exp(-np.abs(values))) if meaning == "logits" else values
        return {
            "prediction": self._labels(is_yes[:, 0]) if values.shape[1] == 1 else is_yes.tolist(),
            "confidence": _numbers(np.maximum(shares, 1 - shares)),
        }

    def _labels(self, places: NDArray[Any]) -> list[Any]:
        return [self._classes[at] if self._classes else at for at in places.tolist()]


def damaged_metadata(model: Path) -> FedbusError:
    return FedbusError(f"The metadata of {model} is damaged. Export it again.")


def _highest_share(scores: NDArray[Any]) -> NDArray[Any]:
    """Scores are shares if the model ends in a softmax, and otherwise their logarithms."""
    highest = scores.max(axis=1, keepdims=True)
    are_shares = (scores.min(axis=1) >= 0) & (np.abs(scores.sum(axis=1) - 1) < 1e-4)
    with np.errstate(invalid="ignore"):
        total = np.exp(scores - highest).sum(axis=1, keepdims=True)
    return np.asarray(np.where(are_shares[:, None], highest, 1 / total))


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
        raise damaged_metadata(model) from None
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
