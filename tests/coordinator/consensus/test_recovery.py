import pytest

from fedbus_coordinator.consensus.recovery import recovered
from fedbus_core.blob import Blob
from tests.core.consensus.records import job, record, report, vote, voters


def at(serial, **fields):
    """A record whose job shows where it came from."""
    return record(f"r{serial}", serial=serial, job=job(round=serial), **fields)


def server(committed=None, proposal=None, holds=(), intact=None):
    held = [f"r{serial}" for serial in holds]
    return report(vote=vote("a", 1, committed, proposal, 1), holds=held, intact=intact)


def recover(committed, *servers):
    return recovered(committed, servers, "new", voters("a"), "command")


# The leader's record is at(5). The servers' reports, and the round that recovery goes on from.
SOURCES = {
    "the leader's record, which reports leave out": ([server(holds=[5])], 5),
    "an older record": ([server(at(3), holds=[3])], 3),
    "the newest of several": ([server(at(n), holds=[n]) for n in (2, 4, 3)], 4),
    "a whole proposal": ([server(at(5), at(6), holds=[5, 6])], 6),
    "no proposal that lacks a blob": ([server(at(5), at(6), holds=[5])], 5),
    "what is intact after damage": ([server(at(5), intact=at(2))], 2),
    "a later era before a longer one": (
        [server(at(4), holds=[4]), server(at(1, era=(1, "x")), holds=[1])],
        1,
    ),
}


@pytest.mark.parametrize("name", SOURCES)
def test_recovery_goes_on_from(name):
    servers, round = SOURCES[name]
    new = recover(at(5), *servers)
    assert new.job == job(round=round)
    assert new.supersedes(at(5)) and new.serial == max(5, round) + 1


def test_the_new_record_outranks_every_era_and_keeps_the_content():
    revoked = Blob.of(b"d1\n")
    held = at(3, era=(1, "y"), parent="r2", revoked=revoked)
    new = recover(at(7, era=(3, "z")), server(held, holds=[3]))
    place = {"era": (4, "new"), "serial": 8, "command": "command"}
    assert new == record("new", "a", job=job(round=3), revoked=revoked, **place)


def test_two_fleets_become_one_under_the_name_of_the_longer():
    other = at(9, lineages=("other",))
    new = recover(at(5), server(holds=[5]), server(other, holds=[9]))
    assert new.lineages == ("other", "fleet")
    assert new.supersedes(other) and new.supersedes(at(5))


@pytest.mark.parametrize(
    ("committed", "lineages", "serial"), [(at(5), ("fleet",), 6), (None, ("new",), 1)]
)
def test_with_nothing_whole_the_fleet_goes_on_without_a_job(committed, lineages, serial):
    place = {"lineages": lineages, "era": (1, "new"), "serial": serial, "command": "command"}
    assert recover(committed, server()) == record("new", "a", **place)
