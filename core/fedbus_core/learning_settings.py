"""The job file's [model] and [train] tables."""

from typing import Literal

from pydantic import Field, JsonValue

from fedbus_core.values import Section

Loss = Literal["cross_entropy", "binary_cross_entropy", "mse", "mae"]


class ModelSettings(Section):
    file: str
    """An ONNX file, or initial weights (.npz, .safetensors) for your own trainer."""
    loss: Loss = "cross_entropy"
    """What the built-in trainer minimises."""


class TrainSettings(Section):
    epochs: int = Field(default=1, ge=1)
    """Passes over a device's data in each round."""
    batch_size: int = Field(default=10, ge=1)
    """Examples in each step."""
    learning_rate: float = Field(default=0.1, gt=0)
    """The size of a step."""
    extra: dict[str, JsonValue] = {}
    """Further keys for your own trainer, which finds them in `task.config`."""
