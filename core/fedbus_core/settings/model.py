"""The job file's [model] table."""

from typing import Any, Literal

from pydantic import Field, model_validator

from fedbus_core.values import Positive, Section

Loss = Literal["cross_entropy", "binary_cross_entropy", "mse", "mae"]


class ModelSettings(Section):
    """The model that a job starts from, and what it learns."""

    file: str
    """An ONNX file, or initial weights (.npz, .safetensors) for your own trainer."""
    loss: Loss = "cross_entropy"
    """What the built-in trainer minimises. For an autoencoder the default is `"mse"`."""
    autoencoder: bool = False
    """The input is the target, so the data needs no labels."""
    anomaly_quantile: float = Field(default=0.99, gt=0, le=1)
    """The share of held-out examples that an autoencoder's anomaly threshold lets pass."""
    class_weights: tuple[Positive, ...] | dict[str, Positive] | None = None
    """How much each class counts in training: a list in the order of the classes, or a table such
    as `{ fault = 20 }`, where a class that is left out counts 1."""
    freeze: tuple[str, ...] = ()
    """Tensors of an ONNX file that stay as they are, as patterns such as `"features.*"`."""
    statistics: tuple[str, ...] = ()
    """Tensors of your own trainer that are only averaged, such as a running variance, as patterns
    such as `"*.sigma"`. Those of BatchNorm in PyTorch, Keras, Flax and Haiku are known by name."""

    @property
    def is_onnx(self) -> bool:
        return self.file.lower().endswith(".onnx")

    @model_validator(mode="before")
    @classmethod
    def _default_loss(cls, table: Any) -> Any:
        is_autoencoder = isinstance(table, dict) and table.get("autoencoder") is True
        return {"loss": "mse", **table} if is_autoencoder else table
