"""The kinds of job that a device can do, by the duty that names each."""

from pathlib import Path
from typing import TYPE_CHECKING

from fedbus_core import sampling
from fedbus_core.blob import Blob, Buffer
from fedbus_core.brief import Brief
from fedbus_core.job_state import PERSONAL, SCORE, STATS, TRAIN, TREES
from fedbus_core.protocol.device import Invite
from fedbus_core.secure.holders import CheckHolders
from fedbus_core.task import Task, Trainer
from fedbus_edge_client.kinds.evaluation import Evaluation
from fedbus_edge_client.kinds.kind import DeviceInput, DeviceKind
from fedbus_edge_client.kinds.personal import PersonalScoring
from fedbus_edge_client.kinds.statistics import Statistics
from fedbus_edge_client.kinds.training import Training
from fedbus_edge_client.kinds.trees import Trees
from fedbus_edge_client.personal.fine_tuner import FineTuner
from fedbus_edge_client.released_files import ReleasedFiles
from fedbus_edge_client.round.compression import Compression
from fedbus_edge_client.round.update import Update
from fedbus_edge_client.trees.booster import Booster

if TYPE_CHECKING:
    from fedbus_edge_client.round.masking import Masker


class JobKinds:
    """The kinds as one job has them, with all that they remember from one round to the next."""

    def __init__(
        self,
        trainer: Trainer,
        tuner: FineTuner,
        files: ReleasedFiles | None,
        check_holders: CheckHolders | None,
    ) -> None:
        self.compression = Compression()
        self._brief: dict[Blob, Brief] = {}
        self.booster = booster = Booster()
        evaluation = Evaluation(trainer, booster, files)
        self._kinds: dict[str, DeviceKind] = {
            TRAIN: Training(trainer, evaluation, self.compression),
            TREES: Trees(booster, evaluation),
            SCORE: evaluation,
            STATS: Statistics(),
            PERSONAL: PersonalScoring(tuner, evaluation),
        }
        self._check_holders = check_holders
        self._masker: Masker | None = None

    def _first_copy(self, blob: Blob, brief: Brief) -> Brief:
        """A trainer knows a job by its brief, so it gets the same object after a new download."""
        self._brief = {blob: self._brief.get(blob, brief)}
        return self._brief[blob]

    def note_refusal(self) -> None:
        self.compression.forget_unsent()
        if self._masker:
            self._masker.note_refusal()

    def run(
        self, invite: Invite, brief: Brief, model: Buffer, device: str, data: Path | None
    ) -> Update:
        brief = self._first_copy(invite.brief, brief.of_run(invite.job))
        job = brief.job
        seed = sampling.key(f"{job.seed}/{invite.round}/{device}") >> 32
        config = job.train.config(invite.round)
        task = Task(invite.round, device, data, config, seed, job.data, model=job.model.name)
        input = DeviceInput(invite, brief, self.compression.expand(invite, brief, model), task)
        kind = self._kinds[invite.duty]
        if not (job.secure or invite.masking):
            return kind.run(input)
        from fedbus_edge_client.round.masking import Masker  # loads `cryptography`

        self._masker = self._masker or Masker(self._check_holders)
        return self._masker.run(kind, input)
