"""What a data reader hands to the built-in trainer."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray


class Examples(Protocol):
    def __len__(self) -> int: ...

    def take(self, indices: NDArray[np.intp]) -> tuple[NDArray[Any], NDArray[Any] | None]:
        """Contiguous `x` and `y` as the plan's `ExampleSpec` describes them, unscaled."""


@dataclass(frozen=True)
class Dataset:
    train: Examples
    held_out: Examples
    skipped_rows: int = 0  # rows with an empty cell
