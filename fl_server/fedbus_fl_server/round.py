"""A round on one server, from the invitations to the sealed aggregate. It is dropped whole."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from fedbus_core import limits
from fedbus_core.blob import Buffer
from fedbus_core.download import LARGEST_WINDOW
from fedbus_core.folder import Folder
from fedbus_core.messages.control import (
    EVERYONE,
    MOST_CLAIMS,
    FirstTrigger,
    Opening,
    Progress,
    Step,
)
from fedbus_core.messages.device import Announcement, Duty, Invite, Receipt, Request
from fedbus_core.messages.transfer import Pull
from fedbus_core.record import JobState
from fedbus_core.role import Role
from fedbus_core.screening import pack_claims
from fedbus_core.topics import Peer
from fedbus_core.uplink import Uplink
from fedbus_core.vote import NO_BALLOT, Ballot
from fedbus_core.weights import Manifest
from fedbus_fl_server.admission import Admission
from fedbus_fl_server.convoy import Convoy
from fedbus_fl_server.intake import Intake
from fedbus_fl_server.roster import Device, Roster
from fedbus_fl_server.tally import Tally, pack_devices

ADVANCE_CREDIT = 16 * limits.MIB  # for updates that travel inside their announcements
STILL_MOVING_SECONDS = 2.0


@dataclass(frozen=True, slots=True)
class Station:
    """The parts of a server that outlast a round."""

    role: Role
    folder: Folder
    roster: Roster
    uplink: Uplink
    changed: Callable[[], None]


class Round:
    def __init__(
        self, station: Station, job: JobState, duty: Duty, manifest: Manifest, model: Buffer
    ) -> None:
        role = self._role = station.role
        self._station, self.job, self.duty, self.number = station, job, duty, job.round + 1
        self.ballot = NO_BALLOT
        self.opened = role.now
        self.opening: Opening | None = None
        self.trigger: FirstTrigger | None = None
        self.sealed: Tally | None = None
        self.admission = Admission(station.roster, role.me.id, job.seed, self.number)
        self.intake = Intake(role, station.folder, manifest, duty, self._on_outcome)
        topic = role.topics.round(self.number, "model", role.me.id)
        self.convoy = Convoy(role, station.uplink, topic, job.weights.digest, model)
        self._closed = False
        self._advance_credit = ADVANCE_CREDIT
        self._credited: set[str] = set()
        self._moving: dict[str, float] = {}  # when each device last pulled
        self._messages: dict[object, bytes] = {}  # most devices get the same bytes

    def is_for(self, job: JobState | None) -> bool:
        same = job is not None and (job.id, job.round) == (self.job.id, self.job.round)
        return same and job is not None and job.active and job.weights == self.job.weights

    def site_servers(self, step: Step) -> list[str]:
        site = step.servers[self._role.me.id].site
        return sorted(id for id, member in step.servers.items() if member.site == site)

    def follow(self, ballot: Ballot, step: Step, opening: Opening) -> None:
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

    def _begin_attempt(self, ballot: Ballot, step: Step) -> None:
        self.ballot, self.trigger, self.sealed = ballot, None, None
        self._messages.clear()
        self.admission.reopen(self.site_servers(step))
        for id in sorted(self.admission.admitted - self.intake.outcomes.keys()):
            self.admission.owing.add(id)
            self.on_reconnect(id)

    def _invite_next(self) -> None:
        if self.opening:
            for id in self.admission.invite(self.opening.cutoff, self._role.now):
                self._invite(id)

    def _invite(self, id: str) -> None:
        opening, device = self.opening, self._station.roster.devices.get(id)
        if opening is None or device is None:
            return
        size, chunk = self.intake.size, self._station.uplink.chunk
        fits = opening.typical and size <= min(chunk, device.window.size, self._advance_credit)
        if fits and id not in self._credited:
            self._credited.add(id)
            self._advance_credit -= size
        key = id in self._credited, chunk
        if key not in self._messages:
            self._messages[key] = Invite(
                job=self.job.id,
                round=self.number,
                ballot=self.ballot,
                duty=self.duty,
                brief=self.job.brief,
                weights=self.job.weights,
                chunk=chunk,
                credit=size if id in self._credited else 0,
                everyone=opening.cutoff == EVERYONE,
            ).encode()
        self._role.publish(self._role.inbox(Peer("device", id)), self._messages[key])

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
            if clean:
                self._give_up(id)

    def on_request(self, id: str, device: Device, request: Request | None) -> bool:
        """Whether the device is admitted."""
        if id in self.admission.admitted:
            return True
        if not self.admission.admit(id):
            if request and self.opening:
                self._send_receipt(id, "closed")
            return False
        device.admitted = self.number, self._role.now
        return True

    def on_pull(self, id: str, pull: Pull) -> None:
        if id in self.admission.owing:
            self._moving[id] = self._role.now
            self.intake.tally.bytes_down += max(0, min(pull.end - pull.start, LARGEST_WINDOW))

    def on_announcement(self, id: str, device: Device, announcement: Announcement) -> None:
        if id in self.intake.outcomes:
            self._send_receipt(id, self.intake.outcomes[id])
        elif self.sealed or self._sealing() or not self.on_request(id, device, None):
            if self.opening:
                self._send_receipt(id, "late")
        else:
            self.admission.owing.add(id)
            if id not in self._credited:
                announcement = announcement.model_copy(update={"data": None})
            self.intake.uploads.chunk = self._station.uplink.chunk
            self.intake.announce(id, announcement, device.window)

    def on_first_trigger(self, trigger: FirstTrigger) -> None:
        if (trigger.ballot, trigger.round) != (self.ballot, self.number) or not self.opening:
            return
        if not self._sealing():
            self.trigger = trigger
        self.admission.close()

    def tick(self) -> None:
        now = self._role.now
        for id in self.admission.overdue(now):
            self._invite(id)
        for id in self.admission.gone(now):
            self._give_up(id)
        self.intake.uploads.tick()
        self.convoy.tick()

    def advance(self) -> None:
        if not self.admission.pending and not (self.opening and self.opening.short):
            self.convoy.leave()
        if self.sealed or not self.trigger:
            return
        if self._sealing():
            self._note_the_slow()
            self.intake.withdraw_all()
        if not self.intake.adding and (self._sealing() or not self.admission.owing):
            self._seal(self.trigger)

    def _sealing(self) -> bool:
        return self.trigger is not None and self.trigger.now

    def _give_up(self, id: str) -> None:
        if id not in self.intake.adding:
            self.admission.settle(id)

    def _on_outcome(self, id: str) -> None:
        if self._closed:
            return
        self.admission.settle(id)
        if device := self._station.roster.devices.get(id):
            self.note_seconds(device.report(self.number, self._role.now))
        self._send_receipt(id, self.intake.outcomes[id])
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

    def _send_receipt(self, id: str, refused: str | None) -> None:
        if refused not in self._messages:
            receipt = Receipt(
                job=self.job.id, round=self.number, ballot=self.ballot, refused=refused
            )
            self._messages[refused] = receipt.encode()
        self._role.publish(self._role.inbox(Peer("device", id)), self._messages[refused])

    def _seal(self, trigger: FirstTrigger) -> None:
        self.intake.withdraw_all()
        tally = self.sealed = Tally()
        tally.add(self.intake.tally)
        tally.servers = {self._role.me.id: len(self.intake.counted)}
        tally.requests = len(self.admission.admitted)
        tally.timed_out = trigger.closed_by == "timer"
        tally.claims = pack_claims(self.intake.claims.values())
        tally.devices = pack_devices(self.intake.counted)
        for id in sorted(self.admission.admitted - self.intake.outcomes.keys()):
            if id not in self.admission.owing:
                tally.name(id, "gone")
            elif tally.timed_out:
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
