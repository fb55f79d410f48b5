"""A candidate's scores beside a release's, as a device reports them."""

from typing import Annotated, NamedTuple

from pydantic import Field

from fedbus_core.blob import Digest
from fedbus_core.values import MetricName, Value

MOST_CLASSES = 200  # the rarest on a device, so that the message stays small
MOST_COMPARISONS = 16  # from one device: the main metric, and further outputs or targets
Number = Annotated[float, Field(ge=-1e30, le=1e30)]
Size = Annotated[float, Field(ge=0, le=1e30)]


class ClassCounts(NamedTuple):
    """One class's examples, and how often each model got it right and predicted it."""

    examples: Size
    right_before: Size
    right_after: Size
    predicted_before: Size
    predicted_after: Size


class Comparison(Value):
    """One device's, or one test file's. `before` is the release, and `after` the candidate."""

    release: Digest  # of its weights
    metric: MetricName
    examples: Size  # 0 if they are not known
    before: Number
    after: Number
    variance: Size  # of one example's difference between the two
    classes: Annotated[dict[MetricName, ClassCounts], Field(max_length=MOST_CLASSES)] = Field(
        default_factory=dict
    )
