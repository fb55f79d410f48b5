"""An update's way through a server: announced, screened, uploaded, added, and then decided."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from fedbus_core.job_state import JobState
from fedbus_core.machine.role import Role
from fedbus_core.protocol.device import Announcement
from fedbus_core.screening import UNSCALED, Baseline, Scales, UpdateStats
from fedbus_fl_server.aggregation.aggregate import Aggregate, Contribution, Update
from fedbus_fl_server.devices.roster import Roster
from fedbus_fl_server.kinds.kind import ServerKind
from fedbus_fl_server.round.participants import Participant, Participants, Stage
from fedbus_fl_server.round.spool import Spool
from fedbus_fl_server.round.uploads import Uploads


class Counted(NamedTuple):
    """An update that has been added."""

    device: str
    trained: int  # the round
    staleness: int
    examples: int
    scale: float  # of its trained tensors
    spent: int  # of its privacy budget, by its own count and with this update; else 0


class Updates:
    """Takes admitted devices from their announcement to an outcome, and then calls `decided`."""

    def __init__(
        self,
        role: Role,
        job: JobState,
        kind: ServerKind[Any],
        participants: Participants,
        uploads: Uploads,
        roster: Roster,
        decided: Callable[[Participant], None],
    ) -> None:
        self.aggregate: Aggregate = kind.aggregate()
        self.announced: dict[str, UpdateStats] = {}  # for the baseline
        self.counted: list[Counted] = []
        self._role, self._skips, self._kind, self._roster = role, job.skips, kind, roster
        self._participants, self._uploads, self._decided = participants, uploads, decided
        self._baseline: Baseline | None = None
        self._final = False
        self._scored: set[str] = set()

    def set_limits(self, baseline: Baseline | None, final: bool) -> None:
        if (baseline, final) != (self._baseline, self._final):
            self._baseline, self._final = baseline, final
            for participant in self._participants.at(Stage.HELD):
                assert participant.announcement
                self._screen(participant, participant.announcement)

    def on_announcement(
        self, participant: Participant, announcement: Announcement, oldest: int
    ) -> None:
        """`oldest` is the first round whose update may still count for this device."""
        if participant.stage == Stage.ADDING:
            return
        if participant.announcement:
            if participant.announcement.update == announcement.update:
                return
            self._withdraw(participant)  # it lost its update, and has trained again
        self._add_scores(participant.id, announcement)
        refusal = announcement.failure or self._kind.refusal(announcement)
        if refusal or announcement.trained < oldest:
            self._decide(participant, refusal or "stale")
        elif self._kind.screened:
            self.announced[participant.id] = announcement.stats
            self._screen(participant, announcement)
        else:
            masked = announcement.masked  # then the device has applied the limits itself
            self._fetch(participant, announcement, masked.scales if masked else UNSCALED)

    def refuse(self, participant: Participant, reason: str) -> None:
        """Stop waiting for a device that has announced nothing."""
        if participant.stage in (Stage.WORKING, Stage.GONE):
            self._decide(participant, reason)

    def withdraw_all(self) -> None:
        """Forget every update that is not yet with the worker."""
        self._uploads.clear()
        for participant in self._participants.at(Stage.HELD, Stage.UPLOADING, Stage.GONE):
            self._withdraw(participant)

    def close(self) -> None:
        """The round is over. Updates that the worker still has get no receipt."""
        self.withdraw_all()
        self._decided = lambda _: None
        self._role.work(self.aggregate.clear, size=0)

    def _add_scores(self, device: str, announcement: Announcement) -> None:
        """They count once, whatever becomes of the update. Late ones are of an older model."""
        reported = announcement.scores or announcement.held_out is not None
        if reported and device not in self._scored and announcement.staleness <= self._skips:
            self._scored.add(device)
            add = partial(self.aggregate.add_scores, device, announcement)
            self._role.work(add, size=len(announcement.tally or b""))

    def _withdraw(self, participant: Participant) -> None:
        self._participants.withdraw(participant)
        self._uploads.release(participant.id)

    def _screen(self, participant: Participant, announcement: Announcement) -> None:
        verdict = (
            self._baseline.screen(announcement.stats, self._kind.model_norm)
            if self._baseline
            else None
        )
        if verdict is None or (verdict != UNSCALED and not self._final):
            self._participants.hold(participant, announcement.without_data())
        elif isinstance(verdict, str):
            self._decide(participant, verdict)
        else:
            self._fetch(participant, announcement, verdict)

    def _fetch(self, participant: Participant, announcement: Announcement, scales: Scales) -> None:
        data, blob = announcement.data, announcement.update
        if data is None and blob and blob.size and self._kind.update_size:
            self._participants.upload(participant, announcement, scales)
            self._uploads.ask(
                participant.id, blob, partial(self._add, participant, announcement, scales)
            )
        else:
            self._add(participant, announcement, scales, memoryview(data or b""))

    def _add(
        self,
        participant: Participant,
        announcement: Announcement,
        scales: Scales,
        update: Update,
    ) -> None:
        staleness = max(0, announcement.staleness - self._skips)
        tags = device.tags if (device := self._roster.devices.get(participant.id)) else ()
        contribution = Contribution(
            participant.id, announcement, staleness, scales, self._baseline, tags
        )
        self._participants.add(participant, scales)
        spent = 0 if announcement.spent is None else announcement.spent + 1
        counted = Counted(
            participant.id, announcement.trained, staleness, announcement.examples, scales[0], spent
        )
        added = partial(self._added, participant, counted)
        size = math.inf if isinstance(update, Spool) else max(len(update), self.aggregate.size / 2)
        self._role.work(partial(self.aggregate.add, contribution, update), added, size=size)

    def _added(self, participant: Participant, counted: Counted, refusal: str | None) -> None:
        if not refusal:
            self.counted.append(counted)
            if participant.scales != UNSCALED:
                by = min(participant.scales)
                self._role.log.warning("update scaled down", device=participant.id, by=by)
        self._decide(participant, refusal)

    def _decide(self, participant: Participant, refusal: str | None) -> None:
        self._participants.decide(participant, refusal)
        self._uploads.release(participant.id)
        if refusal:
            self._role.log.warning("update refused", device=participant.id, reason=refusal)
        self._decided(participant)
