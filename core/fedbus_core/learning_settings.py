"""The job file's [model] and [train] tables."""

from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, model_validator

from fedbus_core.values import Section

Loss = Literal["cross_entropy", "binary_cross_entropy", "mse", "mae"]
ClassWeight = Annotated[float, Field(gt=0)]


class ModelSettings(Section):
    file: str
    """An ONNX file, or initial weights (.npz, .safetensors) for your own trainer."""
    loss: Loss = "cross_entropy"
    """What the built-in trainer minimises. For an autoencoder the default is `"mse"`."""
    autoencoder: bool = False
    """The input is the target, so the data needs no labels."""
    anomaly_quantile: float = Field(default=0.99, gt=0, le=1)
    """The share of held-out examples that an autoencoder's anomaly threshold lets pass."""
    class_weights: tuple[ClassWeight, ...] | dict[str, ClassWeight] | None = None
    """How much each class counts in training: a list in the order of the classes, or a table such
    as `{ fault = 20 }`, where a class that is left out counts 1."""
    freeze: tuple[str, ...] = ()
    """Tensors of an ONNX file that stay as they are, as patterns such as `"features.*"`."""

    @model_validator(mode="before")
    @classmethod
    def _default_loss(cls, table: Any) -> Any:
        is_autoencoder = isinstance(table, dict) and table.get("autoencoder") is True
        return {"loss": "mse", **table} if is_autoencoder else table


class TrainSettings(Section):
    epochs: int = Field(default=1, ge=1)
    """Passes over a device's data in each round."""
    batch_size: int = Field(default=10, ge=1)
    """Examples in each step."""
    learning_rate: float = Field(default=0.1, gt=0)
    """The size of a step. With Adam the default is 0.001."""
    decay: float = Field(default=1, gt=0, le=1)
    """Multiplies the learning rate from each round to the next."""
    optimizer: Literal["sgd", "adam"] = "sgd"
    """The device's optimiser. Its state starts afresh in each round."""
    momentum: float = Field(default=0, ge=0, lt=1)
    """For SGD."""
    weight_decay: float = Field(default=0, ge=0)
    """Adds this times the weights to the gradient."""
    proximal: float = Field(default=0, ge=0)
    """FedProx's mu: pulls a device toward the global model, for fleets whose data differs a lot."""
    extra: dict[str, JsonValue] = Field(default={})
    """Further keys for your own trainer, which finds them in `task.config`."""

    @model_validator(mode="before")
    @classmethod
    def _default_learning_rate(cls, table: Any) -> Any:
        is_adam = isinstance(table, dict) and table.get("optimizer") == "adam"
        return {"learning_rate": 0.001, **table} if is_adam else table

    @model_validator(mode="after")
    def _momentum_is_for_sgd(self) -> "TrainSettings":
        if self.momentum and self.optimizer != "sgd":
            raise ValueError('momentum is for optimizer = "sgd"; Adam has its own, so remove it')
        return self

    def config(self, round: int = 1) -> dict[str, Any]:
        """What a trainer finds in `task.config`."""
        rate = self.learning_rate * self.decay ** (round - 1)
        return self.model_dump(exclude={"extra"}) | {"learning_rate": rate} | self.extra
