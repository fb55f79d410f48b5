"""From a model's outputs to its scores, for the built-in trainer and for `fedbus.score`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedbus_core.errors import DeviceError
from fedbus_core.metrics.names import is_tallied
from fedbus_core.metrics.scored import Scored
from fedbus_core.metrics.tally import Tally
from fedbus_core.onnx.plan import THRESHOLD, ExampleSpec
from fedbus_core.settings.model import ModelSettings

Array = NDArray[Any]


class Metrics(ABC):
    """Gathers a few numbers for each example, batch by batch, so that no outputs pile up."""

    def __init__(self) -> None:
        self._batches: dict[str, list[Array]] = {}

    @abstractmethod
    def add(self, losses: Array, outputs: Array, y: Array | None) -> None:
        """`outputs` has a row for each example."""

    @abstractmethod
    def scored(self) -> Scored: ...

    def _keep(self, **arrays: Array) -> None:
        for name, array in arrays.items():
            self._batches.setdefault(name, []).append(array)

    def _all(self, name: str) -> Array:
        return np.concatenate(self._batches[name])

    def _scored(self, errors: Array, tally: Tally | None, **means: float) -> Scored:
        loss = float(self._all("losses").mean(dtype=np.float64))
        check_finite(loss)
        count = len(errors)
        scores = {name: (float(v), float(count)) for name, v in {"loss": loss, **means}.items()}
        return Scored(scores, count, tally, errors)


class ClassMetrics(Metrics):
    """For a logit for each class, or one logit for the second of two."""

    def add(self, losses: Array, outputs: Array, y: Array | None) -> None:
        assert y is not None
        if outputs.shape[1] == 1:
            outputs, y = np.c_[np.zeros_like(outputs), outputs], y.ravel() > 0.5
        self._classes = outputs.shape[1]
        self._keep(losses=losses, truth=y.astype(np.intp), predicted=outputs.argmax(1))
        if self._classes == 2:
            self._keep(odds=outputs[:, 1].astype(np.float64) - outputs[:, 0])

    def scored(self) -> Scored:
        truth, predicted = self._all("truth"), self._all("predicted")
        odds = self._all("odds") if self._classes == 2 else None
        tally = Tally.of_classes(truth, predicted, self._classes, odds)
        errors = (truth != predicted).astype(np.float32)
        scored = self._scored(errors, tally, accuracy=np.mean(truth == predicted))
        return replace(scored, truth=truth, losses=self._all("losses"))


class LabelMetrics(Metrics):
    """For a logit for each of several labels. An example's error is its share of wrong labels."""

    def add(self, losses: Array, outputs: Array, y: Array | None) -> None:
        assert y is not None
        self._keep(
            losses=losses, errors=((outputs > 0) != (y.reshape(outputs.shape) > 0.5)).mean(1)
        )

    def scored(self) -> Scored:
        errors = self._all("errors")
        return self._scored(errors, None, accuracy=1 - errors.mean())


class ValueMetrics(Metrics):
    """For predicted numbers."""

    _squares: Any = 0.0

    def add(self, losses: Array, outputs: Array, y: Array | None) -> None:
        assert y is not None
        errors = outputs.astype(np.float64) - y.reshape(outputs.shape)
        self._squares += np.square(errors).sum(0)
        self._keep(losses=losses, errors=np.abs(errors).mean(1))

    def scored(self) -> Scored:
        errors = self._all("errors")
        return self._scored(errors, Tally.of_values(len(errors), self._squares), mae=errors.mean())


class AutoencoderMetrics(Metrics):
    """For an autoencoder, whose outputs are its errors and whose loss is the anomaly score."""

    def __init__(self, quantile: float) -> None:
        super().__init__()
        self._quantile = quantile
        self._squares: Any = 0.0

    def add(self, losses: Array, outputs: Array, y: Array | None) -> None:
        self._squares += np.square(outputs, dtype=np.float64).sum(0)
        self._keep(losses=losses, absolute=np.abs(outputs).mean(1, np.float64))

    def scored(self) -> Scored:
        losses = self._all("losses")
        threshold = np.quantile(losses, self._quantile, method="weibull")
        scored = self._scored(
            losses, None, mae=self._all("absolute").mean(), **{THRESHOLD: threshold}
        )
        return replace(scored, squares=self._squares / len(losses))


