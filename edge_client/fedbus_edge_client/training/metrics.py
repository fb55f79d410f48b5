"""The built-in trainer's scores, gathered batch by batch."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbus_core import limits
from fedbus_core.onnx.plan import THRESHOLD, ExampleSpec
from fedbus_core.settings.job import Job
from fedbus_core.task import Scores

RECALLS = limits.METRICS - 8  # leaves room for the other metrics of an update


class Metrics:
    """Adds up the loss, the accuracy or error, and each class's recall over batches."""

    def __init__(self, job: Job, spec: ExampleSpec) -> None:
        self._job, self._spec = job, spec
        self._is_binary = job.model.loss == "binary_cross_entropy" and spec.target == "values"
        classes = 2 if self._is_binary and math.prod(spec.outputs) == 1 else 0
        if spec.target == "class":
            classes = spec.outputs[0]
        self._seen, self._found = np.zeros(classes), np.zeros(classes)
        self._losses: list[NDArray[np.float32]] = []
        self._total = 0.0  # of each example's accuracy, or of its absolute error

    def add(self, losses: NDArray[Any], output: NDArray[Any], y: NDArray[Any] | None) -> None:
        self._losses.append(losses)
        if y is None:
            each = np.abs(output)
        elif self._spec.target == "class":
            each = output.argmax(1) == y
        elif self._is_binary:
            y = y.reshape(output.shape) > 0.5
            each = (output > 0) == y
        else:
            each = np.abs(output - y.reshape(output.shape))
        self._total += float(each.mean(dtype=np.float64)) * len(losses)
        if y is not None and (classes := len(self._seen)):
            self._seen += np.bincount(y.ravel(), minlength=classes)
            self._found += np.bincount(y.ravel(), each.ravel(), classes)

    def scores(self) -> Scores:
        losses = np.concatenate(self._losses)
        count = float(len(losses))
        name = "accuracy" if self._is_binary or self._spec.target == "class" else "mae"
        scores = {"loss": (float(losses.mean(dtype=np.float64)), count)}
        scores[name] = self._total / count, count
        if self._spec.target == "input":
            threshold = np.quantile(losses, self._job.model.anomaly_quantile, method="weibull")
            scores[THRESHOLD] = float(threshold), count
        for index in np.flatnonzero(self._seen[:RECALLS]).tolist():
            seen = float(self._seen[index])
            scores[self._recall_name(index)] = float(self._found[index]) / seen, seen
        return scores

    def _recall_name(self, index: int) -> str:
        classes = self._job.data.classes
        name = f"recall_{classes[index] if classes else index}"
        if len(name) <= limits.METRIC_NAME_LENGTH:
            return name
        ending = f"~{index}"  # keeps apart long names that begin alike
        return name[: limits.METRIC_NAME_LENGTH - len(ending)] + ending
