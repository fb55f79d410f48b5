"""A coordinator daemon's vote. It stores records, and no models."""

from collections.abc import Callable

from fedbus_core.consensus.vote import Vote
from fedbus_core.errors import FedbusError
from fedbus_core.machine.folder import Folder
from fedbus_core.machine.role import Role
from fedbus_core.machine.stored import Damaged, frame, unframe
from fedbus_core.protocol.control import State

FILE = "vote"
RETRY_SECONDS = 5.0


class Witness:
    def __init__(self, role: Role, folder: Folder, changed: Callable[[], None]) -> None:
        self.vote: Vote | None = None  # as it is on disk
        self._role, self._folder, self._changed = role, folder, changed
        self._state: State | None = None
        self._writing = False
        self._retry_at = 0.0

    def _new_voter(self) -> Vote:
        return Vote(voter=f"coordinator:{self._role.me.id}:{self._role.nonce()}")

    def load(self) -> None:
        fresh = self._new_voter()

        def read() -> Vote:
            try:
                if FILE in self._folder.names():
                    return Vote.model_validate_json(unframe(FILE, self._folder.read(FILE)))
            except Damaged:
                self._role.log.error("the stored vote is damaged; going on as a new voter")
            except OSError as error:
                raise FedbusError(f"Cannot read the state folder: {error}.") from None
            return fresh

        self._role.work(read, self._written)

    def follow(self, state: State) -> None:
        self._state = state
        self._advance()

    def _advance(self) -> None:
        state, vote = self._state, self.vote
        if not state or not vote or self._writing or self._role.now < self._retry_at:
            return
        if state.ballot < vote.promised:
            return
        record, step = state.committed, state.step
        if record and not record.related(vote.committed):
            vote = self._new_voter()  # what it forgets here, it must not vouch for there
        new = vote.promise(state.ballot)
        must_write = state.ballot > vote.promised
        if record and record.supersedes(vote.committed):
            new = new.learn(record)
            must_write |= not record.routine_after(vote.committed)
        if step and step.witness and step.proposal and new.can_accept(state.ballot, step.proposal):
            new, must_write = new.accept(step.proposal), True
        if must_write:
            self._writing = True
            parts = frame(new.model_dump_json().encode())
            write = self._folder.write
            self._role.work(lambda: write(FILE, *parts), lambda _: self._written(new), self._failed)

    def _written(self, vote: Vote) -> None:
        self.vote, self._writing = vote, False
        self._changed()
        self._advance()

    def _failed(self, error: Exception) -> None:
        if not isinstance(error, OSError):
            raise error
        self._writing, self._retry_at = False, self._role.now + RETRY_SECONDS
        self._role.log.error("cannot store a vote; free the state folder's disk", error=str(error))
