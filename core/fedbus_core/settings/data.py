"""The job file's [data] table."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from fedbus_core.errors import FedbusError
from fedbus_core.values import Section

Name = Annotated[str, Field(min_length=1)]
# Labels are often numbers, and `classes = [1, 2, 3]` can mean only one thing.
Label = Annotated[Name, BeforeValidator(lambda label: str(label) if type(label) is int else label)]


class DataSettings(Section):
    """How each device turns its files into examples."""

    target: Name | None = None
    """The CSV column to predict. An .npz file holds the arrays `x` and `y`."""
    features: Annotated[tuple[Name, ...], Field(min_length=1)] | None = None
    """The CSV columns that the model reads, in its order. `fedbus run` fills it in from the data.
    """
    classes: Annotated[tuple[Label, ...], Field(min_length=2)] | None = None
    """The labels, in the order of the model's outputs. Labels that count from 0 need no list.
    `fedbus run` fills it in from CSV data."""
    mean: tuple[float, ...] | None = None
    """Subtracted from each feature. It becomes part of the model."""
    scale: tuple[Annotated[float, Field(gt=0)], ...] | None = None
    """Divides each feature, after `mean`. It becomes part of the model."""
    holdout: float = Field(default=0.1, ge=0, lt=1)
    """The share that each device keeps for scoring."""
    window: int | None = Field(default=None, ge=1, lt=2**31)
    """Rows in one example, for sensor series."""
    stride: int | None = Field(default=None, ge=1, lt=2**31)
    """Rows from one window to the next. By default, `window`."""
    max_examples: int | None = Field(default=None, ge=1)
    """Use only this many of the newest examples."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, for CSV files whose own numbers leave it open, as `1,234` does."""

    @model_validator(mode="after")
    def _agree(self) -> Self:
        for key, names in ("features", self.features), ("classes", self.classes):
            if twice := [name for name, count in Counter(names or ()).items() if count > 1]:
                raise ValueError(f"{key} lists {twice[0]!r} twice. Remove one")
        if self.target in (self.features or ()):
            raise ValueError(f"the target {self.target!r} is among the features. Remove it there")
        if self.stride and not self.window:
            raise ValueError("stride needs a window. Add window, or remove stride")
        for key, numbers in ("mean", self.mean), ("scale", self.scale):
            if numbers is not None and self.features and len(numbers) != len(self.features):
                raise ValueError(
                    f"{key} has {len(numbers)} numbers for {len(self.features)} features. "
                    "Give one for each"
                )
        if self.mean is not None and self.scale is not None and len(self.mean) != len(self.scale):
            raise ValueError("mean and scale differ in length. Give one of each for each feature")
        return self

    def check_order(
        self, key: Literal["features", "classes"], trained: Sequence[str], model: str
    ) -> None:
        """A trained model's weights and scaling go by place, not by name."""
        names = getattr(self, key)
        if names and list(names) != list(trained) and set(names) == set(trained):
            raise FedbusError(
                f"{model} was trained with its {key} in another order. "
                f"Write this under [data]: {key} = {json.dumps(trained, ensure_ascii=False)}"
            )
