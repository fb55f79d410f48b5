import errno

import pytest

from fedbus_core.blob import Blob, digest
from fedbus_core.brief import UnreadableJob
from fedbus_core.errors import FedbusError
from fedbus_core.protocol.topics import Peer
from fedbus_core.protocol.transfer import Chunk, Pull
from fedbus_fl_server.checkpoints.replica import Replica
from fedbus_fl_server.checkpoints.store import Store
from tests.core.consensus.records import ballot, record, state, vote, voter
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
    """The replica of server b, which has promised attempt 2. It starts at 1000 s."""

    def __init__(self, *, rounds=(0,), proposal=None, lost=None, check_job=lambda *_: None):
        self.role, self.disk = ByHand("server", "b"), Disk()
        self.role.now, store, committed = 1000.0, Store(self.disk), None
        for round in rounds:
            store.gather(committed := after_round(round), blobs(round), history=True)
            store.save(vote("b", 2, committed))
        if proposal:
            store.gather(proposal, blobs(proposal.serial), history=False)
        store.save(vote("b", 2, committed, proposal, 2 if proposal else 0))
        self.disk.files.pop(lost, None)
        self.replica = Replica(self.role, Store(self.disk, keep=1), check_job, lambda: None)
        self.replica.load()
        self.role.settle()

    def wait(self, seconds):
        self.role.now += seconds
        self.replica.tick()
        self.role.settle()

    def hear(self, state):
        self.replica.follow(state)
        self.role.settle()
        return self.replica.vote

    def offer(self, attempt, proposal):
        self.replica.offer(ballot(attempt), proposal, blobs(proposal.serial))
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
    damaged = Server(proposal=ONE, lost=model_file(1))
    assert damaged.hear(state(3, ZERO)) == vote("b", 3, ZERO, ONE, 2)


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
    assert (server.replica.holds, server.replica.stored) == ({"r0", "r1"}, 1)
    assert HISTORY_FILE not in server.disk.files


@pytest.mark.parametrize(("phase", "on_disk"), [("running", ZERO), ("finished", None)])
def test_a_commit_is_written_unless_another_proposal_follows(phase, on_disk):
    server, new = Server(), after_round(1, phase=phase)
    server.hear(state(2, ZERO))
    server.offer(2, new)
    server.hear(state(2, new))
    assert server.replica.has(new) and server.replica.holds == {"r1"}
    assert server.replica.blobs == blobs(1)
    assert server.stored().committed == (on_disk or new)
    assert server.disk.files[HISTORY_FILE] == history(1)


@pytest.mark.parametrize("id", ["a", "z"])
@pytest.mark.parametrize("committed", ["r0", "rival"])
def test_the_commit_of_another_record_does_not_commit_the_proposal(id, committed):
    server = Server(proposal=ZERO.child(id, ZERO.voters, job=ONE.job))
    server.replica.commit(committed)
    assert server.replica.committed == ZERO


@pytest.mark.parametrize("id", ["a", "z"])
def test_a_proposal_that_is_given_up_does_not_hold_up_the_next(id):
    server, rival = Server(), ZERO.child(id, ZERO.voters)
    server.hear(state(2, ZERO, ONE))
    assert server.hear(state(3, ZERO, rival)) == vote("b", 3, ZERO, rival, 3)


def test_an_offer_brings_the_model_that_was_being_pulled():
    server = Server()
    server.hear(state(2, ZERO, ONE))
    assert server.offer(2, ONE) == vote("b", 2, ZERO, ONE, 2)


@pytest.mark.parametrize("serial", [1, 2])
def test_the_model_of_a_proposal_that_lost_leaves_memory(serial):
    server = Server()
    server.hear(state(2, ZERO))
    server.offer(2, ONE)
    server.hear(state(3, ZERO.child("rival", ZERO.voters, serial=serial)))
    assert server.replica.blobs == blobs(0)


def test_a_record_without_a_job_is_pulled_too():
    server, first = Server(rounds=()), record("first", revoked=Blob.of(b"d1\n"))
    server.hear(state(2, first))
    server.serve(b"d1\n")
    assert server.replica.has(first)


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


@pytest.mark.parametrize(
    ("lost", "holds", "intact"),
    [
        (None, {"r2", "r3"}, None),
        (model_file(3), {"r2"}, TWO),
        (model_file(2), {"r3"}, THREE),
    ],
)
def test_a_restart_finds_which_records_are_whole(lost, holds, intact):
    replica = Server(rounds=range(3), proposal=THREE, lost=lost).replica
    assert (replica.holds, replica.intact) == (holds, intact)
    assert replica.vote == vote("b", 2, TWO, THREE, 2)
    assert [replica.has(other) for other in (None, ONE, THREE)] == [False] * 3


def test_a_record_with_a_changed_history_is_not_whole():
    server = Server(rounds=range(3))
    server.disk.files[HISTORY_FILE] = history(2).replace(b"1", b"7")
    server.replica.load()
    server.role.settle()
    assert server.replica.holds == set()


@pytest.mark.parametrize("lost", [model_file(0), model_file(1)])
def test_a_commit_skips_the_disk_only_between_two_whole_records(lost):
    server = Server(proposal=ONE, lost=lost)
    server.replica.commit("r1")
    assert server.replica.committed == ZERO


