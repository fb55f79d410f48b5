"""This server's copy of the fleet's checkpoint, and its vote.

It takes one step on the disk at a time, toward what the leader's state asks: promise the ballot,
hold the committed record, store the proposal. What it lacks for a step, it pulls from its peers.
"""

import errno
import math
from collections.abc import Callable, Mapping
from functools import partial

from fedbus_core.blob import Blob, Buffer
from fedbus_core.brief import Brief
from fedbus_core.consensus.record import Record
from fedbus_core.consensus.vote import NO_BALLOT, Ballot, Vote
from fedbus_core.errors import FedbusError
from fedbus_core.job_state import JobState
from fedbus_core.machine.role import Role
from fedbus_core.protocol.control import State
from fedbus_core.protocol.topics import Peer
from fedbus_core.transfer.fetcher import Fetcher
from fedbus_fl_server.checkpoints.store import Gathered, Store

RETRY_SECONDS = 5.0
PRUNE_SECONDS = 0.5  # quick rounds share one pruning, and one sync of the history
STUCK_SECONDS = 120.0


class Replica:
    def __init__(self, role: Role, store: Store, changed: Callable[[], None]) -> None:
        self.vote: Vote | None = None
        self.holds: set[str] = set()  # ids of the vote's records whose blobs are all here
        self.blobs: dict[str, Buffer] = {}  # of those records, and of the one on its way
        self.brief: Brief | None = None  # the committed job's
        self.intact: Record | None = None
        self.trouble: str | None = None
        self.reloads = 0
        self.stored = 0  # counts the records that have been put on disk
        self.fetcher = Fetcher(role)
        self.store = store
        self._role, self._changed = role, changed
        self._state: State | None = None
        self._offered: tuple[Ballot, Record | None] = NO_BALLOT, None
        self._brief_blob: Blob | None = None
        self._fetching: tuple[Record, dict[str, Blob]] | None = None
        self._busy_since: float | None = None
        self._retry_at: float | None = None
        self._prune_at = math.inf

    def load(self) -> None:
        voter, store = f"server:{self._role.me.id}:{self._role.nonce()}", self.store

        def load() -> tuple[Vote, dict[str, Gathered], Record | None]:
            vote = store.load(voter)
            records = [record for record in (vote.committed, vote.proposal) if record]
            gathered = {r.id: store.gather(r, {}, history=r is vote.committed) for r in records}
            damaged = any(result.missing for result in gathered.values())
            return vote, gathered, store.intact() if damaged else None

        def loaded(result: tuple[Vote, dict[str, Gathered], Record | None]) -> None:
            self.vote, gathered, self.intact = result
            self.holds = {id for id, found in gathered.items() if not found.missing}
            self.blobs = {k: v for found in gathered.values() for k, v in found.found.items()}
            self._fetching = None
            self._step_done()

        self._busy_since = self._role.now
        self._role.work(load, loaded, self._failed)

    @property
    def committed(self) -> Record | None:
        return self.vote.committed if self.vote else None

    @property
    def job(self) -> JobState | None:
        return self.committed.job if self.committed else None

    def ever_committed(self, digest: str) -> bool:
        current = self.committed.blobs() if self.committed else ()
        return digest in self.store.committed or any(blob.digest == digest for blob in current)

    def ready_for(self, state: State) -> bool:
        return self.has(state.committed) and bool(self.vote and self.vote.promised == state.ballot)

    def has(self, record: Record | None) -> bool:
        """Whether this is the committed record here, whole and ready for a round."""
        own = self.committed
        if record is None or own is None or own.id != record.id or own.id not in self.holds:
            return False
        return not self.trouble and (own.job is None or own.job.brief == self._brief_blob)

    def follow(self, state: State) -> None:
        self._state = state
        step = state.step
        # The primary gets a submitted model from the operator, and the others from the primary.
        if step and step.proposal and (not step.operator or step.primary == self._role.me.id):
            self._offered = state.ballot, step.proposal
        self._advance()

    def offer(self, ballot: Ballot, record: Record, blobs: Mapping[str, Buffer]) -> None:
        last_ballot, last = self._offered
        if (ballot, record.serial) >= (last_ballot, last.serial if last else 0):
            self._offered = ballot, record
            self.blobs |= blobs
            self._advance()

    def commit(self, record_id: str) -> None:
        """A shortcut past the disk, when the proposal that was stored here is committed."""
        vote = self.vote
        record = vote.proposal if vote else None
        if not vote or not record or record.id != record_id or self._busy_since is not None:
            return
        if self.has(vote.committed) and record_id in self.holds and not self.trouble:
            if record.job and record.routine_after(vote.committed):
                self._adopt(vote.learn(record))
                append = partial(self._append_line, record)
                self._role.work(append, failed=self._failed, size=len(record.job.line))

    def _append_line(self, record: Record) -> None:
        assert record.job
        if not self.store.history.reach(record.job):
            raise OSError(f"{record.job.history_name} was changed from outside")

    def tick(self) -> None:
        self.fetcher.tick()
        now = self._role.now
        if self._role.due(self._prune_at):
            self._prune_at = math.inf
            self._role.work(self.store.prune, failed=self._failed)
        if self._busy_since is not None:
            if now - self._busy_since > STUCK_SECONDS and not self.trouble:
                self._set_trouble("its disk does not answer")
        elif self._retry_at is not None and self._role.due(self._retry_at):
            size = sum(map(len, self.blobs.values()))
            self._retry_at, self._busy_since = None, now
            self._role.work(
                partial(self.store.check_space, size), lambda _: self.load(), self._failed
            )

    def _advance(self) -> None:
        state = self._state
        if state and state.committed:
            self.commit(state.committed.id)
        vote = self.vote
        if not vote or self._busy_since is not None or self.trouble:
            return
        own = vote.committed
        if own and own.job and own.id in self.holds and own.job.brief != self._brief_blob:
            self._open_brief(own.job.brief)
            return
        if not state or state.ballot < vote.promised:
            return
        committed, (ballot, proposal) = state.committed, self._offered
        if state.ballot > vote.promised:
            self._store(vote.promise(state.ballot), None)
        elif committed and committed.supersedes(own):
            self._store(vote.learn(committed), committed)
        elif own and own.id not in self.holds:
            self._store(vote, own)
        elif proposal and vote.can_accept(ballot, proposal) and proposal.related(own):
            self._store(vote.accept(proposal), proposal)
        else:
            self._fetching = None
            self.fetcher.keep_only(())

    def _store(self, vote: Vote, record: Record | None) -> None:
        """Write the vote, once all that the record names is on disk."""
        if record and self._fetching and self._fetching[0].id == record.id and self._fetch():
            return
        have, store = dict(self.blobs), self.store

        def write() -> Gathered:
            history = record is vote.committed
            gathered = store.gather(record, have, history=history) if record else Gathered()
            if not gathered.missing:
                store.save(vote)
            return gathered

        def written(gathered: Gathered) -> None:
            self.blobs |= gathered.found
            if record and gathered.missing:
                self._fetching = record, gathered.missing
                if record.job:
                    self.blobs.pop(record.job.history.digest, None)
                self._forget_unused()
            else:
                if record:
                    self.holds.add(record.id)
                    self.stored += 1
                    self._fetching = None
                self._adopt(vote)
                self._prune_at = min(self._prune_at, self._role.now + PRUNE_SECONDS)
                self._role.wake(self._prune_at)
            self._step_done()

        self._busy_since = self._role.now
        self._role.work(write, written, self._failed)

    def _fetch(self) -> bool:
        """Whether anything is still on its way."""
        assert self._fetching and self._state
        missing = {
            n: blob for n, blob in self._fetching[1].items() if blob.digest not in self.blobs
        }
        self.fetcher.keep_only(missing)
        sources = self._sources(self._state, self._fetching[0])
        for name, blob in missing.items() if sources else ():
            self.fetcher.want(blob, sources, partial(self._fetched, blob), name=name)
        return bool(missing)

    def _sources(self, state: State, record: Record) -> list[Peer]:
        step, me = state.step, self._role.me.id
        if step and step.operator and step.primary == me and step.proposal == record:
            return [Peer("operator", step.operator)]
        ids = [*([step.primary] if step else []), *state.servers]
        return [Peer("server", id) for id in dict.fromkeys(ids) if id != me]

    def _fetched(self, blob: Blob, data: Buffer) -> None:
        self.blobs[blob.digest] = data
        self._advance()

    def _open_brief(self, blob: Blob) -> None:
        def opened(brief: Brief) -> None:
            self.brief, self._brief_blob = brief, blob
            self._step_done()

        self._busy_since = self._role.now
        self._role.work(partial(Brief.decode, self.blobs[blob.digest]), opened)

    def _adopt(self, vote: Vote) -> None:
        self.vote = vote
        self.holds &= {record.id for record in (vote.committed, vote.proposal) if record}
        if vote.committed and vote.committed.id in self.holds:
            self.intact = None
        self._forget_unused()

    def _forget_unused(self) -> None:
        assert self.vote
        offered = self._offered[1]
        if offered and self.vote.committed and offered.position <= self.vote.committed.position:
            offered = None
        records = [self.vote.committed, self.vote.proposal, offered]
        used = {blob.digest for record in records if record for blob in record.blobs()}
        if self._fetching:
            used |= {blob.digest for blob in self._fetching[0].blobs()}
            used |= {blob.digest for blob in self._fetching[1].values()}
        self.blobs = {digest: data for digest, data in self.blobs.items() if digest in used}

    def _step_done(self) -> None:
        self._busy_since = None
        if self.trouble and self._retry_at is None:
            self.trouble, self.reloads = None, self.reloads + 1
        self._advance()
        self._changed()

    def _failed(self, error: Exception) -> None:
        if not isinstance(error, OSError):
            raise error
        if self.vote is None and error.errno != errno.ENOSPC:
            raise FedbusError(f"Cannot use the state folder: {error}.")
        self._busy_since, self._retry_at = None, self._role.now + RETRY_SECONDS
        self._set_trouble(f"it cannot write to its state folder ({error.strerror or error})")

    def _set_trouble(self, trouble: str) -> None:
        if trouble != self.trouble:
            self._role.log.error("out of the job until this is mended", trouble=trouble)
        self.trouble = trouble
        self._changed()
