import struct
from random import Random

import pytest

from fedbus_coordinator.round.counter import Counter
from fedbus_coordinator.round.selection import Selection
from fedbus_core.protocol.control import EVERYONE, MOST_RANKS, RoundCounts


def answer(selection, ranks):
    """A server invites up to the cut-off, and reports the ranks that come next."""
    above = sorted(rank for rank in ranks if rank > selection.cutoff)
    following = above[: min(selection.shortfall, MOST_RANKS)]
    return RoundCounts.model_construct(
        selection=selection.number, ranks=struct.pack(f"<{len(following)}Q", *following)
    )


def select(selection, threshold, servers, declined=()):
    """Exchange questions and answers until there is nothing new. Returns the ranks invited."""
    everyone = sorted(rank for ranks in servers for rank in ranks)
    for _ in range(20):
        invited = [rank for rank in everyone if rank <= selection.cutoff]
        pending, uninvited = len(set(invited) - set(declined)), len(everyone) - len(invited)
        answers = [answer(selection, ranks) for ranks in servers]
        if not selection.fill(threshold, Counter(pending=pending, uninvited=uninvited), answers):
            return invited
    raise AssertionError("the selection never ends")


def deal(sizes):
    random = Random(0)
    return [[random.randrange(1, EVERYONE) for _ in range(size)] for size in sizes]


@pytest.mark.parametrize(
    ("sizes", "threshold"),
    [([50], 1), ([50], 49), ([30, 30, 30], 10), ([0, 2, 80], 10), ([4000, 300], 2500)],
)
def test_the_cut_off_takes_in_exactly_the_lowest_ranks(sizes, threshold):
    servers = deal(sizes)
    invited = select(Selection(threshold, sum(sizes)), threshold, servers)
    assert invited == sorted(rank for ranks in servers for rank in ranks)[:threshold]


@pytest.mark.parametrize(("declining", "invited"), [(1, 11), (4, 14), (15, 20)])
def test_devices_that_decline_are_replaced_by_the_next_ranks_while_any_are_left(declining, invited):
    servers, selection = deal([10, 10]), Selection(10, 20)
    ordered = sorted(servers[0] + servers[1])
    select(selection, 10, servers)
    assert select(selection, 10, servers, ordered[:declining]) == ordered[:invited]
    assert selection.shortfall == 0


def test_when_all_are_wanted_no_ranks_are_asked_for():
    selection = Selection(5, 5)
    assert (selection.cutoff, selection.shortfall) == (EVERYONE, 0)


def test_an_answer_to_an_earlier_question_moves_nothing():
    selection = Selection(2, 4)
    stale = answer(selection, [1, 2]).model_copy(update={"selection": 7})
    assert not selection.fill(2, Counter(uninvited=4), [answer(selection, [3, 4]), stale])
    assert (selection.cutoff, selection.shortfall) == (0, 2)
