"""What comes of scoring a model on some examples."""

from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from fedbus_core import limits
from fedbus_core.metrics.tally import Tally
from fedbus_core.settings.job import Job

# Name to (value, weight). The fleet's figure is the weighted mean of its devices' values.
Scores = dict[str, tuple[float, float]]
BY_EXAMPLES = -1.0  # as a weight: the number of examples that the device trains on
LARGEST_METRIC = 1e30


@dataclass(frozen=True, slots=True)
class Scored:
    """A model's scores on held-out examples. The arrays, in the examples' order, never travel."""

    scores: Scores = field(default_factory=dict)
    examples: int | None = 0  # None where the user's `evaluate` does not let it be known
    tally: Tally | None = None
    # 0 or 1 for a class, the mean absolute error for values, and an autoencoder's anomaly score.
    errors: NDArray[Any] | None = None
    truth: NDArray[Any] | None = None  # each example's class
    predicted: NDArray[Any] | None = None

    def metrics(self, job: Job, prefix: str = "") -> dict[str, float]:
        """All that follows from these examples alone, as far as a line of history can hold it."""
        recalls = self.tally.recalls(job) if self.tally else {}
        metrics = {name: float(value) for name, (value, _) in (self.scores | recalls).items()}
        metrics |= self.tally.metrics(job) if self.tally else {}
        return {
            prefix + name: value
            for name, value in metrics.items()
            if len(prefix + name) <= limits.METRIC_NAME_LENGTH and abs(value) <= LARGEST_METRIC
        }
