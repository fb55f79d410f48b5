"""Base classes for what crosses a boundary: what users write, and what travels or is stored."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from fedbus_core import limits

Id = Annotated[str, Field(pattern=f"^{limits.ID_PATTERN}$")]
# It becomes the name of a file on devices, so it has no dot.
MODEL_NAME_PATTERN = "^[A-Za-z0-9][A-Za-z0-9_-]{0,31}$"
ModelName = Annotated[str, Field(pattern=MODEL_NAME_PATTERN)]
DEFAULT_MODEL = "model"
Count = Annotated[int, Field(ge=0, lt=2**63)]
Amount = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]


class Value(BaseModel):
    """Ignores unknown fields, since a fleet takes weeks to upgrade."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


class Section(Value):
    """A table of the job file. The docstring under each field is its line in the reference."""


MetricName = Annotated[str, Field(min_length=1, max_length=limits.METRIC_NAME_LENGTH)]
MetricValues = dict[MetricName, float]
