"""The coordinator: a standby that watches the leader, or the leader."""

import math
import time
from collections.abc import Callable
from random import Random

from fedbus_coordinator.alerts import alerts
from fedbus_coordinator.consensus.proposer import Proposer
from fedbus_coordinator.consensus.witness import Witness
from fedbus_coordinator.holders import choose_holders
from fedbus_coordinator.leader import Leader
from fedbus_coordinator.membership import Membership
from fedbus_core.consensus.record import Record
from fedbus_core.consensus.vote import NO_BALLOT, Ballot
from fedbus_core.machine.folder import Folder
from fedbus_core.machine.role import Role
from fedbus_core.protocol import features
from fedbus_core.protocol.control import HEARTBEAT, SILENCE, Report, State
from fedbus_core.protocol.device import Status
from fedbus_core.protocol.operator import Command, Holders, HoldersQuery, Query
from fedbus_core.protocol.topics import Peer, Topics
from fedbus_core.protocol.transfer import Chunk, Missing, Pull
from fedbus_core.protocol.wire import RECORDS_VERSION
from fedbus_core.secure.holders import IsRevoked, Vouch
from fedbus_core.secure.key_holder import KeyHolder
from fedbus_core.transfer.sender import PendingSend

TICK = 0.25
LISTEN_SECONDS = 0.4  # for a leader to answer a newcomer
TURN_SECONDS = 0.4  # between one standby's bid for the lead and the next one's


