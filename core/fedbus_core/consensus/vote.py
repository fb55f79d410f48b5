"""A voter's side of the agreement on the next record, which is Paxos on one value.

- A voter stores the highest ballot that it has seen, and accepts proposals of that ballot only.
- It accepts a proposal only on top of the committed record that it holds.
- It tells the leader of a promise or an acceptance only once that is on its disk. Which record is
  committed it may tell at once, since a quorum already holds that record.
"""

from typing import NamedTuple

from pydantic_core import from_json

from fedbus_core.blob import Buffer
from fedbus_core.consensus.record import Record, VoterId
from fedbus_core.machine import migrations
from fedbus_core.machine.stored import Damaged, format_of, frame, unframe
from fedbus_core.values import Count, Id, Value


class Ballot(NamedTuple):
    """A leader's term and one attempt in it."""

    term: Count
    leader: Id
    boot: Id  # drawn for each term, so that a restarted coordinator cannot use a ballot again
    attempt: Count

    def same_term(self, other: "Ballot") -> bool:
        return self[:3] == other[:3]


NO_BALLOT = Ballot(0, "none", "0", 0)


class Vote(Value):
    """All that a voter stores: its promise, the committed record, and a proposal for the next."""

    voter: VoterId
    promised: Ballot = NO_BALLOT
    committed: Record | None = None
    proposal: Record | None = None
    accepted: Ballot = NO_BALLOT  # the ballot in which it accepted the proposal

    def next(
        self, ballot: Ballot, committed: Record | None, proposal: Record | None
    ) -> "Vote | None":
        """One step toward what the leader of this ballot asks: promise, learn, then accept."""
        if ballot < self.promised:
            return None
        if ballot > self.promised:
            return self.model_copy(update={"promised": ballot})
        if committed and committed.supersedes(self.committed):
            return self.learn(committed)
        if proposal and proposal.follows(self.committed) and not self.has(ballot, proposal):
            return self.model_copy(update={"proposal": proposal, "accepted": ballot})
        return None

    def learn(self, record: Record) -> "Vote":
        """Take a committed record. A proposal that does not build on it has been decided."""
        proposal = self.proposal if self.proposal and self.proposal.follows(record) else None
        return self.model_copy(update={"committed": record, "proposal": proposal})

    def has(self, ballot: Ballot, proposal: Record) -> bool:
        """Whether this voter accepted the proposal in this ballot."""
        own = self.proposal
        return own is not None and (own.id, self.accepted) == (proposal.id, ballot)

    def to_file(self) -> tuple[bytes, Buffer]:
        return frame(self.model_dump_json(exclude_none=True).encode())

    @classmethod
    def from_file(cls, name: str, data: bytes) -> "Vote":
        content = unframe(name, data)
        try:
            fields = from_json(content)
            return cls.model_validate(
                migrations.vote_from_format_1(fields) if format_of(data) == 1 else fields
            )
        except (ValueError, TypeError, AttributeError) as error:
            raise Damaged(name) from error
