"""A round on one server, from the invitations to the sealed aggregate."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from fedbus_core import sampling
from fedbus_core.consensus.vote import NO_BALLOT, Ballot
from fedbus_core.job_state import JobState, RoundOf
from fedbus_core.machine.role import Role
from fedbus_core.protocol.control import MOST_UPDATE_STATS, FirstTrigger, OpenRound, RoundCounts
from fedbus_core.protocol.device import Announcement
from fedbus_core.protocol.transfer import Chunk, Pull
from fedbus_core.screening import UNSCALED, pack_stats
from fedbus_core.transfer.download import LARGEST_WINDOW
from fedbus_fl_server.aggregation.aggregate import Aggregate
from fedbus_fl_server.aggregation.participation_counts import pack_entries
from fedbus_fl_server.aggregation.round_stats import RoundStats
from fedbus_fl_server.devices.activity import Activity
from fedbus_fl_server.devices.roster import Roster
from fedbus_fl_server.kinds.kind import ServerKind
from fedbus_fl_server.round.invitations import Invitations
from fedbus_fl_server.round.participants import OWING, Participant, Participants, Stage
from fedbus_fl_server.round.queue import InvitationQueue
from fedbus_fl_server.round.updates import Updates
from fedbus_fl_server.round.uploads import Uploads

REMIND_SECONDS = 2.0
ASK_AGAIN_SECONDS = 30.0
GRACE_SECONDS = 5.0  # for an invited device to answer, and for one that dropped off to return
STILL_MOVING_SECONDS = 2.0


@dataclass(frozen=True, slots=True)
class Sealed:
    """This server's share of a round, once nothing more is added to it."""

    aggregate: Aggregate
    stats: RoundStats
    opening: OpenRound
    trigger: FirstTrigger
    triggered: float  # seconds from the opening to the first trigger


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
        self.participants = Participants()
        self._role, self._roster, self._activity = role, roster, activity
        self._invitations, self._uploads, self._changed = invitations, uploads, changed
        self._updates = Updates(role, job, kind, self.participants, uploads, self._on_outcome)
        self._queue = InvitationQueue(roster, role.me.id, (), job.seed, self.number)
        self._stats = RoundStats()
        self._trigger: FirstTrigger | None = None
        self._triggered = role.now
        self._ask_again_at = math.inf

    @property
    def all_answered(self) -> bool:
        """No more requests are expected."""
        inviting = self.opening and self.opening.shortfall
        return not (inviting or self.participants.count(Stage.INVITED))

    @property
    def uninvited(self) -> int:
        return len(self._queue)

    def is_for(self, job: JobState) -> bool:
        own = self.job
        return (job.round, job.phase, job.weights) == (own.round, own.phase, own.weights)

    def stays_home(self, servers: Sequence[str]) -> bool:
        """Whether all that this server has admitted may still count, and here alone."""
        admitted = self.participants.admitted()
        keys = np.fromiter(map(sampling.key, admitted), np.uint64)
        at_home = sampling.at_home(keys, self._role.me.id, servers).all()
        return bool(at_home) and self._roster.revoked.isdisjoint(admitted)

    def follow(self, ballot: Ballot, servers: Sequence[str], opening: OpenRound) -> None:
        """Do as the leader's state says. `servers` are the attempt's servers on this broker."""
        self.opening = opening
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
        if id not in self._roster.online:
            self.participants.drop_off(participant, self._role.now)
        self._uploads.resume(id)
        self._invite(id)

    def on_goodbye(self, id: str, clean: bool) -> None:
        if participant := self.participants.get(id):
            self.participants.pass_over(participant)
            # After a goodbye, unlike a last will, it will not be back in a moment.
            self.participants.drop_off(participant, -math.inf if clean else self._role.now)

    def on_request(self, id: str) -> bool:
        """Whether the device is admitted."""
        admitted = self._admit(id) is not None
        if not admitted and self.opening:
            self._invitations.receipt(id, "closed")
        return admitted

    def on_decline(self, id: str) -> None:
        if participant := self.participants.get(id):
            self.participants.pass_over(participant)

    def on_pull(self, id: str, pull: Pull) -> None:
        if (participant := self.participants.get(id)) and participant.owing:
            self.participants.note_pull(participant, self._role.now)
            self._stats.bytes_down += max(0, min(pull.end - pull.start, LARGEST_WINDOW))

    def on_announcement(self, id: str, announcement: Announcement) -> None:
        participant = self.participants.get(id)
        if participant and participant.decided:
            self._activity.note_outcome(id)
            self._invitations.receipt(id, participant.refusal)
        elif self.sealed or self._sealing or (participant := self._admit(id)) is None:
            if self.opening:
                self._invitations.receipt(id, "late")
        else:
            self.participants.take_back(participant)
            if not announcement.staleness:
                self._invitations.note_download(id)
            if not self._invitations.credited(id):
                announcement = announcement.without_data()
            oldest = self._invitations.oldest(self._roster.devices[id])
            self._updates.on_announcement(participant, announcement, oldest)

    def on_chunk(self, id: str, chunk: Chunk) -> None:
        if participant := self.participants.get(id):
            self._updates.on_chunk(participant, chunk)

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

    def note_seconds(self, seconds: float) -> None:
        self._stats.slowest = max(self._stats.slowest, seconds)

    def tick(self) -> None:
        self._remind_the_silent()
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

    def advance(self) -> None:
        if self.sealed or not self._trigger:
            return
        if self._sealing:
            self._note_the_slow()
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
        self._queue = InvitationQueue(self._roster, role.me.id, servers, self.job.seed, self.number)
        # Work that is already done goes first.
        first = self._activity.holding_updates(self.number - staleness) if staleness else ()
        self._queue.fill(set(self.participants.admitted()), first)
        for participant in self.participants.at(*OWING, Stage.GONE):
            self.on_reconnect(participant.id)

    def _queue_again(self, id: str) -> None:
        if self._queue.arrive(id) and (participant := self.participants.get(id)):
            self.participants.forget(participant)

    def _invite_next(self) -> None:
        if self.opening and self.participants.open:
            for id in self._queue.take(self.opening.cutoff):
                if id in self._roster.online:
                    self.participants.invite(id, self._role.now)
                    self._invite(id)

    def _invite(self, id: str) -> None:
        if self.opening:
            self._invitations.invite(id, self.opening)

    def _admit(self, id: str) -> Participant | None:
        participant = self.participants.get(id)
        if participant and self.participants.admit(participant):
            self._activity.note_request(id, self.number, self._role.now)
        return participant if participant and participant.admitted else None

    def _remind_the_silent(self) -> None:
        now = self._role.now
        for participant in self.participants.at(Stage.INVITED):
            if now - participant.invited >= GRACE_SECONDS:
                self.participants.pass_over(participant)
                self._roster.leave(participant.id)
            elif now - participant.reminded >= REMIND_SECONDS:
                self.participants.remind(participant, now)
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
        self.note_seconds(self._activity.note_report(id, self.number, self._role.now))
        self._activity.note_outcome(id)
        if refusal:
            self._stats.refuse(refusal)
            self._stats.name(id, refusal)
            self._roster.note_error(id, refusal)
        elif not self.job.closing:
            self._roster.note_counted(id, RoundOf(self.job.id, self.number))
            if participant.scales != UNSCALED:
                self._stats.scaled += 1
                self._stats.name(id, "scaled")
        self._invitations.receipt(id, refusal)
        self._changed()

    def _note_the_slow(self) -> None:
        """A transfer that the timer cuts short is a report to come, so it stretches the next."""
        now = self._role.now
        for participant in self.participants.at(*OWING):
            moved = max(participant.pulled, self._uploads.moved(participant.id))
            if now - moved < STILL_MOVING_SECONDS:
                self.note_seconds(self._activity.elapsed(participant.id, now))

    def _seal(self, trigger: FirstTrigger) -> None:
        assert self.opening
        self._updates.withdraw_all()
        counted = self._updates.counted
        stats = RoundStats(
            servers={self._role.me.id: len(counted)},
            requests=self.participants.requests,
            late=sum(entry.late for entry in counted),
            timed_out=trigger.closed_by == "timer",
            update_stats=pack_stats(self._updates.announced.values()),
            counted=pack_entries(counted),
        )
        stats.merge(self._stats)
        for participant in self.participants.at(Stage.GONE):
            stats.name(participant.id, "gone")
        if stats.timed_out and not self.job.settings.max_staleness:
            for participant in self.participants.at(Stage.WORKING):
                stats.name(participant.id, "late")
        triggered = self._triggered - self.opened
        self.sealed = Sealed(self._updates.aggregate, stats, self.opening, trigger, triggered)
