import pytest

from fedbus_coordinator.membership import Membership
from fedbus_core import limits
from fedbus_core.protocol.topics import Peer
from tests.core.consensus.records import BASE, RED, report, vote
from tests.core.machine.by_hand import ByHand

A, B, STANDBY = Peer("server", "a"), Peer("server", "b"), Peer("coordinator", "a")


@pytest.fixture
def role():
    return ByHand("coordinator", "leader")


@pytest.fixture
def members(role):
    return Membership(role)


def listen(role, members, seconds, step=0.25):
    for _ in range(round(seconds / step)):
        role.now += step
        members.tick()


@pytest.mark.parametrize(
    ("session", "sequence", "new"),
    [("one", 6, True), ("one", 5, False), ("one", 4, False), ("two", 1, True)],
)
def test_a_late_or_repeated_report_is_ignored(members, session, sequence, new):
    first, second = report(session="one", sequence=5), report(session=session, sequence=sequence)
    assert members.note(A, first)
    assert members.note(A, second) is new
    assert members.servers == {"a": second if new else first}


def test_a_last_will_ends_its_own_session_for_good_and_no_other(members):
    members.note(A, report(session="two"))
    members.end(A, "one")
    assert list(members.servers) == ["a"]
    members.end(A, "two")
    assert not members.note(A, report(session="two", sequence=9))
    assert (members.servers, members.dead) == ({}, {"a"})


def test_five_seconds_of_silence_count_as_death(role, members):
    for peer in (A, B, STANDBY):
        members.note(peer, report())
    members.note_other_version(Peer("server", "old"))
    listen(role, members, 5)
    assert len(members.servers) == 2 and members.coordinators and members.other_versions
    members.note(B, report(sequence=2))
    listen(role, members, 0.25)
    assert (list(members.servers), members.dead) == (["b"], {"a"})
    assert members.coordinators == members.other_versions == {}


def test_a_coordinator_that_was_frozen_takes_nobody_for_dead(role, members):
    members.note(A, report())
    listen(role, members, 60, step=60)
    assert list(members.servers) == ["a"]


def test_only_servers_that_can_store_a_record_are_working(members):
    reports = {
        "e": report(vote=vote("e"), holds=["base"]),
        "loading": report(),
        "leaving": report(vote=vote("b"), leaving=True),
        "full": report(vote=vote("c"), view={"trouble": "its disk is full"}),
        "d": report(vote=vote("d")),
    }
    for id, heard in reports.items():
        members.note(Peer("server", id), heard)
    assert list(members.working()) == ["d", "e"]
    assert members.holds(BASE) and not members.holds(RED)


def test_servers_past_the_limit_are_not_kept(members):
    noted = [members.note(Peer("server", f"s{n}"), report()) for n in range(limits.SERVERS + 1)]
    assert noted == [True] * limits.SERVERS + [False]
    assert members.note(Peer("server", "s0"), report(sequence=2))
