"""A round on one server, from the invitations to the sealed aggregate. It is dropped whole."""

import math
from itertools import islice

from fedbus_core.blob import Buffer
from fedbus_core.brief import Brief
from fedbus_core.consensus.vote import NO_BALLOT, Ballot
from fedbus_core.job_state import JobState, RoundOf
from fedbus_core.protocol.control import MOST_CLAIMS, FirstTrigger, OpenRound, Progress, Step
from fedbus_core.protocol.device import Announcement, Duty
from fedbus_core.protocol.transfer import Pull
from fedbus_core.screening import pack_claims
from fedbus_core.transfer.download import LARGEST_WINDOW
from fedbus_fl_server.aggregation.round_stats import RoundStats
from fedbus_fl_server.devices.roster import Device
from fedbus_fl_server.round.invitations import Invitations
from fedbus_fl_server.round.participants import Admission
from fedbus_fl_server.round.updates import Intake
from fedbus_fl_server.station import Station
from fedbus_fl_server.transfer.broadcast import ModelBroadcast

STILL_MOVING_SECONDS = 2.0


class Round:
    def __init__(
        self, station: Station, job: JobState, duty: Duty, brief: Brief, model: Buffer
    ) -> None:
        role = self._role = station.role
        self._station, self.job, self.number = station, job, job.round + 1
        self.ballot = NO_BALLOT
        self.opened = self.triggered = role.now
        self.opening: OpenRound | None = None
        self.trigger: FirstTrigger | None = None
        self.sealed: RoundStats | None = None
        self.admission = Admission(station.roster, role.me.id, job)
        self.intake = Intake(role, station.folder, brief, duty, self._on_outcome)
        topic = role.topics.round(self.number, "model", role.me.id)
        forms = station.sketches.blobs or {job.weights.digest: model}
        self.broadcast = ModelBroadcast(role, station.uplink, topic, forms)
        self._invitations = Invitations(station, job, self.intake)
        sketch = station.sketches.offer(None)
        self._sketch = sketch.digest if sketch else None
        self._closed = False
        self._moving: dict[str, float] = {}  # when each device last pulled

    def is_for(self, job: JobState | None) -> bool:
        own = self.job
        same = job and (job.id, job.round, job.phase) == (own.id, own.round, own.phase)
        return bool(job and same and job.weights == own.weights)

    def site_servers(self, step: Step) -> list[str]:
        site = step.servers[self._role.me.id].site
        return sorted(id for id, member in step.servers.items() if member.site == site)

    def follow(self, ballot: Ballot, step: Step, opening: OpenRound) -> None:
        self.opening = opening
        if ballot != self.ballot:
            self._begin_attempt(ballot, step)
        self.intake.set_limits(opening.typical, opening.final)
        if opening.trigger:
            self.on_first_trigger(opening.trigger)
        self._invite_next()

    def suspend(self) -> None:
        """Between attempts nobody is invited, and what arrives is still added."""
        self.opening = self.trigger = None
        self.admission.close()

    def close(self) -> None:
        self.suspend()
        self.intake.withdraw_all()
        self._closed = True
        # Its parts refer to each other, and the collector comes too seldom for buffers this large.
        self.broadcast.close()
        self._role.work(self.intake.sum.clear, size=0)

    def _begin_attempt(self, ballot: Ballot, step: Step) -> None:
        self.ballot, self.trigger, self.sealed = ballot, None, None
        self._invitations.begin_attempt(ballot)
        self.admission.reopen(self.site_servers(step), self._role.now)
        for id in sorted(self.admission.admitted - self.intake.outcomes.keys()):
            self.admission.owing.add(id)
            self.on_reconnect(id)

    def _invite_next(self) -> None:
        if self.opening:
            for id in self.admission.invite(self.opening.cutoff, self._role.now):
                self._invite(id)

    def _invite(self, id: str) -> None:
        if self.opening and (device := self._station.roster.devices.get(id)):
            self._invitations.invite(id, device, self.opening)

    def on_reconnect(self, id: str) -> None:
        """The device is new, or may have missed what was sent to it."""
        if id in self.intake.outcomes or self.sealed:
            return
        if id in self.admission.admitted:
            self.admission.owing.add(id)
            if id not in self._station.roster.online:
                self.admission.away.add(id)
            self.intake.uploads.resume(id)
        if id in self.admission.admitted or id in self.admission.pending:
            self._invite(id)
        else:
            self.admission.arrive(id)
            self._invite_next()

    def on_goodbye(self, id: str, clean: bool) -> None:
        self.admission.pass_over(id)
        if id in self.admission.owing:
            self.admission.away.add(id)
            if clean and (device := self._station.roster.devices.get(id)):
                device.left = -math.inf  # it will not be back in a moment

    def on_request(self, id: str, device: Device) -> bool:
        """Whether the device is admitted."""
        admitted = self._admit(id, device)
        if not admitted and self.opening:
            self._invitations.receipt(id, "closed")
        return admitted

    def _admit(self, id: str, device: Device) -> bool:
        if id not in self.admission.admitted and self.admission.admit(id):
            device.admitted = self.number, self._role.now
        return id in self.admission.admitted

    def on_pull(self, id: str, pull: Pull) -> None:
        if id in self.admission.owing:
            self._moving[id] = self._role.now
            self.intake.tally.bytes_down += max(0, min(pull.end - pull.start, LARGEST_WINDOW))

    def on_announcement(self, id: str, device: Device, announcement: Announcement) -> None:
        invitations = self._invitations
        if id in self.intake.outcomes:
            device.waiting = None
            invitations.receipt(id, self.intake.outcomes[id])
        elif self.sealed or self._sealing() or not self._admit(id, device):
            if self.opening:
                invitations.receipt(id, "late")
        else:
            self.admission.owing.add(id)
            if not announcement.staleness:
                device.sketch = self._sketch
            if announcement.data and id not in invitations.credited:
                announcement = announcement.model_copy(update={"data": None})
            self.intake.uploads.chunk = self._station.uplink.chunk
            oldest = invitations.oldest(device)
            self.intake.announce(id, announcement, device.window, oldest, self.job.skips)

    def on_first_trigger(self, trigger: FirstTrigger) -> None:
        if (trigger.ballot, trigger.round) != (self.ballot, self.number) or not self.opening:
            return
        if self.trigger is None:
            self.triggered = self._role.now
        if not self._sealing():
            self.trigger = trigger
        self.admission.close()

    def tick(self) -> None:
        now = self._role.now
        for id in self.admission.overdue(now):
            self._invite(id)
        # While the round could be lost without them, devices that dropped off have the timer.
        if self.opening and self.opening.updates >= self.opening.min_updates:
            for id in self.admission.gone(now):
                if id not in self.intake.adding:
                    self.admission.settle(id)
        self.admission.ask_again(now)
        self._invite_next()
        self.intake.uploads.tick()
        self.broadcast.tick()

    def advance(self) -> None:
        if not self.admission.pending and not (self.opening and self.opening.short):
            self.broadcast.leave()
        if self.sealed or not self.trigger:
            return
        if self._sealing():
            self._note_the_slow()
            self.intake.withdraw_all()
        if not self.intake.adding and (self._sealing() or not self.admission.owing):
            self._seal(self.trigger)

    def _sealing(self) -> bool:
        return self.trigger is not None and self.trigger.now

    def _on_outcome(self, id: str) -> None:
        if self._closed:
            return
        self.admission.settle(id)
        if device := self._station.roster.devices.get(id):
            self.note_seconds(device.report(self.number, self._role.now))
            device.waiting = None
            if refused := self.intake.outcomes[id]:
                device.error = refused
            elif self.job.phase == "running":
                device.counted, device.error = RoundOf(self.job.id, self.number), None
        self._invitations.receipt(id, self.intake.outcomes[id])
        self._station.changed()

    def note_seconds(self, seconds: float) -> None:
        self.intake.tally.slowest = max(self.intake.tally.slowest, seconds)

    def _note_the_slow(self) -> None:
        """A transfer that the timer cuts short is a report to come, so it stretches the next."""
        now = self._role.now
        moved = self._moving | {id: u.moved for id, u in self.intake.uploads.active.items()}
        for id in self.admission.owing:
            device = self._station.roster.devices.get(id)
            if device and device.admitted and now - moved.get(id, -1e9) < STILL_MOVING_SECONDS:
                self.note_seconds(now - device.admitted[1])

    def _seal(self, trigger: FirstTrigger) -> None:
        self.intake.withdraw_all()
        tally = self.sealed = RoundStats()
        tally.add(self.intake.tally)
        tally.servers = {self._role.me.id: len(self.intake.counted)}
        tally.requests = len(self.admission.admitted)
        tally.timed_out = trigger.closed_by == "timer"
        if self.intake.method.private:  # how well an update compresses depends on the data
            tally.bytes_up = len(self.intake.counted) * self.intake.codec.largest
        tally.claims = pack_claims(self.intake.claims.values())
        tally.devices = b"".join(self.intake.counted)
        for id in sorted(self.admission.admitted - self.intake.outcomes.keys()):
            if id not in self.admission.owing:
                tally.name(id, "gone")
            elif tally.timed_out and not self.job.settings.max_staleness:
                tally.name(id, "late")

    def progress(self) -> Progress | None:
        opening, admission, intake = self.opening, self.admission, self.intake
        if opening is None:
            return None
        claims = islice(intake.claims.values(), MOST_CLAIMS)
        return Progress(
            ballot=self.ballot,
            round=self.number,
            draw=opening.draw,
            uninvited=admission.uninvited,
            pending=len(admission.pending),
            requests=len(admission.admitted),
            working=len(admission.owing - intake.open.keys()),
            owing=len(admission.owing),
            claimed=len(intake.claims),
            held=len(intake.held),
            updates=len(intake.counted),
            sealed=self.sealed is not None,
            ranks=admission.next_ranks(opening.short) if opening.short else b"",
            claims=pack_claims(claims) if opening.claims_wanted or intake.held else b"",
        )
