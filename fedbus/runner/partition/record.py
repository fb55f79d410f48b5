"""Notes in a run's model how its one file was dealt out, so that the deal can be repeated.

Each device picks its held-out examples from its own part, so only the same parts give them again.
"""

import hashlib
from contextlib import suppress
from pathlib import Path

from fedbus.runner.partition.devices import Parts, deal, reading
from fedbus_core.errors import FedbusError
from fedbus_core.settings.data import DataSettings
from fedbus_core.values import Value


class SplitRecord(Value):
    """The options of a run that divided one file, and the digest of the parts."""

    split: str
    devices: int | None
    seed: int
    digest: str

    def repeat(self, data: Path, settings: DataSettings, scratch: Path) -> Parts | None:
        """The run's parts, written into `scratch`. None if `data` does not give the same."""
        with reading(data), suppress(FedbusError):
            if data.is_file():
                parts = deal(data, settings, self.split, self.devices, self.seed, scratch)
                return parts if digest_of(scratch) == self.digest else None
        return None


def digest_of(folder: Path) -> str:
    """Of the contents of all files in the folder and below it."""
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
