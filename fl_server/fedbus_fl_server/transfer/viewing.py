"""What a viewer may read: jobs, with their history, scores, statistics and settings.

A viewer gets no model. Nor does it get a brief, whose graph may hold frozen weights. So a server
answers only for blobs that it knows to be of another kind, and reads the settings out of a brief.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from fedbus_core.blob import Blob, Buffer, digest
from fedbus_core.brief import Brief
from fedbus_core.consensus.record import Record
from fedbus_core.job_state import STATS, JobState
from fedbus_core.metrics.breakdown import SECTION as SCORES

# So that a job's settings fit in one message.
MOST_SETTINGS = 200
LONGEST_VALUE = 100  # letters


@dataclass
class Viewable:
    """The names that a viewer may pull, and the digests of briefs whose settings it may ask for."""

    names: set[str] = field(default_factory=set)
    briefs: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, records: Iterable[Record | None]) -> "Viewable":
        viewable = cls()
        for record in filter(None, records):
            viewable.add_blobs(record.archive, *(run.state for run in record.runs))
            for job in record.jobs:
                viewable.add_job(job)
        return viewable

    def add_job(self, job: JobState) -> None:
        findings = job.weights if job.kind == STATS else None  # such a job has no model
        self.add_blobs(job.history, job.previous, job.sections.get(SCORES), findings)
        self.names.add(job.history_name)
        self.briefs.add(job.brief.digest)

    def add_blobs(self, *blobs: Blob | None) -> None:
        self.names.update(blob.digest for blob in blobs if blob)


def settings_in(brief: Buffer) -> dict[str, str]:
    """Each key of the job file, such as "train.epochs", with its value as text."""
    tables = Brief.decode(brief).job.model_dump(mode="json", exclude_none=True)
    own_last = sorted(_flat(tables), key=lambda setting: setting[0].startswith("train.extra."))
    return dict(own_last[:MOST_SETTINGS])


def _flat(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        if isinstance(value, dict) and prefix in ("", "train."):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield _cut(prefix + key), _cut(json.dumps(value, ensure_ascii=False))


def _cut(text: str) -> str:
    """It ends with a digest, so that long values which differ still differ."""
    if len(text) <= LONGEST_VALUE:
        return text
    return f"{text[:LONGEST_VALUE]}… ({digest(text.encode())[:8]})"
