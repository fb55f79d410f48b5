"""The server: routes each event to the part that it concerns."""

import os
import time
from collections.abc import Callable
from random import Random

from fedbus_core import limits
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
from fedbus_core.protocol.device import Announcement, Decline, Request, RoundMessage, Status
from fedbus_core.protocol.operator import DeviceListQuery, SettingsQuery
from fedbus_core.protocol.secure import Noted, StreamSum
from fedbus_core.protocol.topics import Peer, Topics, check_id
from fedbus_core.protocol.transfer import Chunk, Missing, Pull
from fedbus_core.secure.holders import Vouch
from fedbus_core.secure.key_holder import KeyHolder
from fedbus_core.transfer.sender import Sender
from fedbus_fl_server.aggregation.privacy import Entropy
from fedbus_fl_server.checkpoints.archive import Archive
from fedbus_fl_server.checkpoints.replica import Replica
from fedbus_fl_server.checkpoints.store import KEEP, Store
from fedbus_fl_server.devices.listing import list_devices
from fedbus_fl_server.devices.releases import ReleaseOffers
from fedbus_fl_server.devices.roster import Hello, Roster
from fedbus_fl_server.heartbeat import Heartbeat
from fedbus_fl_server.job import ActiveJob
from fedbus_fl_server.kinds.kind import Evaluate, Host
from fedbus_fl_server.kinds.table import read_brief
from fedbus_fl_server.round.round import Round
from fedbus_fl_server.transfer.blob_server import BlobServer
from fedbus_fl_server.transfer.viewing import Viewable

ROUND_TICK = 0.1
IDLE_TICK = 1.0
HAND_OVER_SECONDS = 3.0


