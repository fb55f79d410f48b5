"""A device's computing in a round, by the kind of job that the duty names.

The kinds load numpy and the data readers. They are imported by the first duty, off the event loop,
so that an idle agent does without them.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from pathlib import Path
from typing import TYPE_CHECKING

from fedbus_core.blob import Blob, Buffer
from fedbus_core.job_state import PERSONAL, SCORE, STATS, TRAIN, TREES
from fedbus_core.protocol.device import Invite
from fedbus_core.secure.holders import CheckHolders
from fedbus_edge_client.released_files import ReleasedFiles
from fedbus_edge_client.round.update import Update, failure_of

if TYPE_CHECKING:
    from fedbus_core.brief import Brief
    from fedbus_core.task import Trainer
    from fedbus_edge_client.personal.fine_tuner import FineTuner
    from fedbus_edge_client.round.job_kinds import JobKinds

DUTIES = TRAIN, SCORE, STATS, PERSONAL, TREES


class LocalUpdate:
    """Runs each job's duties, and turns their errors into announcements."""

    def __init__(
        self,
        device: str,
        trainer: Trainer,
        data: Path | None,
        files: ReleasedFiles | None = None,
        check_holders: CheckHolders | None = None,
        on_error: Callable[[BaseException], None] | None = None,
    ) -> None:
        """`on_error` gets a duty's whole error, of which only the kind is sent."""
        self._device, self._data, self._on_error = device, data, on_error
        self._trainer, self._files, self._check_holders = trainer, files, check_holders
        self._tuner: FineTuner | None = None
        self._jobs: dict[str, JobKinds] = {}

    def tuner(self) -> FineTuner:
        """Call it from the trainer's lane of `Work`."""
        if self._tuner is None:
            from fedbus_edge_client.personal.fine_tuner import FineTuner

            self._tuner = FineTuner(self._device, self._trainer, self._data)
        return self._tuner

    def form(self, invite: Invite) -> Blob:
        """The form of the model that is cheapest for this device to fetch."""
        if invite.sketch is None:
            return invite.weights
        difference, kinds = invite.sketch.difference, self._jobs.get(invite.job)
        if difference and kinds and kinds.compression.holds(difference.base):
            return difference.packed
        return invite.sketch.packed

    def last_forest(self, job: str) -> bytes:
        return kinds.booster.last_forest if (kinds := self._jobs.get(job)) else b""

    def note_refusal(self, job: str) -> None:
        if kinds := self._jobs.get(job):
            kinds.note_refusal()

    def keep_only(self, jobs: Container[str]) -> None:
        self._jobs = {job: kinds for job, kinds in list(self._jobs.items()) if job in jobs}

    def run(self, invite: Invite, brief: Brief, model: Buffer) -> Update:
        """Never raises."""
        try:
            kinds = self._jobs.get(invite.job) or self._begin(invite.job)
            return kinds.run(invite, brief, model, self._device, self._data)
        except (Exception, SystemExit) as error:
            if self._on_error:
                self._on_error(error)
            return Update.failed(invite, failure_of(error, self._device))

    def _begin(self, job: str) -> JobKinds:
        from fedbus_edge_client.round.job_kinds import JobKinds

        kinds = JobKinds(self._trainer, self.tuner(), self._files, self._check_holders)
        return self._jobs.setdefault(job, kinds)
