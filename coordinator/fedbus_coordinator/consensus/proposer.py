"""The commit rule: the leader's side of the agreement on the next record.

- Every attempt is a ballot. It begins when more than half of the committed record's voters have
  promised it, and proposes again the highest proposal that any of them holds.
- A proposal commits when more than half of both the old and the new voters have stored it, and two
  servers if the attempt has two.
- A coordinator stores only the record. It votes after the servers, so that its vote never stands
  for a model that died with one server.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from fedbus_coordinator.consensus import quorum
from fedbus_core.consensus.record import Record, VoterId, Voters
from fedbus_core.consensus.vote import Ballot, Vote


@dataclass(frozen=True, slots=True)
class Ready:
    """The committed record is the newest, and anything may be proposed."""


@dataclass(frozen=True, slots=True)
class Repropose:
    """An earlier ballot may have committed this proposal, so it must be proposed first."""

    proposal: Record


@dataclass(frozen=True, slots=True)
class NoQuorum:
    """Too few of these voters have promised the ballot."""

    voters: Voters
    present: frozenset[VoterId]


@dataclass(frozen=True, slots=True)
class Chosen:
    """Enough voters have stored the proposal. It may be committed."""


@dataclass(frozen=True, slots=True)
class Undecided:
    """The proposal needs more votes."""

    stored: bool  # by any voter
    witness_may_vote: bool
    no_quorum: NoQuorum | None  # it cannot get them from the voters that are present


class Proposer:
    """One term's ballots. Its methods take the votes of all live voters, whatever they promised."""

    def __init__(self, ballot: Ballot, committed: Record | None) -> None:
        self.ballot = ballot
        self.committed = committed

    def next_attempt(self) -> None:
        self.ballot = self.ballot._replace(attempt=self.ballot.attempt + 1)

    def learn(self, record: Record) -> bool:
        """Take a committed record. Returns whether it is newer than the one known."""
        if newer := record.supersedes(self.committed):
            self.committed = record
        return newer

    def present(self, votes: Iterable[Vote]) -> frozenset[VoterId]:
        """The voters that have promised this ballot."""
        return frozenset(vote.voter for vote in self._promised(votes))

    def begin(self, votes: list[Vote]) -> Ready | Repropose | NoQuorum:
        if no_quorum := self._no_quorum(self.committed, votes):
            return no_quorum
        proposal = quorum.unfinished(self.committed, self._promised(votes))
        return Repropose(proposal) if proposal else Ready()

    def proposed(self, votes: list[Vote]) -> Record | None:
        """What a voter has accepted in this ballot. That is how a primary's proposal arrives."""
        return quorum.unfinished(self.committed, [v for v in votes if v.accepted == self.ballot])

    def decide(self, proposal: Record, votes: list[Vote], servers: int) -> Chosen | Undecided:
        """`servers` is how many take part in the attempt."""
        holders = {vote.voter for vote in votes if vote.has(self.ballot, proposal)}
        on_disks = quorum.on_enough_disks(holders, servers)
        if on_disks and quorum.agreed(self.committed, proposal, holders):
            return Chosen()
        no_quorum = self._no_quorum(self.committed, votes) or self._no_quorum(proposal, votes)
        return Undecided(bool(holders), on_disks, no_quorum)

    def _promised(self, votes: Iterable[Vote]) -> list[Vote]:
        return [vote for vote in votes if vote.promised == self.ballot]

    def _no_quorum(self, record: Record | None, votes: list[Vote]) -> NoQuorum | None:
        present = self.present(votes)
        if record is None or quorum.majority(record.voters, present):
            return None
        return NoQuorum(record.voters, present)
