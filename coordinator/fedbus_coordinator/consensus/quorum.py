"""Who votes, and how many of them are enough."""

from collections.abc import Collection, Iterable

from fedbus_core.consensus.record import Record, VoterId, Voters
from fedbus_core.consensus.vote import Vote


def majority(voters: Voters, present: Collection[VoterId]) -> bool:
    return 2 * sum(voter in present for voter in voters) > len(voters)


def choose_voters(servers: Collection[VoterId], coordinator: VoterId | None) -> Voters:
    """The servers, and the coordinator where it breaks a tie."""
    tie_breaker = [coordinator] if coordinator and len(servers) % 2 == 0 else []
    return tuple(sorted([*servers, *tie_breaker]))


def unfinished(committed: Record | None, votes: Iterable[Vote]) -> Record | None:
    """The proposal of the highest ballot. If any has been committed, it is this one."""
    holders = [vote for vote in votes if vote.proposal and vote.proposal.follows(committed)]
    return max(holders, key=lambda vote: vote.accepted).proposal if holders else None


def on_enough_disks(holders: Collection[VoterId], servers: int) -> bool:
    """Two servers hold the model, if the attempt has two."""
    return sum(voter.is_server for voter in holders) >= min(2, servers)


def agreed(committed: Record | None, proposal: Record, holders: Collection[VoterId]) -> bool:
    """The old voters decide. The new ones must know of it, since they decide the next record."""
    old = committed is None or majority(committed.voters, holders)
    return old and majority(proposal.voters, holders)
