import pytest

from fedbus_core.blob import digest
from fedbus_core.brief import UnreadableJob
from fedbus_core.protocol.topics import Peer
from fedbus_core.protocol.transfer import Chunk, Pull
from fedbus_fl_server.checkpoints.replica import Replica
from fedbus_fl_server.checkpoints.store import Store
from tests.core.consensus.records import ballot, state, vote, voter
from tests.core.machine.by_hand import ByHand
from tests.fl_server.checkpoints.rounds import (
    HISTORY_FILE,
    after_round,
    blobs,
    history,
    model,
    model_file,
)
from tests.simulation.disk import Disk

ZERO, ONE, TWO, THREE = map(after_round, range(4))
PRIMARY, OPERATOR = Peer("server", "a"), Peer("operator", "op")


class Server:
    """The replica of server b, which has promised attempt 2 and holds round 0."""

    def __init__(self, *, empty=False, lost=None, check_job=lambda job, blobs: None):
        self.role, self.disk = ByHand("server", "b"), Disk()
        store = Store(self.disk)
        if not empty:
            store.gather(ZERO, blobs(0), history=True)
        store.save(vote("b", 2, None if empty else ZERO))
        self.disk.files.pop(lost, None)
        self.replica = Replica(self.role, Store(self.disk), check_job, lambda: None)
        self.replica.load()
        self.role.settle()

    def hear(self, state):
        self.replica.follow(state)
        self.role.settle()
        return self.replica.vote

    def offer(self, attempt, record):
        self.replica.offer(ballot(attempt), record, blobs(record.serial))
        self.role.settle()
        return self.replica.vote

    def serve(self, *contents):
        """Answer the open pulls, which must be for exactly these. Returns who was asked."""
        by_size = {(digest(data), len(data)): data for data in contents}
        pulls = self.role.sent(Pull)
        assert len(pulls) == len(contents)
        for peer, pull in pulls:
            data = contents[-1] if pull.name == HISTORY_FILE else by_size[pull.name, pull.end]
            self.replica.fetcher.on_chunk(peer, Chunk(name=pull.name, offset=0, data=data))
        self.role.settle()
        return {peer for peer, _ in pulls}

    def stored(self):
        return Store(self.disk).load(voter("n"))


def test_a_promise_shows_only_once_it_is_on_disk():
    server = Server()
    server.replica.follow(state(3, ZERO))
    assert server.replica.vote == vote("b", 2, ZERO)
    assert not server.replica.ready_for(state(3, ZERO))
    server.role.settle()
    assert server.replica.vote == server.stored() == vote("b", 3, ZERO)
    assert server.replica.ready_for(state(3, ZERO))
    assert not server.replica.ready_for(state(2, ZERO))
    assert not server.replica.ready_for(state(3, ONE))


def test_a_promise_waits_for_no_blob():
    assert Server().hear(state(3, THREE)) == vote("b", 3, ZERO)


def test_a_lower_ballot_is_ignored():
    server = Server()
    assert server.hear(state(1, ZERO, ONE)) == server.offer(1, ONE) == vote("b", 2, ZERO)
    assert not server.role.sent(Pull)


@pytest.mark.parametrize(("attempt", "accepted"), [(1, False), (2, True), (3, False)])
def test_a_primarys_proposal_counts_only_in_the_leaders_ballot(attempt, accepted):
    server = Server()
    server.hear(state(2, ZERO))
    expected = vote("b", 2, ZERO, ONE, 2) if accepted else vote("b", 2, ZERO)
    assert server.offer(attempt, ONE) == server.stored() == expected


def test_a_proposal_is_not_carried_into_a_later_ballot():
    server = Server()
    server.hear(state(2, ZERO))
    server.offer(2, ONE)
    assert server.hear(state(3, ZERO)) == vote("b", 3, ZERO, ONE, 2)