class Server(Role):
    """Follows the leader's state: it stores each record, and takes part in each round."""

    def __init__(
        self,
        id: str,
        topics: Topics,
        folder: Folder,
        *,
        site: str = "default",
        keep: int = KEEP,
        largest_chunk: int = limits.CHUNK_BYTES,
        evaluate: Evaluate | None = None,
        vouch: Vouch | None = None,
        clock: Callable[[], float] = time.time,
        entropy: Entropy = os.urandom,
        random: Random | None = None,
    ) -> None:
        super().__init__(Peer("server", id), topics, random)
        self.site = check_id(site, "the name of a site")
        self.roster = Roster(self)
        self.replica = Replica(self, Store(folder, keep), read_brief, self._follow)
        self.jobs: dict[str, ActiveJob] = {}
        self.job: ActiveJob | None = None  # whose turn it is
        self._folder, self._host = folder, Host(evaluate, clock, entropy, site)
        self._sender = Sender(self, largest_chunk)
        self._blob_server = BlobServer(self, folder, self.replica, self._sender)
        self._archive = Archive(self, folder, self._peers)
        self._releases = ReleaseOffers(self, self.roster)
        self.holder = KeyHolder(self, folder, vouch, self._advance, lambda: self.replica.blobs)
        self._heartbeat = Heartbeat(
            self, site, self.roster, self.replica, self._releases, self.holder
        )
        self._state: State | None = None
        self._state_at = 0.0
        self._leaderless = self._will_advance = False
        self._stop_by: float | None = None
        self.handle(State, self._on_state)
        self.handle(FirstTrigger, self._on_first_trigger)
        self.handle(SecondTrigger, self._on_second_trigger)
        self.handle(Offer, self._on_offer)
        self.handle(Proposal, self._on_proposal)
        self.handle(Noted, self._on_noted)
        self.handle(StreamSum, self._on_stream_sum)
        self.handle(Status, self._on_status)
        self.handle(Request, self._on_request)
        self.handle(Decline, self._on_decline)
        self.handle(Announcement, self._on_announcement)
        self.handle(Pull, self._on_pull)
        self.handle(Chunk, self._on_chunk)
        self.handle(Missing, self._on_missing)
        self.handle(DeviceListQuery, self._on_device_list_query)
        self.handle(SettingsQuery, self._on_settings_query)

    @property
    def round(self) -> Round | None:
        return self.job.round if self.job else None

    def on_start(self) -> None:
        self.holder.load()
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
        self._sender.on_connect()
        self._heartbeat.on_connect()
        self.replica.fetcher.resume()
        self.tick()

    def on_message(self, topic: str, payload: bytes, retained: bool) -> None:
        if not payload or (heard := self.read(topic, payload)) is None:
            return
        sender, message = heard
        if sender.role == "device":
            if sender.id in self.roster.revoked:
                return
            if retained and isinstance(message, Status):
                self.roster.on_retained(sender.id, message)
            elif not retained and (round := self.round):
                round.count_upload(len(payload))
        if not retained:
            self.dispatch(sender, message)
            if sender.role == "device":
                self._advance_soon()
            else:
                self._advance()

    def on_stop(self) -> None:
        self._stop_by = self.now + HAND_OVER_SECONDS
        self._heartbeat.leave()
        self._advance()

    def tick(self) -> None:
        self.wake(self.now + (ROUND_TICK if self.round else IDLE_TICK))
        self.replica.tick()
        self.holder.tick()
        if self.connected:
            for part in (self.roster, self._sender, self._releases, self._archive, self.job):
                if part:
                    part.tick()
            leaderless = self.now - self._state_at > SILENCE
            if leaderless and not self._leaderless:
                self._releases.follow(None, [])
                self.log.warning("waiting", what="a leader. Start one with `fedbus coordinator`")
            self._leaderless = leaderless
        self._advance()

    def _follow(self) -> None:
        """Bring all parts into line with the leader's state and this server's checkpoint."""
        state, replica = self._state, self.replica
        self._follow_job()
        ready = state is not None and replica.ready_for(state)
        if state and state.committed and ready:
            self.roster.follow(state.committed, replica.blobs)
            self._archive.follow(state.committed)
        if self.job and state and state.committed and state.step and ready and self._in(state):
            take_part = self.job.join if state.step.round else self.job.unmask
            take_part(state.ballot, state.committed, state.step)
            self.wake(self.now + ROUND_TICK)
        elif self.job:
            self.job.suspend()
        if state:
            self._follow_releases(state, ready)
        self._advance()

    def _follow_job(self) -> None:
        record = self.replica.committed
        for id, active in list(self.jobs.items()):
            job = record.find(id) if record else None
            if job and job.round > active.last_round:
                active.last_round = job.round
                self.log.info("round over", job=id, round=job.round, model=job.weights.digest)
            if job and record and job is record.job:
                active.follow(job)
            else:
                active.drop_round()
            if job is None:
                del self.jobs[id]
        for job in record.jobs if record and self.replica.has(record) else ():
            if job.id not in self.jobs:
                parts = self._folder, self.roster, self.replica, self._sender, self._blob_server
                calls = self._follow, self._advance_soon
                self.jobs[job.id] = ActiveJob(self, job, self._host, *parts, *calls)
        self.job = self.jobs.get(record.job.id) if record and record.job else None

    def _in(self, state: State) -> bool:
        """Whether the open round, or its unmasking, counts on this server as it is now."""
        step = state.step
        unmasks = step and step.holders is not None and step.primary == self.me.id
        member = step.servers.get(self.me.id) if step and (step.round or unmasks) else None
        own = self.session, self.replica.reloads
        return member is not None and (member.session, member.reloads) == own

    def _follow_releases(self, state: State, ready: bool) -> None:
        working = [id for id, s in state.servers.items() if s.site == self.site and not s.trouble]
        # Without a quorum, a newer record may exist that takes a release back.
        stuck = state.reason and state.reason.needs_recovery
        sure = state.settled and not stuck and (ready or state.committed is None)
        releases = state.committed.releases if state.committed else ()
        self._releases.follow(releases if sure else None, working)

    def _advance_soon(self) -> None:
        """Once for all devices whose messages have arrived together."""
        if not self._will_advance:
            self._will_advance = True
            self.soon(self._advance)

    def _advance(self) -> None:
        self._will_advance = False
        if self.job:
            self.job.advance()
        self._heartbeat.report(self._state, self.job, self.jobs.values())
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
            self._heartbeat.hurry()
        elif last is None or (state.ballot, state.sequence) > (last.ballot, last.sequence):
            self._state, self._state_at = state, self.now
            self.replica.follow(state)
            self.holder.follow(state)
            self._follow()

    def _on_first_trigger(self, leader: Peer, trigger: FirstTrigger) -> None:
        if self.job:
            self.job.on_first_trigger(leader, trigger)

    def _on_second_trigger(self, _: Peer, trigger: SecondTrigger) -> None:
        self.replica.commit(trigger.record)
        self._follow()

    def _on_offer(self, server: Peer, offer: Offer) -> None:
        if self.job:
            self.job.on_offer(server, offer)

    def _on_noted(self, holder: Peer, noted: Noted) -> None:
        if self.job:
            self.job.on_noted(holder, noted)

    def _on_stream_sum(self, holder: Peer, answer: StreamSum) -> None:
        if self.job:
            self.job.on_stream_sum(holder, answer)

    def _on_proposal(self, server: Peer, proposal: Proposal) -> None:
        if server != self.me:
            self.replica.offer(proposal.ballot, proposal.record, {})

    def _on_status(self, sender: Peer, status: Status) -> None:
        if sender.role != "device":
            self._heartbeat.hurry()
        elif status.online:
            hello = self.roster.on_hello(sender.id, status)
            self._releases.on_hello(sender.id, fresh=hello != Hello.REPEATED)
            if hello == Hello.RESTARTED and self.job:
                self.job.on_restart(sender.id)
            if hello != Hello.REPEATED and self.round:
                self.round.on_reconnect(sender.id)
        elif self.roster.on_goodbye(sender.id, status) and self.round:
            self.round.on_goodbye(sender.id, bool(status.clean))

    def _on_request(self, device: Peer, request: Request) -> None:
        if self.roster.hear(device.id) and (job := self._job_of(request)):
            job.on_request(device, request)

    def _on_decline(self, device: Peer, decline: Decline) -> None:
        if self.roster.hear(device.id) and (job := self._job_of(decline)):
            job.on_decline(device, decline)

    def _on_announcement(self, device: Peer, announcement: Announcement) -> None:
        if self.roster.hear(device.id) and (job := self._job_of(announcement)):
            job.on_announcement(device, announcement)

    def _on_pull(self, sender: Peer, pull: Pull) -> None:
        if sender.role == "operator":
            self._blob_server.serve_operator(sender, pull)
        elif sender.role == "viewer":
            self._blob_server.serve_viewer(sender, pull, self._viewable())
        elif sender.role == "server":
            offered = self.job.offered if self.job else {}
            self._blob_server.serve(sender, pull, {**offered, **self.holder.blobs})
        elif sender.role == "coordinator":
            self._blob_server.serve_key_holder(sender, pull)
        elif self.job:
            self.job.on_pull(sender, pull)
        else:
            self._blob_server.serve_device(sender, pull, {})

    def _on_chunk(self, sender: Peer, chunk: Chunk) -> None:
        if not (self.job and self.job.on_chunk(sender, chunk)):
            self.replica.fetcher.on_chunk(sender, chunk)
            self._archive.fetcher.on_chunk(sender, chunk)
            self.holder.fetcher.on_chunk(sender, chunk)

    def _on_missing(self, sender: Peer, missing: Missing) -> None:
        self.replica.fetcher.on_missing(sender, missing)
        self._archive.fetcher.on_missing(sender, missing)
        self.holder.fetcher.on_missing(sender, missing)

    def _on_device_list_query(self, _: Peer, query: DeviceListQuery) -> None:
        page = list_devices(self.roster, self.site, query.after, self._sender.chunk, self.now)
        self.publish(self.topics.census(self.me.id), page)

    def _on_settings_query(self, sender: Peer, query: SettingsQuery) -> None:
        self._blob_server.serve_settings(sender, query, self._viewable())

    def _viewable(self) -> list[Viewable]:
        records = self.replica.committed, self._state.committed if self._state else None
        return [Viewable.of(records), self._archive.viewable]

    def _job_of(self, message: RoundMessage) -> ActiveJob | None:
        """Any job can turn away what is for one that has gone."""
        return self.jobs.get(message.job, self.job)

    def _peers(self) -> list[Peer]:
        servers = self._state.servers if self._state else ()
        return [Peer("server", id) for id in servers if id != self.me.id]
