"""The server: routes each event to the part that it concerns."""

import time
from collections.abc import Callable
from random import Random

from fedbus_core import limits
from fedbus_core.folder import Folder
from fedbus_core.messages.control import (
    SILENCE,
    FirstTrigger,
    Offer,
    Proposal,
    SecondTrigger,
    State,
)
from fedbus_core.messages.device import (
    Announcement,
    Decline,
    Receipt,
    Request,
    RoundMessage,
    Status,
)
from fedbus_core.messages.transfer import Chunk, Missing, Pull
from fedbus_core.role import Role
from fedbus_core.topics import Peer, Topics, check_id
from fedbus_core.uplink import Uplink
from fedbus_fl_server.exchange import Exchange
from fedbus_fl_server.library import Library
from fedbus_fl_server.outcome import Judge
from fedbus_fl_server.primary import Primary
from fedbus_fl_server.releases import Releases
from fedbus_fl_server.replica import Replica
from fedbus_fl_server.reporter import Reporter
from fedbus_fl_server.roster import Roster
from fedbus_fl_server.round import Round, Station
from fedbus_fl_server.store import KEEP, Store

ROUND_TICK = 0.1
IDLE_TICK = 1.0
HAND_OVER_SECONDS = 3.0


class Server(Role):
    def __init__(
        self,
        id: str,
        topics: Topics,
        folder: Folder,
        *,
        site: str = "default",
        keep: int = KEEP,
        largest_chunk: int = limits.CHUNK_BYTES,
        judge: Judge | None = None,
        clock: Callable[[], float] = time.time,
        random: Random | None = None,
    ) -> None:
        super().__init__(Peer("server", id), topics, random)
        self.site = check_id(site, "the name of a site")
        self.roster = Roster(self)
        self.uplink = Uplink(self, largest_chunk)
        self.replica = Replica(self, Store(folder, keep), self._follow)
        self.round: Round | None = None
        self.exchange: Exchange | None = None
        self._library = Library(self, folder, self.replica, self.uplink)
        self._releases = Releases(self, self.roster)
        self._reporter = Reporter(self, site, self.roster, self.replica)
        self._station = Station(self, folder, self.roster, self.uplink, self._advance)
        self._primary = Primary(clock, judge)
        self._state: State | None = None
        self._state_at = 0.0
        self._leaderless = False
        self._stop_by: float | None = None
        self._payload_size = 0
        self._late_seconds = 0.0
        self.handle(State, self._on_state)
        self.handle(FirstTrigger, self._on_first_trigger)
        self.handle(SecondTrigger, self._on_second_trigger)
        self.handle(Offer, self._on_offer)
        self.handle(Proposal, self._on_proposal)
        self.handle(Status, self._on_status)
        self.handle(Request, self._on_request)
        self.handle(Decline, self._on_decline)
        self.handle(Announcement, self._on_announcement)
        self.handle(Pull, self._on_pull)
        self.handle(Chunk, self._on_chunk)
        self.handle(Missing, self._on_missing)

    def on_start(self) -> None:
        self.replica.load()

    def on_connect(self) -> None:
        super().on_connect()
        topics, me = self.topics, self.me.id
        self.subscribe(
            topics.state,
            topics.inbox(self.me, "+", "+"),
            topics.round("+", "trigger", "+"),
            topics.round("+", "request", me, "+"),
            topics.round("+", "update", me, "+"),
            topics.round("+", "aggregate", me, "+"),
            topics.round("+", "merged", "+"),
            topics.status("coordinator", "+"),
            topics.status("device", "+"),
        )
        self._state_at = self.now
        self.say(online=True)
        self.roster.on_connect()
        self.uplink.on_connect()
        self._reporter.on_connect()
        self.replica.fetcher.resume()
        self.tick()

    def on_message(self, topic: str, payload: bytes, retained: bool) -> None:
        if retained:
            self.roster.on_retained()
        self._payload_size = len(payload)
        super().on_message(topic, payload, retained)

    def on_stop(self) -> None:
        self._reporter.leaving, self._stop_by = True, self.now + HAND_OVER_SECONDS
        self._advance()

    def tick(self) -> None:
        self.wake(self.now + (ROUND_TICK if self.round else IDLE_TICK))
        self.replica.tick()
        if self.connected:
            for part in (self.roster, self.uplink, self._releases, self.round, self.exchange):
                if part:
                    part.tick()
            leaderless = self.now - self._state_at > SILENCE
            if leaderless and not self._leaderless:
                self.log.warning("waiting", what="a leader. Start one with `fedbus coordinator`")
            self._leaderless = leaderless
        self._advance()

    def _follow(self) -> None:
        """Bring the round into line with the leader's state and the checkpoint."""
        state, replica = self._state, self.replica
        job = replica.vote.committed.job if replica.vote and replica.vote.committed else None
        if self.round and not self.round.is_for(job):
            self._drop_round()
        ready = state is not None and replica.has(state.committed)
        ready = (
            ready
            and replica.vote is not None
            and state is not None
            and replica.vote.promised == state.ballot
        )
        step = state.step if state and ready else None
        member = step.servers.get(self.me.id) if step else None
        if state and job and step and step.round and member and member.session == self.session:
            self._join_round(state)
        elif self.round:
            self.round.suspend()
            self._close_exchange()
        if state:
            working = [i for i, s in state.servers.items() if s.site == self.site and not s.trouble]
            settled = ready and state.settled and state.committed
            self._releases.follow(settled.released if settled else None, working)
        self._advance()

    def _join_round(self, state: State) -> None:
        base, step, brief = state.committed, state.step, self.replica.brief
        assert base and base.job and step and step.round and brief
        round = self.round
        if round and round.ballot != state.ballot:
            self._close_exchange()
            if not round.admission.stays_home(round.site_servers(step)):
                self._drop_round()
        if self.round is None:
            model = self.replica.blobs[base.job.weights.digest]
            self.round = Round(self._station, base.job, step.round.duty, brief.manifest, model)
            self.round.opened = round.opened if round else self.now
            self.round.intake.tally.slowest, self._late_seconds = self._late_seconds, 0.0
            self.wake(self.now + ROUND_TICK)
        self.round.follow(state.ballot, step, step.round)
        if self.exchange is None:
            self.exchange = Exchange(self, self.round, base, step, self.replica, self._primary)

    def _close_exchange(self) -> None:
        if self.exchange:
            self.exchange.close()
        self.exchange = None

    def _drop_round(self) -> None:
        if self.round:
            self.round.close()
        self.round = None
        self._close_exchange()

    def _advance(self) -> None:
        if self.round:
            self.round.advance()
        if self.exchange:
            self.exchange.advance()
        self._reporter.report(self._state, self.round)
        if self._stop_by is not None and not self.stopped:
            if self._handed_over() or self.due(self._stop_by):
                super().on_stop()

    def _handed_over(self) -> bool:
        state, vote = self._state, self.replica.vote
        if not (self.connected and state and state.committed and vote) or self._leaderless:
            return True
        others = [id for id, s in state.servers.items() if id != self.me.id and not s.trouble]
        return not others or vote.voter not in state.committed.voters

    def _on_state(self, _: Peer, state: State) -> None:
        last, vote = self._state, self.replica.vote
        if vote and state.ballot < vote.promised:
            self._reporter.hurry()
            self._advance()
        elif last is None or (state.ballot, state.sequence) > (last.ballot, last.sequence):
            self._state, self._state_at = state, self.now
            self.replica.follow(state)
            self._follow()

    def _on_first_trigger(self, _: Peer, trigger: FirstTrigger) -> None:
        if round := self._round_of(trigger):
            round.on_first_trigger(trigger)
            self._advance()

    def _on_second_trigger(self, _: Peer, trigger: SecondTrigger) -> None:
        self.replica.commit(trigger.record)
        self._follow()

    def _on_offer(self, server: Peer, offer: Offer) -> None:
        if self.exchange and self._round_of(offer):
            self.exchange.on_offer(server.id, offer)

    def _on_proposal(self, server: Peer, proposal: Proposal) -> None:
        if server != self.me:
            self.replica.offer(proposal.ballot, proposal.record, {})

    def _on_status(self, sender: Peer, status: Status) -> None:
        if sender.role != "device":
            self._reporter.hurry()
        elif status.online:
            fresh = self.roster.on_hello(sender.id, status)
            self._releases.on_hello(sender.id, fresh)
            if fresh and self.round:
                self.round.on_reconnect(sender.id)
        elif self.roster.on_goodbye(sender.id, status) and self.round:
            self.round.on_goodbye(sender.id, bool(status.clean))
        self._advance()

    def _round_of(self, message: RoundMessage) -> Round | None:
        round = self.round
        return (
            round
            if round and (message.round, message.job) == (round.number, round.job.id)
            else None
        )

    def _on_request(self, sender: Peer, request: Request) -> None:
        device, round = self.roster.hear(sender.id), self._round_of(request)
        if round is None:
            self._turn_away(sender, request, "closed")
        elif device and round.on_request(sender.id, device, request):
            round.intake.tally.bytes_up += self._payload_size
            for pull in request.pulls:
                round.on_pull(sender.id, pull)
                if not (request.shared and round.convoy.join(sender.id, pull)):
                    self._on_device_pull(sender, pull)
        self._advance()

    def _on_decline(self, sender: Peer, decline: Decline) -> None:
        self.roster.hear(sender.id)
        if round := self._round_of(decline):
            round.admission.pass_over(sender.id)
            self._advance()

    def _on_announcement(self, sender: Peer, announcement: Announcement) -> None:
        device, round = self.roster.hear(sender.id), self._round_of(announcement)
        if device is None:
            return
        if round:
            round.intake.tally.bytes_up += self._payload_size
            round.on_announcement(sender.id, device, announcement)
        else:
            self._turn_away(sender, announcement, "late")
        if not round or round.sealed:  # its time still counts toward the next timer
            seconds = device.report(announcement.round, self.now)
            if self.round and not self.round.sealed:
                self.round.note_seconds(seconds)
            else:
                self._late_seconds = max(self._late_seconds, seconds)
        self._advance()

    def _turn_away(self, device: Peer, message: RoundMessage, reason: str) -> None:
        """Only if the round is known to be over: a new attempt may still want its update."""
        vote = self.replica.vote
        job = vote.committed.job if vote and vote.committed else None
        if vote and job and (job.id != message.job or job.round >= message.round or job.over):
            self.tell(
                device,
                Receipt(job=message.job, round=message.round, ballot=vote.promised, refused=reason),
            )

    def _on_pull(self, sender: Peer, pull: Pull) -> None:
        if sender.role == "device":
            if self.round:
                self.round.on_pull(sender.id, pull)
            self._on_device_pull(sender, pull)
        else:
            self._library.serve(sender, pull, self.exchange.blobs if self.exchange else {})

    def _on_device_pull(self, device: Peer, pull: Pull) -> None:
        if not (self.round and self.round.convoy.extend(device.id, pull)):
            self._library.serve_device(device, pull)

    def _on_chunk(self, sender: Peer, chunk: Chunk) -> None:
        if sender.role == "device":
            if self.round:
                self.round.intake.tally.bytes_up += self._payload_size
                self.round.intake.uploads.on_chunk(sender.id, chunk)
        elif not (self.exchange and self.exchange.on_chunk(sender, chunk)):
            self.replica.fetcher.on_chunk(sender, chunk)

    def _on_missing(self, sender: Peer, missing: Missing) -> None:
        self.replica.fetcher.on_missing(sender, missing)
