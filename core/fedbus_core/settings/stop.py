"""The job file's [stop] table."""

from typing import Literal

from pydantic import Field

from fedbus_core.metrics import names
from fedbus_core.values import Section


class StopSettings(Section):
    """When a job ends early, and which of its models it keeps."""

    metric: str = Field(default="loss", min_length=1)
    """The metric to watch. The job ends with the model that was best by it. A device whose
    value is far off is named, and does not decide."""
    goal: Literal["min", "max"] | None = None
    """By default `"min"` for the name of a loss or an error, such as `val_loss`, `rmse`, `mape` or
    `perplexity`, and otherwise `"max"`."""
    target: float | None = None
    """Stop when the metric reaches this, also without the most favourable device."""
    patience: int | None = Field(default=None, ge=1)
    """Stop after this many rounds in which neither the fleet nor its median device improves.
    With `[trees]` it counts trees, of `depth` rounds each."""

    def better(self, value: float, than: float) -> bool:
        is_loss = names.more_is_better(self.metric) is False
        return value < than if (self.goal == "min" if self.goal else is_loss) else value > than
