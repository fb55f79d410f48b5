"""A voter's side of the agreement on the next record, which is Paxos on one value.

- A voter stores the highest ballot that it has seen, and accepts proposals of that ballot only.
- It accepts a proposal only on top of the committed record that it holds.
- It tells the leader nothing that is not on its disk, except which record is committed.
"""

from typing import NamedTuple

from fedbus_core.consensus.record import Record
from fedbus_core.values import Count, Id, Value


class Ballot(NamedTuple):
    """A leader's term and one attempt in it. `boot` keeps two lives of one coordinator apart."""

    term: Count
    leader: Id
    boot: Id
    attempt: Count

    def same_term(self, other: "Ballot") -> bool:
        return self[:3] == other[:3]


NO_BALLOT = Ballot(0, "none", "0", 0)


class Vote(Value):
    voter: str  # "role:id:disk". An empty state folder makes a new voter, whatever its id.
    promised: Ballot = NO_BALLOT
    committed: Record | None = None
    proposal: Record | None = None
    accepted: Ballot = NO_BALLOT  # the proposal's

    def promise(self, ballot: Ballot) -> "Vote":
        return self.model_copy(update={"promised": ballot})

    def learn(self, record: Record) -> "Vote":
        """Take a committed record. A proposal that does not build on it is decided."""
        builds_on = self.proposal is not None and self.proposal.parent == record.id
        proposal = self.proposal if builds_on else None
        return self.model_copy(update={"committed": record, "proposal": proposal})

    def can_accept(self, ballot: Ballot, record: Record) -> bool:
        parent = self.committed.id if self.committed else None
        return ballot == self.promised != self.accepted_for(record) and record.parent == parent

    def accept(self, record: Record) -> "Vote":
        return self.model_copy(update={"proposal": record, "accepted": self.promised})

    def accepted_for(self, record: Record) -> Ballot | None:
        return self.accepted if self.proposal and self.proposal.id == record.id else None


def voter_name(voter: str) -> str:
    """As a person would say it: "server a"."""
    role, id = voter.split(":")[:2]
    return id if id.startswith(role) else f"{role} {id}"
