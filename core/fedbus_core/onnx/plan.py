"""The plan: what `submit` makes of an ONNX file, so that a device can train it.

The training and the scoring graph take the manifest's tensors as inputs, under their own names,
beside the inputs named here.
"""

from collections.abc import Mapping
from itertools import starmap
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fedbus_core.onnx.protobuf import check_self_contained, metadata_entry
from fedbus_core.tensors.weights import Weights
from fedbus_core.values import Count, Value

X, Y = "fedbus/x", "fedbus/y"  # the model's first input, and the target of its first loss
ARRAY = "fedbus/array/"  # before the name of any other input or target
GAIN = "fedbus/gain"  # training: a scalar that multiplies every gradient, at no cost
NOISE = "fedbus/noise"  # training: float32 [dropouts, NOISE_LENGTH], uniform in [0, 1)
NOISE_LENGTH = 8191  # a prime, so that a mask that repeats lines up with no axis
LOSS = "fedbus/loss"  # training: of the batch. Scoring: of each example
OUTPUT = "fedbus/output"  # scoring: logits, predicted values, or an autoencoder's errors
MEAN = "fedbus/mean/"  # scoring, before a name of `Plan.means`: that metric of the batch
UPDATE = "fedbus/update/"  # training, before a tensor's name: its gradient, or a statistic's next
THRESHOLD = "anomaly_threshold"  # a score, and a key in the inference file's metadata

# Examples, a row for each, by the graphs' names: X, Y if there is one, and each `ArraySpec.key`.
Batch = dict[str, NDArray[Any]]


class ArraySpec(Value):
    """A part of an example beside x and y: another input, or the target of another output."""

    name: str  # of that input or output, and of its array in a device's file
    shape: tuple[int | None, ...]  # without the batch; None is a free axis
    dtype: str  # by numpy's name
    classes: Count = 0  # if not 0, each example has one whole number from 0, below this

    @property
    def key(self) -> str:
        return ARRAY + self.name


class ExampleSpec(Value):
    """What the graphs take for one example. A data reader must deliver exactly this."""

    shape: tuple[int | None, ...]  # of x, without the batch; None is a free axis
    dtype: str  # of x, by numpy's name
    # "class": y is int64 [batch], below `outputs[0]`. "values": y is float32 [batch, *outputs].
    # "input": there is no y, since the model learns to reproduce its input.
    target: Literal["class", "values", "input"]
    outputs: tuple[int, ...]
    # The names that x and y may have in a device's file. The first that the file holds counts.
    x_names: tuple[str, ...] = ("x",)
    y_names: tuple[str, ...] = ("y",)
    others: tuple[ArraySpec, ...] = ()


class Frozen(Value):
    """A tensor that no round changes."""

    name: str
    shape: tuple[Count, ...]
    dtype: str
    data: bytes


class Template(Value):
    """An ONNX file with the bytes of some tensors cut out."""

    data: bytes
    holes: tuple[tuple[Count, str], ...]  # offset into `data`, and the tensor that belongs there

    def fill(self, tensors: Weights, ending: bytes = b"") -> bytes:
        data, start, parts = memoryview(self.data), 0, []
        for offset, name in self.holes:
            parts += [data[start:offset], np.ascontiguousarray(tensors[name]).data]
            start = offset
        return b"".join([*parts, data[start:], ending])


class Plan(Value):
    """The three graphs of a model: for a step of training, for scoring, and for use."""

    example: ExampleSpec
    training: Template
    scoring: Template
    inference: Template
    frozen: tuple[Frozen, ...] = ()
    dropouts: Count = 0  # rows of NOISE
    means: tuple[str, ...] = ()  # the metrics of the outputs beside the main one

    @property
    def has_named_arrays(self) -> bool:
        return bool(self.example.others or self.means)

    def frozen_weights(self) -> Weights:
        return {t.name: np.frombuffer(t.data, t.dtype).reshape(t.shape) for t in self.frozen}

    def inference_file(
        self,
        weights: Weights,
        scores: Mapping[str, float],
        metadata: Mapping[str, str] | None = None,
    ) -> bytes:
        """The user's ONNX file with these weights. `scores` are the fleet's metrics for them."""
        entries = {THRESHOLD: repr(float(scores[THRESHOLD]))} if THRESHOLD in scores else {}
        ending = b"".join(starmap(metadata_entry, (entries | dict(metadata or {})).items()))
        model = self.inference.fill(self.frozen_weights() | weights, ending)
        check_self_contained(model)
        return model
