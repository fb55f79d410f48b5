"""The job file's [train] table."""

from typing import Any, Literal

from pydantic import Field, JsonValue, model_validator

from fedbus_core.errors import FedbusError
from fedbus_core.values import Section


class TrainSettings(Section):
    """How a device trains in each round."""

    epochs: int = Field(default=1, ge=1)
    """Passes over a device's data in each round."""
    batch_size: int = Field(default=10, ge=1)
    """Examples in each step."""
    learning_rate: float = Field(default=0.1, gt=0)
    """The size of a step. With Adam the default is 0.001."""
    decay: float = Field(default=1, gt=0, le=1)
    """Multiplies the learning rate from each round to the next."""
    decay_rounds: int | None = Field(default=None, ge=1)
    """The learning rate stays as it is from this round on, so that a long job goes on learning."""
    optimizer: Literal["sgd", "adam"] = "sgd"
    """The device's optimiser. Its state starts afresh in each round."""
    momentum: float = Field(default=0, ge=0, lt=1)
    """For SGD."""
    weight_decay: float = Field(default=0, ge=0)
    """Adds this times the weights to the gradient."""
    proximal: float = Field(default=0, ge=0)
    """FedProx's mu: pulls a device toward the global model, for fleets whose data differs a lot."""
    extra: dict[str, JsonValue] = Field(default={})
    """Further keys for your own trainer, which finds them in `task.config`. None may have the
    name of a key of `[train]`."""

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

    def check_extra(self) -> None:
        """For a job that is being submitted. One that is stored must still open, and go on."""
        if shadowing := sorted(self.extra.keys() & type(self).model_fields.keys() - {"extra"}):
            raise FedbusError(
                f"{shadowing[0]} under [train.extra] would override the setting of that name. "
                "Move it under [train], or give it another name."
            )

    def config(self, round: int = 1) -> dict[str, Any]:
        """What a trainer finds in `task.config`."""
        rate = self.learning_rate * self.decay ** (min(round, self.decay_rounds or round) - 1)
        keys = self.model_dump(exclude={"extra", "decay_rounds"})
        return keys | {"learning_rate": rate} | self.extra
