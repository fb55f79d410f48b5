"""The leader's side of the agreement on the next record.

- Every attempt is a ballot. It begins when more than half of the committed record's voters have
  promised it, and proposes again the highest proposal that any voter holds.
- A proposal commits when more than half of both the old and the new voters have stored it, and two
  servers if the attempt has two.
- A coordinator stores only the record. It votes last, so that its vote never stands for a model
  that died with one server.
"""

from collections.abc import Collection, Iterable

from fedbus_core.consensus.record import Record
from fedbus_core.consensus.vote import Ballot, Vote


def majority(voters: Collection[str], present: Collection[str]) -> bool:
    return 2 * sum(voter in present for voter in voters) > len(voters)


def choose_voters(servers: Collection[str], coordinator: str | None) -> tuple[str, ...]:
    tie_breaker = [coordinator] if coordinator and len(servers) % 2 == 0 else []
    return tuple(sorted([*servers, *tie_breaker]))


def may_lead(committed: Record | None, promised: Iterable[Vote]) -> bool:
    return committed is None or majority(committed.voters, {vote.voter for vote in promised})


def unfinished(committed: Record | None, promised: Iterable[Vote]) -> Record | None:
    """The proposal that an earlier ballot may have committed."""
    parent = committed.id if committed else None
    holders = [vote for vote in promised if vote.proposal and vote.proposal.parent == parent]
    return max(holders, key=lambda vote: vote.accepted).proposal if holders else None


def holders(ballot: Ballot, proposal: Record, votes: Iterable[Vote]) -> set[str]:
    return {vote.voter for vote in votes if vote.accepted_for(proposal) == ballot}


def on_enough_disks(holders: Collection[str], servers: int) -> bool:
    return sum(voter.startswith("server:") for voter in holders) >= min(2, servers)


def agreed(committed: Record | None, proposal: Record, holders: Collection[str]) -> bool:
    old = committed is None or majority(committed.voters, holders)
    return old and majority(proposal.voters, holders)
