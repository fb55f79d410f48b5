"""The job file's [model] table."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, model_validator

from fedbus_core.metrics.names import of_class
from fedbus_core.values import DEFAULT_MODEL, ModelName, Positive, Section

Loss = Literal["cross_entropy", "binary_cross_entropy", "mse", "mae"]
OutputLoss = Literal[Loss, "penalty"]


class ModelSettings(Section):
    """The model that a job starts from, and what it learns."""

    file: str
    """An ONNX file, or initial weights (.npz, .safetensors) for your own trainer."""
    name: ModelName = DEFAULT_MODEL
    """A device keeps the released model as NAME.onnx or NAME.npz. A job replaces only the model of
    its own name."""
    loss: Loss = "cross_entropy"
    """What the built-in trainer minimises. For an autoencoder the default is `"mse"`."""
    output: str | None = None
    """The output that `loss` judges. By default, the first that is no hidden layer of another."""
    losses: dict[str, OutputLoss] = Field(default_factory=dict)
    """In place of `loss` and `output`, a loss for each of several outputs, such as
    `{ state = "cross_entropy", life = "mse" }`. The first is the main one. `"penalty"` is for an
    output that is a loss itself."""
    loss_weights: dict[str, Positive] = Field(default_factory=dict)
    """How much each of `losses` counts, such as `{ life = 0.1 }`. One that is left out counts 1."""
    autoencoder: bool = False
    """The input is the target, so the data needs no labels."""
    anomaly_quantile: float = Field(default=0.99, gt=0, le=1)
    """The share of held-out examples that an autoencoder's anomaly threshold lets pass."""
    class_weights: tuple[Positive, ...] | dict[str, Positive] | None = None
    """How much each class counts in training: a list in the order of the classes, or a table such
    as `{ fault = 20 }`, where a class that is left out counts 1."""
    target_scale: tuple[Positive, ...] | None = None
    """Divides each target's error in the loss, so that one of large numbers does not drown the
    others. `fedbus init` takes it from the sample."""
    axis_sizes: dict[str, Annotated[int, Field(ge=1, lt=2**31)]] = Field(default_factory=dict)
    """Sizes for free axes of an ONNX file's inputs, by name, such as `{ sequence_length = 32 }`.
    Convolutions need fixed axes, and so does an output with a loss."""
    freeze: tuple[str, ...] = ()
    """Tensors of an ONNX file that stay as they are, as patterns such as `"features.*"`."""
    statistics: tuple[str, ...] = ()
    """Tensors of your own trainer that are only averaged, such as a running variance, as patterns
    such as `"*.sigma"`. Those of BatchNorm in PyTorch, Keras, Flax and Haiku are known by name."""

    @property
    def is_onnx(self) -> bool:
        return self.file.lower().endswith(".onnx")

    def weights_by_label(self, classes: Sequence[str] | None) -> dict[str, float]:
        """The class weights in either form as one table, which may leave classes out."""
        weights = self.class_weights or {}
        if isinstance(weights, dict):
            return weights
        return {of_class("", classes, index): weight for index, weight in enumerate(weights)}

    @model_validator(mode="before")
    @classmethod
    def _default_loss(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        if isinstance(losses := table.get("losses"), dict) and losses:
            if (main := next(iter(losses.values()))) == "penalty":
                raise ValueError('the first of losses needs a target. Put "penalty" after it')
            return {"loss": main, **table} if main in get_args(Loss) else table
        return {"loss": "mse", **table} if table.get("autoencoder") is True else table

    @model_validator(mode="after")
    def _losses_agree(self) -> Self:
        if self.losses and (self.output or self.loss != next(iter(self.losses.values()))):
            raise ValueError("losses takes the place of loss and output. Remove those")
        if unknown := sorted(self.loss_weights.keys() - self.losses.keys()):
            raise ValueError(f"loss_weights names {unknown[0]!r}, which is not in losses. Add it")
        return self