def test_a_model_counts_as_committed_from_its_commit_on_and_no_sooner():
    server = Server(rounds=range(2), proposal=TWO)

    def committed():
        return [n for n in range(9) if server.replica.ever_committed(digest(model(n)))]

    assert committed() == [0, 1]
    server.hear(state(2, TWO))
    assert committed() == [0, 1, 2]


def test_one_write_waits_for_another():
    server = Server()
    server.replica.follow(state(3, ZERO))
    server.replica.follow(state(4, ZERO))
    assert len(server.role.waiting_work()) == 1
    server.role.settle()
    assert server.stored() == vote("b", 4, ZERO)


def test_old_models_are_pruned_half_a_second_after_a_write():
    server = Server(rounds=range(3))
    server.hear(state(3, TWO))
    server.wait(0.25)
    assert model_file(0) in server.disk.files
    server.wait(0.25)
    assert model_file(0) not in server.disk.files


def test_on_a_full_disk_it_casts_no_vote_and_tries_again_after_five_seconds():
    server = Server()
    for times, attempt in enumerate((3, 4), 1):
        server.disk.full = True
        assert server.hear(state(attempt, ZERO)) == vote("b", attempt - 1, ZERO)
        assert server.replica.trouble.endswith("(No space left on device)")
        server.disk.full = False
        server.wait(4.5)
        assert server.hear(state(attempt, ZERO)) == vote("b", attempt - 1, ZERO)
        assert not server.replica.has(ZERO)
        server.wait(0.5)
        assert server.stored() == vote("b", attempt, ZERO)
        assert (server.replica.trouble, server.replica.reloads) == (None, times)


@pytest.mark.parametrize(("seconds", "stuck"), [(1, 0), (120, 0), (120.5, 1), (1000, 1)])
def test_a_disk_that_does_not_answer_for_two_minutes_is_trouble(seconds, stuck):
    server = Server()
    server.replica.follow(state(3, ZERO))
    server.role.now += seconds
    server.replica.tick()
    assert bool(server.replica.trouble) == stuck
    server.role.settle()
    assert server.replica.ready_for(state(3, ZERO))


def failing(code):
    def fail(*_):
        raise OSError(code, "it fails")

    return fail


@pytest.mark.parametrize("code", [errno.EACCES, errno.EROFS])
def test_a_folder_that_cannot_be_used_stops_a_server_only_at_its_start(code):
    running, role = Server(), ByHand("server", "b")
    running.disk.write = running.disk.names = failing(code)
    running.hear(state(3, ZERO))
    assert "it fails" in running.replica.trouble
    Replica(role, Store(running.disk), unreadable, lambda: None).load()
    with pytest.raises(FedbusError, match="Cannot use the state folder"):
        role.settle()


@pytest.mark.parametrize(("servers", "source"), [("ab", "a"), ("cab", "c"), ("bc", "c")])
def test_a_proposal_is_pulled_from_the_primary_first_and_never_from_oneself(servers, source):
    server = Server()
    server.hear(state(2, ZERO, ONE, servers=servers))
    assert server.serve(model(1)) == {Peer("server", source)}


def unreadable(job, blobs):
    raise UnreadableJob("it is too new")


@pytest.mark.parametrize("others", ["ab", "cb"])
def test_only_the_primary_pulls_a_submitted_job_from_the_operator(others):
    primary, other = Server(rounds=()), Server(rounds=())
    primary.hear(state(2, None, ZERO, servers="ba", operator="op"))
    other.hear(state(2, None, ZERO, servers=others, operator="op"))
    assert primary.serve(b"brief", model(0)) == {OPERATOR}
    assert primary.stored() == vote("b", 2, None, ZERO, 2)
    assert not other.role.sent(Pull)


def test_an_unreadable_job_is_refused_at_submit_but_stored_once_another_voter_has_it():
    server = Server(rounds=(), check_job=unreadable)
    server.hear(state(2, None, ZERO, servers="ba", operator="op"))
    server.serve(b"brief", model(0))
    assert server.replica.refused == ("job", "it is too new")
    assert server.stored() == vote("b", 2)
    assert server.hear(state(2, None, ZERO, servers="ba", operator="op")) == vote("b", 2)
    assert server.hear(state(3, None, ZERO)) == vote("b", 3, None, ZERO, 3)


@pytest.mark.parametrize(("id", "refused"), [("job", False), ("a-new", True), ("z-new", True)])
def test_only_a_new_job_can_be_refused_so_an_unreadable_one_can_be_stopped(id, refused):
    server, proposal = (
        Server(check_job=unreadable),
        ZERO.child("r1", (), job=after_round(0, id=id).job),
    )
    server.hear(state(2, ZERO, proposal, servers="ba", operator="op"))
    assert server.stored().proposal == (None if refused else proposal)


@pytest.mark.parametrize("next_id", ["a-next", "z-next"])
def test_a_refused_job_does_not_bar_the_next(next_id):
    server = Server(check_job=lambda job, blobs: job.id == "bad" and unreadable(job, blobs))
    for attempt, id in enumerate(("bad", next_id), 2):
        proposal = ZERO.child(id, (), job=after_round(0, id=id).job)
        server.hear(state(attempt, ZERO, proposal, servers="ba", operator="op"))
    assert server.stored() == vote("b", 3, ZERO, proposal, 3)


def test_a_full_disk_at_submit_is_no_fault_of_the_job():
    server = Server(rounds=())
    server.hear(state(2, None, ZERO, servers="ba", operator="op"))
    server.disk.full = True
    server.serve(b"brief", model(0))
    assert server.replica.trouble and not server.replica.refused