def has_diverged(scored: Scored) -> bool:
    """Whether its loss is NaN or infinite. A user's `evaluate` need not give a loss."""
    return "loss" in scored.scores and not math.isfinite(scored.scores["loss"][0])


def check_finite(loss: float) -> None:
    if not np.isfinite(loss):
        raise DeviceError(
            "diverged",
            "The loss is not finite. Lower [train] learning_rate, or set [data] mean and scale.",
        )


def metrics_for(model: ModelSettings, spec: ExampleSpec) -> Metrics:
    if spec.target == "input":
        return AutoencoderMetrics(model.anomaly_quantile)
    if spec.target == "values" and model.loss != "binary_cross_entropy":
        return ValueMetrics()
    several = spec.target == "values" and np.prod(spec.outputs) > 1
    return LabelMetrics() if several else ClassMetrics()


def score(
    y: ArrayLike,
    *,
    logits: ArrayLike | None = None,
    probabilities: ArrayLike | None = None,
    values: ArrayLike | None = None,
    extra: Mapping[str, float] | None = None,
) -> Scored:
    """What `evaluate` returns to get all of the built-in trainer's metrics, pooled over the fleet.

    Give the model's outputs for the held-out examples in one of three forms. `logits` and
    `probabilities` have a column for each class, or one number for the second of two, and `y` then
    holds the classes' numbers. `values` are predictions of `y`. `extra` are means of your own.
    """
    given = [form for form in (logits, probabilities, values) if form is not None]
    if len(given) != 1:
        raise _misuse("Give it one of logits=, probabilities= and values=.")
    if taken := [name for name in extra or () if is_tallied(str(name))]:
        raise _misuse(f"It works out {taken[0]} itself. Give yours in `extra` another name.")
    y, outputs = np.asarray(y).copy(), np.asarray(given[0]).astype(np.float64)
    if not y.ndim or y.shape[:1] != outputs.shape[:1]:
        raise _misuse(f"`y` has the shape {y.shape}, and the outputs {outputs.shape}.")
    if not len(y):
        return Scored()
    outputs = outputs.reshape(len(y), -1)
    outputs = outputs if probabilities is None else _logits(outputs)
    score_outputs = _score_classes if values is None else _score_values

    def score_part(part: slice) -> Scored:
        with np.errstate(all="ignore"):
            return score_outputs(y[part], outputs[part])

    scored = score_part(slice(None))
    own = {name: (value, float(len(y))) for name, value in (extra or {}).items()}
    return replace(scored, scores=scored.scores | own, part=score_part)


def _score_values(y: Array, values: Array) -> Scored:
    if y.size != values.size:
        raise _misuse(f"`y` has {y.size} numbers, and `values` has {values.size}.")
    metrics = ValueMetrics()
    metrics.add(np.square(values - y.reshape(values.shape)).mean(1), values, y)
    return metrics.scored()


def _score_classes(y: Array, logits: Array) -> Scored:
    if logits.shape[1] == 1:
        logits = np.c_[np.zeros_like(logits), logits]
    if y.size != len(y) or not np.isin(y, np.arange(logits.shape[1])).all():
        raise _misuse(f"`y` must hold a class from 0 to {logits.shape[1] - 1} for each example.")
    y, metrics = y.ravel().astype(np.intp), ClassMetrics()
    metrics.add(np.logaddexp.reduce(logits, 1) - logits[np.arange(len(y)), y], logits, y)
    return metrics.scored()


def _logits(probabilities: Array) -> Array:
    if (probabilities < 0).any() or (probabilities > 1).any():
        raise _misuse("Probabilities lie from 0 to 1. Give other scores as logits=.")
    if probabilities.shape[1] == 1:
        probabilities = np.c_[1 - probabilities, probabilities]
    logits: Array = np.log(np.maximum(probabilities, np.finfo(np.float64).tiny))
    return logits


def _misuse(cause: str) -> DeviceError:
    return DeviceError("wrong_metrics", f"`fedbus.score` cannot score this. {cause}")
