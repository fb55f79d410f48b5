"""Notes in a run's model how its one file was dealt out, so that the deal can be repeated.

Each device picks its held-out examples from its own part, so only the same parts give them again.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from fedbus.runner.partition.devices import Parts, deal, reading
from fedbus_core.errors import DeviceError, FedbusError
from fedbus_core.onnx.usage import SPLIT
from fedbus_core.settings.data import DataSettings
from fedbus_core.values import Value
from fedbus_edge_client.data.dataset import Dataset, by_kind
from fedbus_edge_client.data.source import DataSource
from fedbus_edge_client.exported_model import ExportedModel, damaged_metadata


class SplitRecord(Value):
    """The options of a run that divided one file, and the digest of the parts."""

    split: str
    devices: int | None
    seed: int
    digest: str

    @classmethod
    def of(cls, model: ExportedModel) -> Self | None:
        """None unless `fedbus run` divided one file to train the model."""
        if SPLIT not in model.metadata:
            return None
        try:
            return cls.model_validate_json(model.metadata[SPLIT])
        except ValueError:
            raise damaged_metadata(model.path) from None

    def repeat(self, data: Path, settings: DataSettings, scratch: Path) -> Parts | None:
        """The run's parts, written into `scratch`. None if `data` does not give the same."""
        with reading(data), suppress(FedbusError):
            if data.is_file():
                parts = deal(data, settings, self.split, self.devices, self.seed, scratch)
                return parts if digest_of(scratch) == self.digest else None
        return None


def load_parts(sources: Iterable[DataSource]) -> tuple[list[Dataset], list[str]]:
    """The devices' datasets, and notes on all of them. One that failed in the run fails here."""
    datasets, failures = [], Counter[str]()
    for source in sources:
        try:
            datasets.append(source.load())
        except DeviceError as error:
            failures[error.kind] += 1
    skipped = sum((Counter(own.skipped) for own in datasets), Counter[str]())
    notes = replace(datasets[0], skipped=skipped, passed_over=()).notes() if datasets else []
    if failures:
        notes.append(f"Some devices of the run could not use their part ({by_kind(failures)}).")
    return datasets, notes


def digest_of(folder: Path) -> str:
    """Of the contents of all files in the folder and below it."""
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
