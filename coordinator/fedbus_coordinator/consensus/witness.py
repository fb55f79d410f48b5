"""A coordinator daemon's vote. It stores records, and no models."""

from collections.abc import Callable
from functools import partial

from fedbus_core.consensus.record import VoterId
from fedbus_core.consensus.vote import Vote
from fedbus_core.errors import FedbusError
from fedbus_core.machine.folder import Folder
from fedbus_core.machine.role import Role
from fedbus_core.machine.stored import Damaged
from fedbus_core.protocol.control import State

FILE = "vote"
RETRY_SECONDS = 5.0


class Witness:
    """A voter that breaks the tie among an even number of servers."""

    def __init__(self, role: Role, folder: Folder, changed: Callable[[], None]) -> None:
        self.vote: Vote | None = None  # as it is on disk
        self._role, self._folder, self._changed = role, folder, changed
        self._state: State | None = None
        self._writing = False
        self._retry_at = 0.0

    def load(self) -> None:
        fresh = self._new_voter()

        def read() -> Vote:
            try:
                if FILE in self._folder.names():
                    return Vote.from_file(FILE, self._folder.read(FILE))
            except Damaged:
                self._role.log.error("the stored vote is damaged; going on as a new voter")
            except OSError as error:
                raise FedbusError(f"Cannot read the state folder: {error}.") from None
            return fresh

        self._role.work(read, self._written)

    def follow(self, state: State) -> None:
        self._state = state
        self._advance()

    def _new_voter(self) -> Vote:
        return Vote(voter=VoterId.of(self._role.me, self._role.nonce()))

    def _advance(self) -> None:
        state, old = self._state, self.vote
        if not state or not old or self._writing or self._role.now < self._retry_at:
            return
        if state.ballot < old.promised:
            return
        committed, step = state.committed, state.step
        # To join another fleet it forgets its promises, so it must not vote under its old name.
        new = old if committed is None or committed.related(old.committed) else self._new_voter()
        proposal = step.proposal if step and step.witness else None
        while further := new.next(state.ballot, committed, proposal):
            new = further
        if _must_write(old, new):
            self._writing = True
            write = partial(self._folder.write, FILE, *new.to_file())
            self._role.work(write, lambda _: self._written(new), self._failed)

    def _written(self, vote: Vote) -> None:
        self.vote, self._writing = vote, False
        self._changed()
        self._advance()

    def _failed(self, error: Exception) -> None:
        if not isinstance(error, OSError):
            raise error
        self._writing, self._retry_at = False, self._role.now + RETRY_SECONDS
        self._role.log.error("cannot store a vote; free the state folder's disk", error=str(error))


def _must_write(old: Vote, new: Vote) -> bool:
    """Not if all that is new is a round's commit: the next round's proposal will store that."""
    record = new.committed
    if new is not old and record and record.routine_after(old.committed):
        return new != old.learn(record)
    return new is not old
