"""A round on one server, from the invitations to the sealed aggregate."""

import math
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from fedbus_core import sampling
from fedbus_core.consensus.vote import NO_BALLOT, Ballot
from fedbus_core.job_state import PERSONAL, JobState, RoundOf
from fedbus_core.machine.role import Role
from fedbus_core.protocol.control import (
    MOST_UPDATE_STATS,
    SILENCE,
    FirstTrigger,
    OpenRound,
    RoundCounts,
)
from fedbus_core.protocol.device import Announcement, Request
from fedbus_core.protocol.transfer import Chunk, Pull
from fedbus_core.screening import UNSCALED, pack_stats
from fedbus_core.transfer.download import LARGEST_WINDOW
from fedbus_fl_server.aggregation.round_stats import RoundStats
from fedbus_fl_server.devices.activity import Activity
from fedbus_fl_server.devices.roster import Roster
from fedbus_fl_server.kinds.kind import ServerKind
from fedbus_fl_server.round.invitations import Invitations
from fedbus_fl_server.round.participants import OWING, Participant, Participants, Stage
from fedbus_fl_server.round.patience import GRACE_SECONDS, Patience
from fedbus_fl_server.round.queue import InvitationQueue
from fedbus_fl_server.round.sealing import Sealed, note_stragglers, round_stats
from fedbus_fl_server.round.updates import Updates
from fedbus_fl_server.round.uploads import Uploads

ASK_AGAIN_SECONDS = 30.0
# Checking deadlines walks all devices that are awaited, so a large round does it less often.
CHECKS_PER_SECOND, LONGEST_CHECK_PAUSE = 10_000, 1.0


