"""The plan: what `submit` makes of an ONNX file, so that a device can train it."""

from collections.abc import Mapping
from typing import Literal

from fedbus_core.values import Value
from fedbus_core.weights import Weights


class ExampleSpec(Value):
    """What the graphs take for one example. A data reader must deliver exactly this."""

    shape: tuple[int | None, ...]  # of the input, without the batch; None is a free axis
    dtype: str  # of the input, by numpy's name
    # "class": y is int64 [batch], below `outputs[0]`. "values": y is float32 [batch, *outputs].
    # "input": there is no y, since the model learns to reproduce its input.
    target: Literal["class", "values", "input"]
    outputs: tuple[int, ...]


class Plan(Value):
    example: ExampleSpec

    def inference_file(self, weights: Weights, scores: Mapping[str, float]) -> bytes:
        """The user's ONNX file with these weights. `scores` are the fleet's metrics for them."""
        raise NotImplementedError
