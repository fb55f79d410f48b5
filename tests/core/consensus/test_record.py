import msgpack
import pytest
from pydantic import TypeAdapter, ValidationError

from fedbus_core.blob import Blob
from fedbus_core.consensus.record import Record, VoterId
from fedbus_core.protocol.topics import Peer
from tests.core.consensus.records import BASE, BLUE, LATER, RED, job, record, voters


@pytest.mark.parametrize(
    ("daemon", "name"),
    [
        (Peer("server", "a"), "server a"),
        (Peer("server", "server-1"), "server-1"),
        (Peer("coordinator", "server"), "coordinator server"),
    ],
)
def test_a_voter_names_its_daemon(daemon, name):
    voter = TypeAdapter(VoterId).validate_python(str(VoterId.of(daemon, "disk")))
    assert (voter.is_server, voter.id, voter.name) == (daemon.role == "server", daemon.id, name)
    assert voter != VoterId.of(daemon, "emptied")


@pytest.mark.parametrize("text", ["device:a:disk", "server:a", "server::disk", "server:a:b:c"])
def test_only_a_daemon_with_a_disk_is_a_voter(text):
    with pytest.raises(ValidationError):
        TypeAdapter(VoterId).validate_python(text)


def test_a_record_belongs_to_a_fleet_and_the_first_stands_at_zero():
    assert record("first").position == ((0, "0"), 0)
    with pytest.raises(ValidationError):
        record("first", lineages=())


@pytest.mark.parametrize(
    ("new", "old", "supersedes"),
    [
        (BASE, None, True),
        (RED, BASE, True),
        (LATER, BASE, True),
        (BASE, RED, False),
        (RED, RED, False),
        (RED, BLUE, False),
        (record("recovered", era=(1, "x"), serial=2), LATER, True),
        (LATER, record("recovered", era=(1, "x"), serial=2), False),
        (record("foreign", lineages=("other",), serial=9), BASE, False),
        (record("joined", lineages=("other", "fleet"), serial=9), BASE, True),
    ],
)
def test_a_record_supersedes_the_earlier_ones_of_its_own_fleet(new, old, supersedes):
    assert new.supersedes(old) is supersedes


def test_a_record_follows_its_parent_alone():
    chain = [None, record("before"), BASE, RED, LATER]
    for at, sent in enumerate(chain[1:]):
        child = Record.model_validate(msgpack.unpackb(msgpack.packb(sent.model_dump())))
        assert [other for other in chain if child.follows(other)] == [chain[at]]


@pytest.mark.parametrize("serial", [0, 1, 6])
def test_a_child_keeps_all_that_it_does_not_change(serial):
    kept = {"era": (2, "x"), "job": job()}
    parent = record("parent", serial=serial, command="old", **kept)
    expected = record("child", "ad", parent="parent", serial=serial + 1, command="new", **kept)
    assert parent.child("child", voters("ad"), command="new") == expected


@pytest.mark.parametrize(
    ("new", "old", "routine"),
    [
        (record("r", job=job()), BASE, True),
        (record("r", job=job(phase="scoring")), BASE, True),
        (record("r", job=job(phase="paused")), BASE, False),
        (record("r", job=job(phase="finished")), BASE, False),
        (record("r"), BASE, False),
        (record("r", job=job()), None, False),
        (record("r", "abd", job=job()), BASE, False),
        (record("r", "ab", job=job()), BASE, False),
    ],
)
def test_a_commit_is_routine_only_in_an_active_job_with_the_same_voters(new, old, routine):
    assert new.routine_after(old) is routine


def test_devices_may_fetch_the_model_but_not_the_rest_that_servers_hold():
    brief, weights, moments, revoked = map(Blob.of, (b"brief", b"weights", b"moments", b"d1\n"))
    full = record("r", job=job(sections={"optimiser": moments}), revoked=revoked)
    assert set(full.blobs()) == {brief, weights, moments, revoked}
    assert set(full.models()) == {brief, weights}
    assert BASE.blobs() == BASE.models() == []
