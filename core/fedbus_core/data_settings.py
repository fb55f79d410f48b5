"""The job file's [data] table."""

from pydantic import Field

from fedbus_core.values import Section


class DataSettings(Section):
    target: str | None = None
    """The CSV column to predict. An .npz file holds the arrays `x` and `y`."""
    features: tuple[str, ...] | None = None
    """The CSV columns that the model reads, in its order."""
    classes: tuple[str, ...] | None = None
    """The labels, in the order of the model's outputs."""
    mean: tuple[float, ...] | None = None
    """Subtracted from each feature. It becomes part of the model."""
    scale: tuple[float, ...] | None = None
    """Divides each feature, after `mean`. It becomes part of the model."""
    holdout: float = Field(default=0.1, ge=0, lt=1)
    """The share that each device keeps for scoring."""
    window: int | None = Field(default=None, ge=1)
    """Rows in one example, for sensor series."""
    stride: int | None = Field(default=None, ge=1)
    """Rows from one window to the next. By default, `window`."""
    max_examples: int | None = Field(default=None, ge=1)
    """Use only this many of the newest examples."""
