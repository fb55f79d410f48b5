"""What a data reader hands to the built-in trainer."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fedbus_core.onnx.plan import Batch


class Examples(Protocol):
    """Examples that can be counted, and fetched by index."""

    def __len__(self) -> int: ...

    def take(self, indices: NDArray[np.intp]) -> Batch:
        """Contiguous arrays as the plan's `ExampleSpec` describes them, unscaled."""


@dataclass(frozen=True)
class Dataset:
    """A device's examples, split into those to train on and those held out for scoring."""

    train: Examples
    held_out: Examples
    skipped_rows: int = 0  # rows with an empty cell
