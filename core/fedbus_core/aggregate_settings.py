"""The job file's tables on what travels, how it is combined, and when to stop."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedbus_core.values import Section

Positive = Annotated[float, Field(gt=0)]
Decay = Annotated[float, Field(ge=0, lt=1)]


class CompressionSettings(Section):
    upload: Literal["none", "float16", "int8", "topk"] = "none"
    """How a device sends its update. `"topk"` sends the largest changes as int8, and carries the
    rest over to the device's next update."""
    topk_share: float = Field(default=0.08, gt=0, le=1)
    """The share of the numbers that `"topk"` sends."""
    download: Literal["none", "float16", "int8"] = "none"
    """How a device gets the model to train. One that holds a recent model fetches only the
    difference. Checkpoints and the released model stay exact."""


class AggregateSettings(Section):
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


class PrivacySettings(Section):
    epsilon: float = Field(gt=0, le=1000)
    """Each device's budget for the whole job."""
    delta: float = Field(default=1e-5, ge=1e-15, lt=1)
    """Choose it below one over the number of devices."""
    clip: Positive
    """Every update is scaled down to at most this norm. The noise is in proportion to it."""
    participations: int | None = Field(default=None, ge=1, lt=2**31)
    """The rounds that spend a device's budget. By default, its expected share of the job's."""


class StopSettings(Section):
    metric: str = Field(default="loss", min_length=1)
    """The metric to watch. The job ends with the model that was best by it."""
    goal: Literal["min", "max"] | None = None
    """By default `"min"` if the name has loss, error, mae or mse in it, else `"max"`."""
    target: float | None = None
    """Stop when the metric reaches this."""
    patience: int | None = Field(default=None, ge=1)
    """Stop after this many rounds without a better model."""

    def better(self, value: float, than: float) -> bool:
        lower = any(word in self.metric.lower() for word in ("loss", "error", "mae", "mse"))
        return value < than if (self.goal == "min" if self.goal else lower) else value > than