class Round:
    """Invites and admits devices, and seals on the first trigger. It can outlast an attempt."""

    def __init__(
        self,
        role: Role,
        job: JobState,
        kind: ServerKind[Any],
        roster: Roster,
        activity: Activity,
        invitations: Invitations,
        uploads: Uploads,
        opened: float,
        changed: Callable[[], None],
    ) -> None:
        self.job, self.kind, self.number, self.opened = job, kind, job.round + 1, opened
        self.ballot = NO_BALLOT
        self.opening: OpenRound | None = None  # None between attempts
        self.sealed: Sealed | None = None
        self.used_up = False  # its aggregate has gone into a proposal, and can serve no other
        self.participants = Participants()
        self._role, self._roster, self._activity = role, roster, activity
        self._audience = roster.audiences[job.id]
        self._invitations, self._uploads, self._changed = invitations, uploads, changed
        self._updates = Updates(
            role, job, kind, self.participants, uploads, roster, self._on_outcome
        )
        self._queue = InvitationQueue(self._audience, role.me.id, (), job.seed, self.number)
        self._patience = Patience(role, self.participants, activity, uploads)
        self._late_updates = bool(job.settings.max_staleness) and not job.closing
        self._last_chance: set[str] = set()  # still at an update that no later round would take
        self._stats = RoundStats()
        self._trigger: FirstTrigger | None = None
        self._triggered = self._leader_heard = role.now
        self._ask_again_at, self._check_at = math.inf, -math.inf

    @property
    def all_answered(self) -> bool:
        """No more requests are expected."""
        inviting = self.opening and self.opening.shortfall
        return not (inviting or self.participants.count(Stage.INVITED))

    @property
    def uninvited(self) -> int:
        return len(self._queue)

    @property
    def waits(self) -> bool:
        return self._patience.wait > 0

    @property
    def takes_updates(self) -> bool:
        return not (self.sealed or self._sealing)

    def is_for(self, job: JobState) -> bool:
        own = self.job
        same = (job.round, job.phase, job.weights) == (own.round, own.phase, own.weights)
        same &= job.duty == own.duty
        return same and job.secure == own.secure

    def expects(self, announcement: Announcement) -> bool:
        """Not if the device has yet to hear which model is scored now, or on what terms."""
        secure, masked = self.job.secure, announcement.masked
        if secure and masked and masked.revision != secure.masking.revision:
            return False
        personal = self.job.duty == PERSONAL
        if not announcement.failure and (announcement.duty == PERSONAL) != personal:
            return False
        return announcement.weights in (None, self.job.weights.digest)

    def stays_home(self, servers: Sequence[str]) -> bool:
        """Whether all that this server has admitted may still count, and here alone."""
        admitted = self.participants.admitted()
        keys = np.fromiter(map(sampling.key, admitted), np.uint64)
        at_home = sampling.at_home(keys, self._role.me.id, servers).all()
        return bool(at_home) and self._roster.revoked.isdisjoint(admitted)

    def follow(self, ballot: Ballot, servers: Sequence[str], opening: OpenRound) -> None:
        """Do as the leader's state says. `servers` are the attempt's servers on this broker."""
        self.opening, self._leader_heard = opening, self._role.now
        if ballot != self.ballot:
            self._begin_attempt(ballot, servers)
        self._updates.set_limits(opening.baseline, opening.final)
        if opening.trigger:
            self.on_first_trigger(opening.trigger)
        self._invite_next()

    def suspend(self) -> None:
        """Between attempts nobody is invited, and what arrives is still added."""
        self.opening = self._trigger = None
        self.participants.close()

    def use_up(self) -> None:
        self.used_up = True

    def close(self) -> None:
        self.suspend()
        self._updates.close()

    def on_reconnect(self, id: str) -> None:
        """The device is new, or may have missed what was sent to it."""
        participant = self.participants.get(id)
        if self.sealed or (participant and participant.decided):
            return
        if participant is None or participant.stage == Stage.PASSED:
            self._queue_again(id)
            self._invite_next()
            return
        self.participants.take_back(participant)
        self._note_step(participant)
        self._uploads.resume(id)
        self._invite(id)

    def on_restart(self, id: str, *, failing: bool) -> None:
        if (participant := self.participants.get(id)) and participant.admitted and not self.sealed:
            self.participants.begin_again(participant, self._role.now)
            if failing:
                self._updates.refuse(participant, "restarts")

    def on_goodbye(self, id: str, clean: bool) -> None:
        if participant := self.participants.get(id):
            self.participants.pass_over(participant, "offline")
            # After a goodbye, unlike a last will, it will not be back in a moment.
            self.participants.drop_off(participant, -math.inf if clean else self._role.now)

    def on_request(self, id: str, request: Request) -> bool:
        """Whether the device is admitted."""
        early, admitted = min(request.early or 0, self.job.weights.size), self.participants.requests
        # With neither pulls nor an early model it began elsewhere, so its time cannot be measured.
        if participant := self._admit(id, whole=bool(request.pulls or early)):
            self._stats.bytes_down += early * (self.participants.requests - admitted)
            self.participants.note_at_work(participant, self._role.now)
        elif self.opening:
            self._invitations.receipt(id, "closed")
        return participant is not None

    def on_decline(self, id: str, reason: str) -> None:
        if (participant := self.participants.get(id)) is None:
            return
        started = self._activity.started(id)
        if reason == "busy" and started and id in self._last_chance:
            # It will offer its update to this round as soon as it has it.
            self.participants.admit(participant, started.at)
            self.participants.note_at_work(participant, self._role.now)
        self.participants.pass_over(participant, reason)

    def on_pull(self, id: str, pull: Pull) -> None:
        if (participant := self.participants.get(id)) and participant.owing:
            self.participants.note_step(participant, self._role.now)
            self._stats.bytes_down += max(0, min(pull.end - pull.start, LARGEST_WINDOW))

    def on_announcement(self, id: str, announcement: Announcement) -> None:
        participant = self.participants.get(id)
        if participant and participant.decided:
            self._activity.note_outcome(id, counted=not participant.refusal)
            self._invitations.receipt(id, participant.refusal)
        elif not self.takes_updates or (participant := self._admit(id, whole=False)) is None:
            if self.opening:
                self._invitations.receipt(id, "late")
        else:
            self.participants.take_back(participant)
            if participant.stage == Stage.WORKING:
                self._note_step(participant)
            if announcement.remark:
                self._stats.remark(id, announcement.remark)
            if not announcement.staleness:
                self._invitations.note_download(id)
            if not self._invitations.credited(id):
                announcement = announcement.without_data()
            oldest = self._invitations.oldest(self._roster.devices[id])
            self._updates.on_announcement(participant, announcement, oldest)

    def on_chunk(self, id: str, chunk: Chunk) -> None:
        self._uploads.on_chunk(id, chunk)

    def on_first_trigger(self, trigger: FirstTrigger) -> None:
        if (trigger.ballot, trigger.round) != (self.ballot, self.number) or not self.opening:
            return
        if self._trigger is None:
            self._triggered = self._role.now
        if not self._sealing:
            self._trigger = trigger
        self.participants.close()

    def count_upload(self, size: int) -> None:
        self._stats.bytes_up += size

    def tick(self) -> None:
        if is_checking := self._role.now >= self._check_at:
            awaited = self.participants.count(Stage.INVITED) + self.participants.owing
            pause = min(awaited / CHECKS_PER_SECOND, LONGEST_CHECK_PAUSE)
            self._check_at = self._role.now + pause
            self._remind()
        # While the round could be lost without them, devices that dropped off have the timer.
        if self.opening and self.opening.updates >= self.opening.min_updates:
            self._give_up_on_the_absent()
        passed = self.participants.count(Stage.PASSED)
        if passed and self.participants.open and self._role.now >= self._ask_again_at:
            self._ask_again_at = self._role.now + ASK_AGAIN_SECONDS
            for participant in self.participants.at(Stage.PASSED):
                self._queue_again(participant.id)
        self._invite_next()
        self._uploads.tick()
        if self.opening and is_checking:
            self._patience.tick(self.opening.cap)

    def advance(self) -> None:
        if self.sealed or not self._trigger:
            return
        if self._sealing:
            self._updates.withdraw_all()
        if not (
            self.participants.count(Stage.ADDING) if self._sealing else self.participants.owing
        ):
            self._seal(self._trigger)

    def counts(self) -> RoundCounts | None:
        opening, participants, announced = self.opening, self.participants, self._updates.announced
        if opening is None:
            return None
        held = participants.count(Stage.HELD)
        some = islice(announced.values(), MOST_UPDATE_STATS)
        return RoundCounts(
            ballot=self.ballot,
            job=self.job.id,
            round=self.number,
            selection=opening.selection,
            uninvited=len(self._queue),
            pending=participants.count(Stage.INVITED),
            requests=participants.requests,
            working=participants.count(Stage.WORKING),
            owing=participants.owing,
            announced=len(announced),
            held=held,
            updates=participants.count(Stage.COUNTED),
            sealed=self.sealed is not None,
            wait=self._patience.wait,
            ranks=self._queue.next_ranks(opening.shortfall) if opening.shortfall else b"",
            update_stats=pack_stats(some) if opening.stats_wanted or held else b"",
        )

    @property
    def _sealing(self) -> bool:
        return self._trigger is not None and self._trigger.now

    def _begin_attempt(self, ballot: Ballot, servers: Sequence[str]) -> None:
        role, staleness = self._role, self.job.settings.max_staleness
        self.ballot, self._trigger, self.sealed = ballot, None, None
        self._ask_again_at = role.now + ASK_AGAIN_SECONDS
        self._invitations.begin_attempt(ballot)
        self.participants.reopen()
        self._queue = InvitationQueue(
            self._audience, role.me.id, servers, self.job.seed, self.number
        )
        first: set[str] = set()  # work that is already done, or nearly lost, needs no sampling
        if self._late_updates:
            oldest, last = (
                self.number - self.job.skips - staleness,
                self.job.committed + 1 >= self.job.rounds,
            )
            self._last_chance = self._activity.working_since(
                range(oldest, self.number if last else oldest + 1)
            )
            first = self._activity.holding_updates(oldest) | self._last_chance
        self._queue.fill(set(self.participants.admitted()), first)
        for participant in self.participants.at(*OWING, Stage.GONE):
            if participant.id in self._roster.online:
                self.on_reconnect(participant.id)
            elif participant.id not in self.participants.away:
                self.participants.drop_off(participant, role.now)

    def _queue_again(self, id: str) -> None:
        if self._queue.arrive(id) and (participant := self.participants.get(id)):
            self.participants.forget(participant)

    def _invite_next(self) -> None:
        if self.opening and self.participants.open:
            for id in self._queue.take(self.opening.cutoff):
                if id in self._roster.online:
                    self._activity.note_invitation(id, self.number, self._role.now)
                    awaited = self._awaits(id)
                    self._patience.expect(
                        self.participants.invite(id, self._role.now, awaited=awaited)
                    )
                    self._invite(id)

    def _invite(self, id: str) -> None:
        if self.opening:
            self._invitations.invite(id, self.opening)

    def _awaits(self, id: str) -> bool:
        """Where late updates count, a slow device loses nothing if the round goes on without it."""
        if not self._late_updates or self.job.committed + 1 >= self.job.rounds:
            return True
        return id in self._last_chance or self._activity.missed(id)

    def _admit(self, id: str, *, whole: bool) -> Participant | None:
        participant, now = self.participants.get(id), self._role.now
        if participant and self.participants.admit(participant, now):
            self._activity.note_request(id, self.number, now, whole=whole)
            self._note_step(participant)
        return participant if participant and participant.admitted else None

    def _note_step(self, participant: Participant) -> None:
        self.participants.note_step(participant, self._role.now)
        self._patience.expect(participant)

    def _remind(self) -> None:
        for participant in self._patience.silent():
            self.participants.pass_over(participant, "silent")
            self._roster.leave(participant.id)
        # Without a leader's word the round may be long over, and a device that is invited to an
        # old round again and again believes that the fleet was restored from a backup.
        if self.sealed or self._role.now - self._leader_heard > SILENCE:
            return
        for participant in self._patience.to_remind():
            self.participants.remind(participant, self._role.now)
            self._invite(participant.id)

    def _give_up_on_the_absent(self) -> None:
        for id, since in list(self.participants.away.items()):
            participant = self.participants.get(id)
            assert participant
            if id in self._roster.online:
                self.participants.take_back(participant)
            elif self._role.now - since >= GRACE_SECONDS and participant.stage != Stage.ADDING:
                self.participants.give_up(participant)

    def _on_outcome(self, participant: Participant) -> None:
        id, refusal = participant.id, participant.refusal
        trained = not (self.job.closing or self.job.is_query)
        self._activity.note_report(
            id, self.number, self._role.now, complete=trained and not refusal
        )
        self._activity.note_outcome(id, counted=not refusal)
        if refusal:
            self._stats.refuse(refusal)
            self._stats.name(id, refusal)
            if not self.job.fine_tuning:  # the device itself says if that still fails
                self._roster.note_fault(id, refusal)
        elif trained:
            self._roster.note_counted(id, RoundOf(self.job.id, self.number))
            if participant.scales != UNSCALED:
                self._stats.scaled += 1
                self._stats.name(id, "scaled")
        self._invitations.receipt(id, refusal)
        self._changed()

    def _seal(self, trigger: FirstTrigger) -> None:
        assert self.opening
        self._updates.withdraw_all()
        left_out = self._queue.left_out(self.opening.cutoff)
        stats = round_stats(
            self._role.me.id, self.job, self.participants, self._updates, left_out, self._activity
        )
        stats.timed_out = trigger.closed_by == "timer"
        stats.merge(self._stats)
        note_stragglers(self.participants, stats, self._roster, self._activity)
        triggered = self._triggered - self.opened
        self.sealed = Sealed(self._updates.aggregate, stats, self.opening, trigger, triggered)
