"""The job file's [aggregate] table."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedbus_core.values import Positive, Section

Decay = Annotated[float, Field(ge=0, lt=1)]


class AggregateSettings(Section):
    """How servers combine the updates and apply them."""

    method: Literal["mean", "median"] = "mean"
    """`"median"` withstands hostile devices: all weigh the same, updates are clipped, and the
    model moves by the geometric median of nine groups' means."""
    clip: Literal["auto"] | Positive | None = None
    """Scales down an update past this norm. `"auto"`, the default for `"median"`, is the median
    norm of the previous round."""
    optimizer: Literal["avg", "momentum", "adam", "yogi"] = "avg"
    """How the servers apply the combined update."""
    learning_rate: Positive | None = None
    """The servers' step: by default 1, or 0.01 for `"adam"` and `"yogi"`."""
    momentum: Decay | None = None
    """By default 0.7 for `"momentum"`, and 0.9 for `"adam"` and `"yogi"`."""
    beta2: Decay = 0.99
    """The decay of the second moment, for `"adam"` and `"yogi"`."""
    tau: Positive = 0.001
    """Added to the root of the second moment, for `"adam"` and `"yogi"`."""

    @model_validator(mode="after")
    def _momentum_needs_an_optimiser(self) -> Self:
        if self.momentum and self.optimizer == "avg":
            raise ValueError('momentum has no effect with optimizer = "avg"; use "momentum"')
        return self
