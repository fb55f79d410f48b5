from itertools import combinations, permutations

import pytest

from fedbus_coordinator.consensus import quorum
from tests.core.consensus.records import BASE, BLUE, LATER, RED, record, vote, voter, voters


@pytest.mark.parametrize(("count", "needed"), [(1, 1), (2, 2), (3, 2), (4, 3), (5, 3), (6, 4)])
def test_a_majority_is_more_than_half_and_outsiders_do_not_count(count, needed):
    everyone = voters("abcdef"[:count])
    for size in range(count + 1):
        for present in combinations(everyone, size):
            assert quorum.majority(everyone, {*present, *voters("xyZ")}) is (size >= needed)


@pytest.mark.parametrize(
    ("servers", "coordinator", "chosen"),
    [
        ("a", "C", "a"),
        ("ba", "C", "Cab"),
        ("ba", None, "ab"),
        ("cab", "C", "abc"),
        ("abcd", "C", "Cabcd"),
    ],
)
def test_a_coordinator_votes_only_to_break_a_tie(servers, coordinator, chosen):
    found = quorum.choose_voters(voters(servers), coordinator and voter(coordinator))
    assert found == voters(chosen)


@pytest.mark.parametrize(
    ("held", "adopted"),
    [
        ([], None),
        ([(None, 3)], None),
        ([(RED, 1), (None, 3)], RED),
        ([(RED, 1), (BLUE, 2)], BLUE),
        ([(BLUE, 1), (RED, 2)], RED),
        ([(RED, 1), (RED, 2), (BLUE, 3)], BLUE),
        ([(RED, 1), (BASE, 3), (LATER, 3)], RED),
    ],
)
def test_the_proposal_of_the_highest_ballot_for_this_parent_is_adopted(held, adopted):
    for order in permutations(held):
        votes = [vote("a", 4, BASE, proposal, accepted) for proposal, accepted in order]
        assert quorum.unfinished(BASE, votes) == adopted


@pytest.mark.parametrize(
    ("holders", "servers", "enough"),
    [
        ("C", 1, False),
        ("a", 1, True),
        ("ab", 1, True),
        ("aC", 2, False),
        ("ab", 2, True),
        ("aCD", 5, False),
        ("ab", 5, True),
    ],
)
def test_a_model_must_be_on_two_servers_if_there_are_two(holders, servers, enough):
    assert quorum.on_enough_disks(voters(holders), servers) is enough


@pytest.mark.parametrize(
    ("old", "new", "holders", "agreed"),
    [
        ("abc", "abc", "a", False),
        ("abc", "abc", "ac", True),
        ("abc", "cde", "abc", False),
        ("abc", "cde", "cde", False),
        ("abc", "cde", "acd", True),
        ("abc", "cde", "abde", True),
        ("a", "abc", "a", False),
        ("abC", "a", "a", False),
        ("abC", "a", "aC", True),
        (None, "abc", "a", False),
        (None, "abc", "ab", True),
    ],
)
def test_agreement_takes_a_majority_of_the_old_voters_and_of_the_new(old, new, holders, agreed):
    committed = old and record("old", old)
    assert quorum.agreed(committed, record("new", new), voters(holders)) is agreed
