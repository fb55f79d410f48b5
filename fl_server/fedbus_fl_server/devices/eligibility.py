"""Which devices a job may invite: those with its tags, and with privacy budget left."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from fedbus_core.blob import Buffer
from fedbus_core.job_state import JobState
from fedbus_core.sampling import Keys
from fedbus_fl_server.aggregation.participation_counts import ParticipationCounts


class Eligibility:
    def __init__(
        self, job: JobState | None = None, blobs: Mapping[str, Buffer] | None = None
    ) -> None:
        self.ledger = ParticipationCounts(
            blobs[job.ledger.digest] if job and job.ledger and blobs else b""
        )
        self._tags = frozenset(job.settings.tags if job else ())
        self._participations = job.budget.participations if job and job.budget else None

    @property
    def everyone(self) -> bool:
        return not self._tags and self._participations is None

    def of(self, keys: Keys, tags: Sequence[tuple[str, ...]]) -> NDArray[np.bool_]:
        eligible = np.fromiter(map(self._tags.issubset, tags), bool)
        if self._participations is not None:
            eligible &= self.ledger.look_up(keys)["count"] < self._participations
        return eligible
