"""All on a server that lives as long as one job: its brief, its sketches and its open round."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from fedbus_core.blob import Buffer
from fedbus_core.brief import Brief, UnreadableJob
from fedbus_core.consensus.record import Record
from fedbus_core.consensus.vote import Ballot
from fedbus_core.job_state import JobState
from fedbus_core.machine.folder import Folder
from fedbus_core.machine.role import Role
from fedbus_core.protocol.control import EVERYONE, FirstTrigger, Offer, OpenRound, Step
from fedbus_core.protocol.device import Announcement, Decline, Receipt, Request, RoundMessage
from fedbus_core.protocol.secure import Noted, StreamSum
from fedbus_core.protocol.topics import Peer
from fedbus_core.protocol.transfer import Chunk, Pull
from fedbus_core.transfer.sender import Sender
from fedbus_fl_server.checkpoints.replica import Replica
from fedbus_fl_server.devices.activity import Activity
from fedbus_fl_server.devices.roster import Roster
from fedbus_fl_server.kinds.kind import Host, RoundInput, ServerKind
from fedbus_fl_server.kinds.table import KINDS, read_brief
from fedbus_fl_server.round.exchange import Exchange
from fedbus_fl_server.round.invitations import Invitations
from fedbus_fl_server.round.proposal import Proposing
from fedbus_fl_server.round.round import Round
from fedbus_fl_server.round.uploads import Uploads
from fedbus_fl_server.secure.masked_kind import MaskedKind
from fedbus_fl_server.secure.unmasking import Unmasking
from fedbus_fl_server.transfer.blob_server import BlobServer
from fedbus_fl_server.transfer.broadcast import ModelBroadcast
from fedbus_fl_server.transfer.sketches import Sketches

MOST_RESTARTS = 2  # of a device in a row, each in the middle of a duty


class ActiveJob:
    """One job on this server. It opens and drops rounds, and routes to the open one."""

    def __init__(
        self,
        role: Role,
        job: JobState,
        host: Host,
        folder: Folder,
        roster: Roster,
        replica: Replica,
        sender: Sender,
        blob_server: BlobServer,
        prepared: Callable[[], None],
        advanced: Callable[[], None],
    ) -> None:
        """It calls `prepared` once the job is read, and `advanced` when an update is decided."""
        self.id = job.id
        self.last_round = job.round  # that has ended
        self.unreadable: str | None = None  # the cause. Such a server still stores and votes.
        self.round: Round | None = None
        self._role, self._host, self._folder, self._roster = role, host, folder, roster
        self._replica, self._sender, self._blob_server = replica, sender, blob_server
        self._prepared, self._advanced = prepared, advanced
        self._brief: Brief | None = None
        self._activity = Activity()
        self._sketches = Sketches(role, prepared)
        self._exchange: Exchange | None = None
        self._broadcast: ModelBroadcast | None = None  # of the open round, or else of the last
        self._unmasking: Unmasking | None = None
        self._holders = [holder.peer for holder in job.secure.holders] if job.secure else []
        self._noted: dict[Peer, Noted] = {}  # a holder may be quicker than this server
        self._step: Step | None = None  # of the unmasking
        self._opened = math.inf  # the last round
        role.work(partial(read_brief, job, dict(replica.blobs)), self._on_brief, self._on_failure)

    @property
    def offered(self) -> Mapping[str, Buffer]:
        """This server's sealed aggregate, for the primary to pull."""
        return self._exchange.blobs if self._exchange else {}

    def follow(self, job: JobState) -> None:
        """Take the job's committed state, which may end the open round."""
        if self.round and not self.round.is_for(job):
            self.drop_round()

    def join(self, ballot: Ballot, base: Record, step: Step) -> None:
        """Take part in the step's round. `base` is the committed record, whole on this server."""
        role, job, opening = self._role, base.job, step.round
        assert job and opening
        site = step.servers[role.me.id].site
        servers = sorted(id for id, member in step.servers.items() if member.site == site)
        self._close_unmasking()
        if not (self.round or (job.secure and job.secure.revisions and self._opened < role.now)):
            self._opened = role.now
        if self.round and self.round.ballot != ballot:
            self._close_exchange()
            if not self.round.stays_home(servers):
                self.drop_round()
        if self.round and self.round.used_up and self._exchange is None:
            self.drop_round()
        if round := self.round or self._open_round(base, job, opening):
            round.follow(ballot, servers, opening)
            if self._exchange is None:
                self._exchange = Exchange(role, round, base, step, self._replica, self._host)

    def unmask(self, ballot: Ballot, base: Record, step: Step) -> None:
        """As the primary, finish the round whose set of devices `base` has committed."""
        role, job, old = self._role, base.job, self._unmasking
        assert job
        if old and (old.proposing.ballot, old.base.id) != (ballot, base.id):
            self._close_unmasking()
        if self._unmasking is None and self._brief:
            input = self._input(base, job, self._brief)
            proposing = Proposing(role, self._replica, self._host, ballot, step)
            kind, opened = KINDS[job.duty](input), min(self._opened, role.now)
            self._unmasking = Unmasking(role, kind, input, base, proposing, self._sender, opened)
        self._step = step
        if self._unmasking:
            self._unmasking.follow(step, self._noted)

    def suspend(self) -> None:
        """This server is in no attempt at a round."""
        self._close_unmasking()
        if self.round:
            self.round.suspend()
        self._close_exchange()

    def drop_round(self) -> None:
        for part in (self.round, self._broadcast):
            if part:
                part.close()
        self.round = None
        self._close_unmasking()
        self._close_exchange()

    def tick(self) -> None:
        for part in (self.round, self._broadcast, self._exchange, self._unmasking):
            if part:
                part.tick()

    def advance(self) -> None:
        if self.round and self._broadcast:
            if self.round.all_answered:
                self._broadcast.start()
            self.round.advance()
        if self._exchange:
            self._exchange.advance()

    def on_request(self, device: Peer, request: Request) -> None:
        self._note_answer(device, request)
        if (round := self._round_of(request)) is None:
            self._turn_away(device, request, "closed")
        elif round.on_request(device.id, request) and self._broadcast:
            self._broadcast.note_request(request)
            for pull in request.pulls:
                if request.shared and self._broadcast.join(device.id, pull):
                    round.on_pull(device.id, pull)
                else:
                    self.on_pull(device, pull)

    def on_decline(self, device: Peer, decline: Decline) -> None:
        self._note_answer(device, decline)
        if round := self._round_of(decline):
            round.on_decline(device.id, decline.reason)

    def on_announcement(self, device: Peer, announcement: Announcement) -> None:
        if announcement.update and announcement.job == self.id:
            self._activity.note_update(device.id, announcement.trained)
        round = self._round_of(announcement)
        if round and not round.expects(announcement):
            return
        if announcement.job == self.id and not (round and round.takes_updates):
            # It is too late to count, but later rounds should know how long the device takes.
            now, complete = self._role.now, announcement.update is not None
            self._activity.note_report(device.id, announcement.round, now, complete=complete)
        if round:
            round.on_announcement(device.id, announcement)
        else:
            self._turn_away(device, announcement, "late")

    def on_restart(self, id: str) -> None:
        """A device that dies each time it trains must not hold up every round."""
        failing = self._activity.note_restart(id) >= MOST_RESTARTS
        if failing:
            self._roster.note_fault(id, "restarts")
        if self.round:
            self.round.on_restart(id, failing=failing)

    def on_pull(self, device: Peer, pull: Pull) -> None:
        if self.round:
            self.round.on_pull(device.id, pull)
        if not (self._broadcast and self._broadcast.extend(device.id, pull)):
            self._blob_server.serve_device(device, pull, self._sketches.blobs)

    def on_chunk(self, sender: Peer, chunk: Chunk) -> bool:
        """Whether it was for this job: a part of an update, or of another daemon's sum."""
        if sender.role != "device":
            part = self._unmasking or self._exchange
            return part is not None and part.on_chunk(sender, chunk)
        if self.round:
            self.round.on_chunk(sender.id, chunk)
        return True

    def on_first_trigger(self, _: Peer, trigger: FirstTrigger) -> None:
        if round := self._round_of(trigger):
            round.on_first_trigger(trigger)

    def on_offer(self, server: Peer, offer: Offer) -> None:
        if self._exchange and self._round_of(offer):
            self._exchange.on_offer(server.id, offer)

    def on_noted(self, holder: Peer, noted: Noted) -> None:
        if holder in self._holders:
            self._noted[holder] = noted
            if self._unmasking and self._step:
                self._unmasking.follow(self._step, self._noted)

    def on_stream_sum(self, holder: Peer, answer: StreamSum) -> None:
        if self._unmasking:
            self._unmasking.on_stream_sum(holder, answer)

    def _on_brief(self, brief: Brief) -> None:
        self._brief = brief
        self._prepared()

    def _on_failure(self, error: Exception) -> None:
        if not isinstance(error, UnreadableJob):
            raise error
        self._role.log.error("cannot read the job", job=self.id, cause=error.cause)
        self.unreadable = error.cause
        self._prepared()

    def _open_round(self, base: Record, job: JobState, opening: OpenRound) -> Round | None:
        """None until the brief is read and the model is ready for devices to fetch."""
        role, roster, activity, duty = self._role, self._roster, self._activity, opening.duty
        if self._brief is None or duty != job.duty:
            return None
        input = self._input(base, job, self._brief)
        plain = KINDS[duty](input)
        kind: ServerKind[Any] = MaskedKind(plain, input) if job.secure else plain
        if not self._sketches.prepare(job.weights, input.weights, input.brief, kind.download):
            return None
        activity.note_duty(duty)
        topic = role.topics.round(job.round + 1, "model", role.me.id)
        forms = self._sketches.blobs or {job.weights.digest: input.weights}
        last = self._broadcast
        self._broadcast = ModelBroadcast(role, self._sender, topic, forms, kind.update_size)
        if last and opening.cutoff == EVERYONE:
            self._broadcast.send_early(last, job.weights.digest)
        others = (other.id for other in base.others if not other.over)
        invitations = Invitations(
            role, job, kind, roster, activity, self._sender, self._sketches, others
        )
        uploads = Uploads(role, self._folder, roster, self._sender, kind.update_size)
        self.round = Round(
            role, job, kind, roster, activity, invitations, uploads, self._opened, self._advanced
        )
        return self.round

    def _input(self, base: Record, job: JobState, brief: Brief) -> RoundInput:
        blobs = {blob.digest: self._replica.blobs[blob.digest] for blob in base.blobs()}
        return RoundInput(job, brief, blobs, self._host)

    def _close_unmasking(self) -> None:
        if self._unmasking:
            self._unmasking.close()
        self._unmasking = None

    def _close_exchange(self) -> None:
        if self._exchange:
            self._exchange.close()
        self._exchange = None

    def _round_of(self, message: RoundMessage) -> Round | None:
        round = self.round
        return round if round and (message.round, message.job) == (round.number, self.id) else None

    def _note_answer(self, device: Peer, answer: RoundMessage) -> None:
        if answer.job == self.id:
            self._activity.note_answer(device.id, answer.round, self._role.now)

    def _turn_away(self, device: Peer, message: RoundMessage, reason: str) -> None:
        """Only if the round is known to be over: a new attempt may still want its update."""
        vote = self._replica.vote
        job = vote.committed.find(message.job) if vote and vote.committed else None
        if vote and (job is None or job.round >= message.round or job.over):
            ballot = vote.promised
            receipt = Receipt(job=message.job, round=message.round, ballot=ballot, refused=reason)
            self._role.tell(device, receipt)
