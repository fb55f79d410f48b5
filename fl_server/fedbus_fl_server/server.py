"""The server: routes each event to the part that it concerns."""

import os
import time
from collections.abc import Callable
from random import Random

from fedbus_core import limits
from fedbus_core.blob import Blob
from fedbus_core.machine.folder import Folder
from fedbus_core.machine.role import Role
from fedbus_core.protocol.control import (
    SILENCE,
    FirstTrigger,
    Offer,
    Proposal,
    SecondTrigger,
    State,
)
from fedbus_core.protocol.device import Announcement, Decline, Request, Status
from fedbus_core.protocol.operator import CensusQuery
from fedbus_core.protocol.topics import Peer, Topics, check_id
from fedbus_core.protocol.transfer import Chunk, Missing, Pull
from fedbus_core.transfer.sender import Sender
from fedbus_fl_server.aggregation.privacy import Entropy
from fedbus_fl_server.checkpoints.archive import Archive
from fedbus_fl_server.checkpoints.replica import Replica
from fedbus_fl_server.checkpoints.store import KEEP, Store
from fedbus_fl_server.devices.eligibility import Eligibility
from fedbus_fl_server.devices.listing import census
from fedbus_fl_server.devices.releases import Releases
from fedbus_fl_server.devices.roster import Roster
from fedbus_fl_server.heartbeat import Heartbeat
from fedbus_fl_server.reception import Reception
from fedbus_fl_server.round.exchange import Exchange
from fedbus_fl_server.round.proposal import Evaluator, Primary
from fedbus_fl_server.round.round import Round
from fedbus_fl_server.station import Station
from fedbus_fl_server.transfer.blob_server import BlobServer
from fedbus_fl_server.transfer.sketches import Sketches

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
        judge: Evaluator | None = None,
        clock: Callable[[], float] = time.time,
        entropy: Entropy = os.urandom,
        random: Random | None = None,
    ) -> None:
        super().__init__(Peer("server", id), topics, random)
        self.site = check_id(site, "the name of a site")
        self.roster = Roster(self)
        self.uplink = Sender(self, largest_chunk)
        self.replica = Replica(self, Store(folder, keep), self._follow)
        self.exchange: Exchange | None = None
        self._sketches = Sketches(self, self._follow)
        self._library = BlobServer(self, folder, self.replica, self._sketches, self.uplink)
        self._archive = Archive(self, folder, self._peers)
        self._releases = Releases(self, self.roster)
        self._reporter = Heartbeat(self, site, self.roster, self.replica)
        self._station = Station(
            self, folder, self.roster, self.uplink, self._library, self._sketches, self._advance
        )
        self._reception = Reception(self._station, self.replica, self._releases)
        self._primary = Primary(judge, clock, entropy)
        self._restricted_by: object = None
        self._revoked: Blob | None = None
        self._state: State | None = None
        self._state_at = 0.0
        self._leaderless = False
        self._stop_by: float | None = None
        self.handle(State, self._on_state)
        self.handle(FirstTrigger, self._on_first_trigger)
        self.handle(SecondTrigger, self._on_second_trigger)
        self.handle(Offer, self._on_offer)
        self.handle(Proposal, self._on_proposal)
        self.handle(Status, self._on_status)
        self.handle(Request, self._reception.on_request)
        self.handle(Decline, self._reception.on_decline)
        self.handle(Announcement, self._reception.on_announcement)
        self.handle(Pull, self._on_pull)
        self.handle(Chunk, self._on_chunk)
        self.handle(Missing, self._on_missing)
        self.handle(CensusQuery, self._on_census_query)

    @property
    def round(self) -> Round | None:
        return self._reception.round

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
        if not payload or (heard := self.read(topic, payload)) is None:
            return
        sender, message = heard
        if sender.role == "device":
            if sender.id in self.roster.revoked:
                return
            if not retained:
                self._reception.count_bytes(len(payload))
            elif isinstance(message, Status):
                self.roster.on_retained(sender.id, message)
        if not retained:
            self.dispatch(sender, message)
            self._advance()

    def on_stop(self) -> None:
        self._reporter.leaving, self._stop_by = True, self.now + HAND_OVER_SECONDS
        self._advance()

    def tick(self) -> None:
        self.wake(self.now + (ROUND_TICK if self.round else IDLE_TICK))
        self.replica.tick()
        if self.connected:
            lasting = self.roster, self.uplink, self._releases, self._archive
            for part in (*lasting, self.round, self.exchange):
                if part:
                    part.tick()
            leaderless = self.now - self._state_at > SILENCE
            if leaderless and not self._leaderless:
                self._releases.follow(None, [])
                self.log.warning("waiting", what="a leader. Start one with `fedbus coordinator`")
            self._leaderless = leaderless
        self._advance()

    def _follow(self) -> None:
        """Bring the round into line with the leader's state and the checkpoint."""
        state, replica = self._state, self.replica
        if self.round and not self.round.is_for(replica.job):
            self._drop_round()
        if state is None:
            self._advance()
            return
        ready = replica.ready_for(state)
        if ready:
            self._restrict_roster()
            self._archive.follow(replica.job)
        if not (ready and self._join_round(state)) and self.round:
            self.round.suspend()
            self._close_exchange()
        working = [id for id, s in state.servers.items() if s.site == self.site and not s.trouble]
        # A step that waits may have lost its quorum, and then the record may be stale.
        stuck = state.step and not state.step.round and state.waiting
        settled = state.committed if ready and state.settled and not stuck else None
        self._releases.follow(settled.released if settled else None, working)
        self._advance()

    def _restrict_roster(self) -> None:
        job, record, blobs = self.replica.job, self.replica.committed, self.replica.blobs
        if (key := job and (job.id, job.ledger)) != self._restricted_by:
            self._restricted_by = key
            self.roster.restrict(Eligibility(job, blobs))
        if record and record.revoked and record.revoked != self._revoked:
            self._revoked = record.revoked
            self.roster.revoke(frozenset(str(blobs[record.revoked.digest], "latin-1").split()))

    def _join_round(self, state: State) -> bool:
        """Whether this server takes part in an open round."""
        base, step, brief = state.committed, state.step, self.replica.brief
        member = step.servers.get(self.me.id) if step else None
        if not (base and base.job and brief and step and step.round and member):
            return False
        model = self.replica.blobs[base.job.weights.digest]
        if (member.session, member.reloads) != (self.session, self.replica.reloads):
            return False
        if not self._sketches.prepare(base.job, brief, model):
            return False
        round = last = self.round
        if round and round.ballot != state.ballot:
            self._close_exchange()
            if not round.admission.stays_home(round.site_servers(step)):
                self._drop_round()
                round = None
        if round is None:
            round = Round(self._station, base.job, step.round.duty, brief, model)
            round.opened = last.opened if last else self.now
            self._reception.open(round)
            self.wake(self.now + ROUND_TICK)
        round.follow(state.ballot, step, step.round)
        if self.exchange is None:
            self.exchange = Exchange(self, round, base, step, self.replica, self._primary)
        return True

    def _close_exchange(self) -> None:
        if self.exchange:
            self.exchange.close()
        self.exchange = None

    def _drop_round(self) -> None:
        if self.round:
            self.round.close()
        self._reception.round = None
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
        elif last is None or (state.ballot, state.sequence) > (last.ballot, last.sequence):
            self._state, self._state_at = state, self.now
            self.replica.follow(state)
            self._follow()

    def _on_first_trigger(self, _: Peer, trigger: FirstTrigger) -> None:
        if round := self._reception.round_of(trigger):
            round.on_first_trigger(trigger)

    def _on_second_trigger(self, _: Peer, trigger: SecondTrigger) -> None:
        self.replica.commit(trigger.record)
        self._follow()

    def _on_offer(self, server: Peer, offer: Offer) -> None:
        if self.exchange and self._reception.round_of(offer):
            self.exchange.on_offer(server.id, offer)

    def _on_proposal(self, server: Peer, proposal: Proposal) -> None:
        if server != self.me:
            self.replica.offer(proposal.ballot, proposal.record, {})

    def _on_status(self, sender: Peer, status: Status) -> None:
        if sender.role == "device":
            self._reception.on_status(sender.id, status)
        else:
            self._reporter.hurry()

    def _on_pull(self, sender: Peer, pull: Pull) -> None:
        if sender.role == "device":
            self._reception.on_pull(sender, pull)
        elif sender.role == "operator":
            self._library.serve_operator(sender, pull)
        else:
            self._library.serve(sender, pull, self.exchange.blobs if self.exchange else {})

    def _on_chunk(self, sender: Peer, chunk: Chunk) -> None:
        if sender.role == "device":
            self._reception.on_chunk(sender, chunk)
        elif not (self.exchange and self.exchange.on_chunk(sender, chunk)):
            self.replica.fetcher.on_chunk(sender, chunk)
            self._archive.fetcher.on_chunk(sender, chunk)

    def _on_missing(self, sender: Peer, missing: Missing) -> None:
        self.replica.fetcher.on_missing(sender, missing)
        self._archive.fetcher.on_missing(sender, missing)

    def _on_census_query(self, _: Peer, query: CensusQuery) -> None:
        page = census(self.roster, self.site, query.after, self.uplink.chunk, self.now)
        self.publish(self.topics.census(self.me.id), page)

    def _peers(self) -> list[Peer]:
        servers = self._state.servers if self._state else ()
        return [Peer("server", id) for id in servers if id != self.me.id]