class Coordinator(Role):
    """Stands by while another leads, and takes the lead when none does.

    A daemon has a `folder`, and may vote and hold keys. One inside a server has that server as its
    `host`.
    """

    def __init__(
        self,
        id: str,
        topics: Topics,
        *,
        folder: Folder | None = None,
        host: str | None = None,
        vouch: Vouch | None = None,
        is_revoked: IsRevoked | None = None,
        clock: Callable[[], float] = time.time,
        random: Random | None = None,
    ) -> None:
        super().__init__(Peer("coordinator", id), topics, random)
        self.members = Membership(self)
        self.witness = Witness(self, folder, self._on_vote) if folder else None
        self.holder = KeyHolder(self, folder, vouch, self._on_key) if folder else None
        self.leader: Leader | None = None
        self._host, self._clock, self._is_revoked = host, clock, is_revoked
        self._highest = NO_BALLOT
        self._committed: Record | None = None
        self._state: State | None = None  # the newest, whoever's
        self._vacant_at = 0.0  # when the lead counts as free, on the membership's clock
        self._state_asked = False  # someone is new or behind, and should hear the state now
        self._sequence = 0
        self._spoke_at = self._reported_at = 0.0
        self._shown: object = None
        self._published = b""
        self._proofs_until = -math.inf
        self._hears_servers = False  # in its inbox, which only a key holder needs
        self.handle(Report, self._on_report)
        self.handle(State, self._on_state)
        self.handle(Status, self._on_status)
        self.handle(Query, self._on_query)
        self.handle(Command, self._on_command)
        self.handle(HoldersQuery, self._on_holders_query)
        if self.holder:
            self.handle(Pull, self._on_pull)
            self.handle(Chunk, self._on_chunk)
            self.handle(Missing, self.holder.fetcher.on_missing)

    def on_start(self) -> None:
        if self.witness:
            self.witness.load()
        if self.holder:
            self.holder.load()

    def on_connect(self) -> None:
        super().on_connect()
        topics = self.topics
        self.subscribe(topics.state, topics.report("+", "+"), topics.command("+"))
        self.subscribe(topics.status("server", "+"), topics.status("coordinator", "+"))
        self._hears_servers = False
        self.members.reset()
        self._vacant_at = LISTEN_SECONDS
        self.say(online=True)
        self._report()
        self.wake(self.now + LISTEN_SECONDS)

    def on_disconnect(self) -> None:
        super().on_disconnect()
        self._step_down()

    def on_message(self, topic: str, payload: bytes, retained: bool) -> None:
        if payload != self._published:  # the broker hands a leader its own state
            super().on_message(topic, payload, retained)

    def on_dropped(self, topic: str, reason: str) -> None:
        super().on_dropped(topic, reason)
        sender = self.topics.sender(topic)
        if reason == "other_version" and sender and topic == self.topics.report(*sender):
            self.members.note_other_version(sender)

    def tick(self) -> None:
        if not self.connected:
            return
        self.members.tick()
        if self.holder:
            self.holder.tick()
        self.wake(self.now + TICK)
        self._advance()
        if self.due(self._reported_at + HEARTBEAT):
            self._report()

    def _advance(self) -> None:
        if not self.leader and self.connected and not self.stopped:
            self._bid()
        if leader := self.leader:
            leader.advance()
            changed = self._summary(leader) != self._shown
            urgent = leader.take_change() or self._state_asked
            if urgent or self.due(self._spoke_at + (TICK if changed else HEARTBEAT)):
                self._publish_state(leader)

    def _bid(self) -> None:
        """Take a free lead. Standbys go in the order of their ids, so that they rarely clash."""
        others = self.members.coordinators.keys() - {self._highest.leader}
        turn = sum(id < self.me.id for id in others)
        if self.members.clock < self._vacant_at + turn * TURN_SECONDS:
            return
        if self.witness and not self.witness.vote:
            return
        self._highest = Ballot(self._highest.term + 1, self.me.id, self.nonce(), 1)
        proposer = Proposer(self._highest, self._committed)
        self.leader = Leader(self, proposer, self.members, self.witness, self._host, self._clock)
        self.log.info("leading", term=self._highest.term)

    def _step_down(self) -> None:
        if self.leader:
            self._committed, self.leader = self.leader.committed, None
            self.log.info("standing by")

    def _see(self, ballot: Ballot, committed: Record | None) -> None:
        """Learn from another's ballot and record. A higher term ends this one's lead."""
        if ballot > self._highest and not ballot.same_term(self._highest):
            self._step_down()
            self._highest = ballot
            self._vacant_at = self.members.clock + LISTEN_SECONDS
            if ballot.leader == self.me.id:  # its own, from before a restart, so no leader is left
                self._vacant_at = min(self._vacant_at, LISTEN_SECONDS)
        if committed and self.leader:
            self.leader.learn(committed)
        elif committed and committed.supersedes(self._committed):
            self._committed = committed

    def _on_report(self, sender: Peer, report: Report) -> None:
        if sender == self.me or not self.members.note(sender, report):
            return
        if report.vote:
            self._see(report.vote.promised, report.vote.committed)
        self._advance()

    def _on_state(self, _: Peer, state: State) -> None:
        self._see(state.ballot, None)
        if self.leader:
            self._state_asked |= not state.ballot.same_term(self._highest)
        elif state.ballot.same_term(self._highest) and state.leader != self.me.id:
            last = self._state
            if last and (state.ballot, state.sequence) <= (last.ballot, last.sequence):
                return
            self._state, self._committed = state, state.committed or self._committed
            self._vacant_at = self.members.clock + SILENCE
            self._follow(state)

    def _follow(self, state: State) -> None:
        if self.witness:
            self.witness.follow(state)
        job = state.committed.job if state.committed else None
        if self.holder and job and job.secure and not job.over and not self._hears_servers:
            self._hears_servers = True
            self.subscribe(self.topics.inbox(self.me, "server", "+"))
        if self.holder:
            wanted_before = self.holder.proof_wanted
            self.holder.follow(state)
            if self.holder.proof_wanted and not wanted_before:
                self._report()

    def _on_status(self, sender: Peer, status: Status) -> None:
        if sender.role == "device" or sender == self.me:
            return
        if status.online:
            if self.leader:
                self._state_asked = True
            else:
                self._report()
        else:
            self.members.end(sender, status.session)
            state = self._state
            hosted = state is not None and sender == Peer("server", state.host or "")
            if state and (state.leader_session == status.session or (hosted and not status.clean)):
                self._vacant_at = self.members.clock
        self._advance()

    def _on_query(self, _: Peer, query: Query) -> None:
        if self.leader:
            self._publish_state(self.leader)

    def _on_command(self, operator: Peer, command: Command) -> None:
        if self.leader:
            self.leader.on_command(operator, command)
            self._advance()

    def _on_holders_query(self, operator: Peer, query: HoldersQuery) -> None:
        """The operator asks again, and by then the daemons have sent their proofs."""
        if self.leader:
            self._proofs_until = self.now + SILENCE
            self._publish_state(self.leader)
            if (holders := choose_holders(self.members, self._is_revoked)) is not None:
                self.tell(operator, Holders(holders=holders))

    def _on_pull(self, primary: Peer, pull: Pull) -> None:
        if self.holder and (data := self.holder.blobs.get(pull.name)) is not None:
            for payload in PendingSend.of(pull, data).payloads(pull.chunk):
                self.publish(self.inbox(primary), payload)

    def _on_chunk(self, server: Peer, chunk: Chunk) -> None:
        if self.holder:
            self.holder.fetcher.on_chunk(server, chunk)

    def _on_key(self) -> None:
        self._report()
        self._advance()

    def _on_vote(self) -> None:
        assert self.witness and self.witness.vote
        self._see(self.witness.vote.promised, self.witness.vote.committed)
        if not self.leader:
            self._report()
        self._advance()

    def _report(self) -> None:
        self._sequence += 1
        self._reported_at = self.now
        vote = self.witness.vote if self.witness else None
        report = Report(
            session=self.session,
            sequence=self._sequence,
            features=features.OF_DAEMONS,
            vote=vote,
            **(self.holder.reported() if self.holder else {}),
        )
        self.members.own = report
        self.publish(self.topics.report(*self.me), report)

    def _summary(self, leader: Leader) -> object:
        """What a watcher would want to see change."""
        views = [server.view for server in self.members.servers.values()]
        waits = leader.waiting, leader.other_reasons
        return waits, leader.round and leader.round.counter, leader.step, views

    def _publish_state(self, leader: Leader) -> None:
        committed, job, step = leader.committed, leader.job, leader.step
        if step and leader.round:
            step = step.model_copy(update={"round": leader.round.describe()})
        coordinators = tuple(sorted({self.me.id, *self.members.coordinators}))
        present = leader.proposer.present(leader.votes())
        if leader.waiting and leader.waiting != (self._state and self._state.reason):
            self.log.info("waiting", what=leader.waiting.text)
        self._sequence += 1
        self._state = State(
            job=job.id if job else None,
            phase=job.phase if job else "idle",
            round=job.round + (job.phase == "running") if job else 0,
            digest=job.weights.digest if job else None,
            reason=leader.waiting,
            reasons=leader.other_reasons or None,
            alerts=alerts(committed, self.members, present, len(coordinators)),
            leader=self.me.id,
            devices_online=leader.schedule.online,
            servers={id: report.view for id, report in sorted(self.members.servers.items())},
            coordinators=coordinators,
            records=RECORDS_VERSION,
            ballot=leader.ballot,
            sequence=self._sequence,
            leader_session=self.session,
            host=self._host,
            settled=leader.settled,
            proofs_wanted=True if self.now < self._proofs_until else None,
            step=step,
            committed=committed,
        )
        self._published = self._state.encode()
        self.publish(self.topics.state, self._published, retain=True)
        self._state_asked, self._shown, self._spoke_at = False, self._summary(leader), self.now
        self._follow(self._state)
