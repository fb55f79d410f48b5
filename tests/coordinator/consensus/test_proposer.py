import pytest

from fedbus_coordinator.consensus.proposer import (
    Chosen,
    NoQuorum,
    Proposer,
    Ready,
    Repropose,
    Undecided,
)
from tests.core.consensus.records import BASE, BLUE, LATER, RED, ballot, record, vote, voters

NOW = 3  # the attempt of the proposer under test
MOVED = record("moved", "cde", parent="base", serial=5)
TIED = record("tied", "abC", parent="base", serial=5)


def promised(letters, attempt=NOW):
    return [vote(letter, attempt, BASE) for letter in letters]


def holding(letters, proposal, accepted=NOW):
    return [vote(letter, NOW, BASE, proposal, accepted) for letter in letters]


def lack(of, present):
    return NoQuorum(voters(of), frozenset(voters(present)))


@pytest.mark.parametrize("attempt", [1, 2, 5])
def test_a_new_attempt_stays_in_the_term_and_needs_new_promises(attempt):
    proposer = Proposer(ballot(attempt), BASE)
    proposer.next_attempt()
    assert proposer.ballot == ballot(attempt + 1)
    assert proposer.begin(promised("abc", attempt)) == lack("abc", "")


@pytest.mark.parametrize(("heard", "newer"), [(LATER, True), (RED, False), (BASE, False)])
def test_only_a_newer_record_is_learnt(heard, newer):
    proposer = Proposer(ballot(NOW), RED)
    assert proposer.learn(heard) is newer
    assert proposer.committed == (heard if newer else RED)


BEGINNINGS = {
    "a majority": (promised("ab"), Ready()),
    "a minority": (promised("a"), lack("abc", "a")),
    "outsiders": (promised("ade"), lack("abc", "ade")),
    "an earlier promise": (promised("a") + promised("b", NOW - 1), lack("abc", "a")),
    "a later promise": (promised("a") + promised("b", NOW + 1), lack("abc", "a")),
    "a proposal, and no quorum": (holding("a", RED, 1), lack("abc", "a")),
    "one proposal": (promised("a") + holding("b", RED, 1), Repropose(RED)),
    "two proposals": (holding("ab", RED, 1) + holding("c", BLUE, 2), Repropose(BLUE)),
    "a proposal that is already committed": (holding("ab", BASE, 2), Ready()),
}


@pytest.mark.parametrize("name", BEGINNINGS)
def test_an_attempt_begins_with(name):
    votes, beginning = BEGINNINGS[name]
    assert Proposer(ballot(NOW), BASE).begin(votes) == beginning


def test_a_new_fleet_needs_no_quorum_but_finishes_a_first_proposal():
    proposer, first = Proposer(ballot(NOW), None), record("first")
    assert proposer.begin([]) == Ready()
    assert proposer.begin([vote("a", NOW, None, first, 1)]) == Repropose(first)


@pytest.mark.parametrize(("accepted", "found"), [(NOW - 1, None), (NOW, RED), (NOW + 1, None)])
def test_the_primarys_proposal_is_one_accepted_in_this_ballot(accepted, found):
    assert Proposer(ballot(NOW), BASE).proposed(holding("a", RED, accepted)) == found


def undecided(stored=True, witness=False, no_quorum=None):
    return Undecided(stored, witness, no_quorum)


# The proposal, the votes, the servers in the attempt, and the decision.
DECISIONS = {
    "nobody has it": (RED, promised("abc"), 3, undecided(stored=False)),
    "one has it": (RED, holding("a", RED) + promised("bc"), 3, undecided()),
    "a majority has it": (RED, holding("ab", RED), 3, Chosen()),
    "one has it from an earlier ballot": (
        RED,
        holding("a", RED) + holding("bc", RED, NOW - 1),
        3,
        undecided(),
    ),
    "one has another": (RED, holding("a", RED) + holding("b", BLUE), 3, undecided()),
    "only the old voters have it": (
        MOVED,
        holding("abc", MOVED) + promised("de"),
        3,
        undecided(witness=True),
    ),
    "only the new voters have it": (
        MOVED,
        holding("cde", MOVED) + promised("ab"),
        3,
        undecided(witness=True),
    ),
    "both have it": (MOVED, holding("acd", MOVED), 3, Chosen()),
    "the old voters are away": (
        MOVED,
        holding("cd", MOVED),
        2,
        undecided(witness=True, no_quorum=lack("abc", "cd")),
    ),
    "the new voters are away": (
        MOVED,
        holding("ab", MOVED),
        2,
        undecided(witness=True, no_quorum=lack("cde", "ab")),
    ),
}


@pytest.mark.parametrize("name", DECISIONS)
def test_a_proposal_is_decided_when(name):
    proposal, votes, servers, decision = DECISIONS[name]
    assert Proposer(ballot(NOW), BASE).decide(proposal, votes, servers) == decision


@pytest.mark.parametrize(
    ("holders", "servers", "decision"),
    [("aC", 2, undecided()), ("aC", 1, Chosen()), ("a", 1, undecided(witness=True))],
)
def test_a_coordinators_vote_does_not_stand_for_a_second_disk(holders, servers, decision):
    proposer = Proposer(ballot(NOW), record("base", "abC", serial=4))
    votes = holding(holders, TIED) + promised(set("abC") - set(holders))
    assert proposer.decide(TIED, votes, servers) == decision
