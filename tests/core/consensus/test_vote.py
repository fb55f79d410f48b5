import json
from itertools import pairwise

import pytest

from fedbus_core.blob import digest
from fedbus_core.consensus.vote import NO_BALLOT, Ballot, Vote
from fedbus_core.machine.stored import Damaged
from tests.core.consensus.records import BASE, BLUE, LATER, RED, ballot, job, record, vote

FIRST = record("first")
FOREIGN = record("foreign", lineages=("other",), serial=9)

# The vote, what the leader asks (attempt, committed, proposal), and the vote after one step.
STEPS = {
    "ignores a lower ballot": (vote("a", 2, BASE), (1, RED, LATER), None),
    "ignores a lower ballot's proposal": (vote("a", 2, BASE), (1, BASE, RED), None),
    "promises before it learns": (vote("a", 1, BASE), (2, RED, LATER), vote("a", 2, BASE)),
    "promises before it accepts": (vote("a", 1, BASE), (2, BASE, RED), vote("a", 2, BASE)),
    "keeps its proposal through a promise": (
        vote("a", 1, BASE, RED, 1),
        (2, BASE, BLUE),
        vote("a", 2, BASE, RED, 1),
    ),
    "learns before it accepts": (vote("a", 1, BASE), (1, RED, LATER), vote("a", 1, RED)),
    "learns its first record": (vote("a", 1), (1, LATER, None), vote("a", 1, LATER)),
    "drops a proposal that lost": (
        vote("a", 2, BASE, BLUE, 1),
        (2, RED, None),
        vote("a", 2, RED, None, 1),
    ),
    "keeps a proposal that builds on what it learns": (
        vote("a", 2, BASE, LATER, 1),
        (2, RED, None),
        vote("a", 2, RED, LATER, 1),
    ),
    "never goes back": (vote("a", 1, RED), (1, BASE, BLUE), None),
    "takes nothing from another fleet": (vote("a", 1, BASE), (1, FOREIGN, None), None),
    "accepts": (vote("a", 1, BASE), (1, BASE, RED), vote("a", 1, BASE, RED, 1)),
    "accepts a first record": (vote("a", 1), (1, None, FIRST), vote("a", 1, None, FIRST, 1)),
    "accepts no second first record": (vote("a", 1, BASE), (1, None, FIRST), None),
    "accepts nothing past a gap": (vote("a", 1, BASE), (1, BASE, LATER), None),
    "accepts once in a ballot": (vote("a", 1, BASE, RED, 1), (1, BASE, RED), None),
    "accepts again in a higher ballot": (
        vote("a", 2, BASE, RED, 1),
        (2, BASE, RED),
        vote("a", 2, BASE, RED, 2),
    ),
    "gives up its proposal for a higher ballot's": (
        vote("a", 2, BASE, RED, 1),
        (2, BASE, BLUE),
        vote("a", 2, BASE, BLUE, 2),
    ),
    "rests when nothing is asked": (vote("a", 1, BASE), (1, BASE, None), None),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_voter(name):
    before, (attempt, committed, proposal), after = STEPS[name]
    assert before.next(ballot(attempt), committed, proposal) == after


def test_a_vote_stands_for_one_proposal_in_one_ballot():
    asked = [(attempt, proposal) for attempt in (1, 2, 3) for proposal in (BLUE, RED, LATER)]
    held = vote("a", 3, BASE, RED, 2)
    assert [(a, p) for a, p in asked if held.has(ballot(a), p)] == [(2, RED)]
    assert not vote("a", 2, BASE, None, 2).has(ballot(2), RED)


def test_ballots_go_by_term_first_and_a_new_voter_takes_the_lowest():
    ordered = [NO_BALLOT, Ballot(1, "0", "0", 1), Ballot(1, "z", "z", 9), Ballot(2, "a", "a", 1)]
    assert all(low < high for low, high in pairwise(ordered))


@pytest.mark.parametrize(
    ("change", "same"),
    [
        ({"attempt": 7}, True),
        ({"boot": "again"}, False),
        ({"leader": "other"}, False),
        ({"term": 2}, False),
    ],
)
def test_a_term_is_one_leaders_in_one_life(change, same):
    other = ballot(1)._replace(**change)
    assert ballot(1).same_term(other) is other.same_term(ballot(1)) is same


def test_a_vote_comes_back_from_its_file():
    stored = vote("a", 3, record("base", job=job()), RED, 2)
    assert Vote.from_file("vote", b"".join(stored.to_file())) == stored


def test_a_vote_of_format_1_is_migrated():
    moments = {"digest": "0" * 32, "size": 8}
    fields = vote("a", 1, record("base", job=job())).model_dump(mode="json")
    del fields["committed"]["job"]["sections"]
    fields["committed"]["job"]["optimiser"] = moments
    content = json.dumps(fields).encode()
    read = Vote.from_file("vote", f"fedbus 1 {digest(content)}\n".encode() + content)
    assert read == vote("a", 1, record("base", job=job(sections={"optimiser": moments})))


@pytest.mark.parametrize("content", [b"not JSON", b"{}", b"[]", b'{"committed":3}'])
@pytest.mark.parametrize("format", [1, 2])
def test_a_file_with_a_good_checksum_and_no_vote_is_damaged(format, content):
    with pytest.raises(Damaged):
        Vote.from_file("vote", f"fedbus {format} {digest(content)}\n".encode() + content)