@pytest.mark.parametrize("late", [(2, ZERO), (1, TWO)])
def test_a_late_offer_does_not_displace_one_that_waits_for_its_state(late):
    server = Server()
    server.offer(2, ONE)
    server.offer(*late)
    assert server.hear(state(2, ZERO)) == vote("b", 2, ZERO, ONE, 2)


def test_a_proposal_is_accepted_only_once_its_model_is_on_disk():
    server = Server()
    assert server.hear(state(2, ZERO, ONE)) == server.stored() == vote("b", 2, ZERO)
    assert server.serve(model(1)) == {PRIMARY}
    assert server.replica.vote == server.stored() == vote("b", 2, ZERO, ONE, 2)
    assert server.disk.files[model_file(1)] == model(1)
    assert server.replica.holds == {"r0", "r1"}
    assert HISTORY_FILE not in server.disk.files


@pytest.mark.parametrize(("phase", "on_disk"), [("running", ZERO), ("finished", None)])
def test_a_commit_is_written_unless_another_proposal_follows(phase, on_disk):
    server, record = Server(), after_round(1, phase=phase)
    server.hear(state(2, ZERO))
    server.offer(2, record)
    server.hear(state(2, record))
    assert server.replica.has(record) and server.replica.holds == {"r1"}
    assert server.replica.blobs == blobs(1)
    assert server.stored().committed == (on_disk or record)
    assert server.disk.files[HISTORY_FILE] == history(1)


@pytest.mark.parametrize("other", ["another", "r1a"])
def test_the_commit_of_another_record_does_not_commit_the_proposal(other):
    server = Server()
    server.hear(state(2, ZERO))
    server.offer(2, ONE)
    server.replica.commit(other)
    assert server.replica.committed == ZERO


def test_a_server_that_is_behind_pulls_the_model_and_the_history():
    server = Server()
    server.hear(state(2, THREE))
    assert not server.replica.has(THREE)
    server.serve(model(3), history(3))
    assert server.replica.has(THREE) and server.stored() == vote("b", 2, THREE)
    assert server.disk.files[HISTORY_FILE] == history(3)


def test_a_damaged_checkpoint_is_mended_before_anything_is_accepted_on_it():
    server = Server(lost=model_file(0))
    server.hear(state(2, ZERO))
    assert server.offer(2, ONE) == vote("b", 2, ZERO)
    assert not server.replica.has(ZERO)
    server.serve(model(0))
    assert server.replica.has(ZERO) and server.stored() == vote("b", 2, ZERO, ONE, 2)


def test_on_a_full_disk_it_casts_no_vote_until_there_is_room():
    server = Server()
    server.disk.full = True
    assert server.hear(state(3, ZERO)) == vote("b", 2, ZERO)
    assert "No space left" in server.replica.trouble and not server.replica.has(ZERO)
    server.disk.full, server.role.now = False, 5.0
    server.replica.tick()
    server.role.settle()
    assert server.stored() == vote("b", 3, ZERO)
    assert (server.replica.trouble, server.replica.reloads) == (None, 1)


def unreadable(job, blobs):
    raise UnreadableJob("it is too new")


def test_only_the_primary_pulls_a_submitted_job_from_the_operator():
    primary, other = Server(empty=True), Server(empty=True)
    primary.hear(state(2, None, ZERO, servers="ba", operator="op"))
    other.hear(state(2, None, ZERO, servers="ab", operator="op"))
    assert primary.serve(b"brief", model(0)) == {OPERATOR}
    assert primary.stored() == vote("b", 2, None, ZERO, 2)
    assert not other.role.sent(Pull)


def test_an_unreadable_job_is_refused_at_submit_but_stored_once_another_voter_has_it():
    server = Server(empty=True, check_job=unreadable)
    server.hear(state(2, None, ZERO, servers="ba", operator="op"))
    server.serve(b"brief", model(0))
    assert server.replica.refused == ("job", "it is too new")
    assert server.stored() == vote("b", 2)
    assert server.hear(state(3, None, ZERO)) == vote("b", 3, None, ZERO, 3)
