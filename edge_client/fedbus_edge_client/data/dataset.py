"""What a data reader hands to the built-in trainer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fedbus_core.errors import DeviceError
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
    skipped: Mapping[str, int] = field(default_factory=dict)  # rows, by kind
    passed_over: Sequence[str] = ()  # for each file that is not used, a sentence that says why

    @property
    def skipped_rows(self) -> int:
        return sum(self.skipped.values())

    def check_trainable(self, path: Path | None) -> None:
        """A short file may have only held-out examples so far."""
        if not len(self.train):
            raise DeviceError("no_data", f"{path} holds no example to train on yet.")

    def notes(self) -> list[str]:
        """What was left out, for the owner of the data. The text may quote it."""
        count = self.skipped_rows
        rows = f"Skipped {count:,} row{'s' * (count != 1)} ({by_kind(self.skipped)})."
        return [rows, *self.passed_over] if count else list(self.passed_over)


def data_path(given: Path | str | None) -> Path:
    """The agent's --data, for work that cannot do without it."""
    if given is None:
        raise DeviceError("no_data", "This device has no data. Start its agent with --data PATH.")
    return Path(given)


def by_kind(skipped: Mapping[str, int]) -> str:
    return ", ".join(f"{kind}: {count:,}" for kind, count in sorted(skipped.items()))
