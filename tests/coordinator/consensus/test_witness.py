import pytest

from fedbus_coordinator.consensus.witness import FILE, Witness
from fedbus_core.consensus.vote import Vote
from fedbus_core.errors import FedbusError
from tests.core.consensus.records import BASE, LATER, RED, ballot, job, record, state, vote
from tests.core.machine.by_hand import ByHand
from tests.simulation.disk import Disk

ROUND = record("round", parent="base", serial=5, job=job())
NEXT_ROUND = record("next", parent="round", serial=6, job=job())


class Daemon:
    """A witness that has started on a disk with this vote."""

    def __init__(self, stored=None, disk=None):
        self.role, self.disk, self.told = ByHand("coordinator", "C"), disk or Disk(), []
        if stored:
            self.disk.write(FILE, *stored.to_file())
        self.witness = Witness(self.role, self.disk, lambda: self.told.append(self.witness.vote))
        self.witness.load()
        self.role.settle()

    def hear(self, state):
        self.witness.follow(state)
        self.role.settle()
        return self.witness.vote

    def stored(self):
        return Vote.from_file(FILE, self.disk.read(FILE))


# It has promised attempt 2 and holds BASE. The state that it hears, and the vote that it stores.
WRITES = {
    "nothing for a lower ballot": (state(1, RED, LATER, witness=True), None),
    "nothing that it has": (state(2, BASE), None),
    "a promise": (state(3, BASE), vote("C", 3, BASE)),
    "a promise to a leader that knows no record": (state(3), vote("C", 3, BASE)),
    "a commit": (state(2, RED), vote("C", 2, RED)),
    "no proposal before the servers": (state(2, BASE, RED), None),
    "a proposal after the servers": (state(2, BASE, RED, witness=True), vote("C", 2, BASE, RED, 2)),
    "all three at once": (state(3, RED, LATER, witness=True), vote("C", 3, RED, LATER, 3)),
    "no routine commit alone": (state(2, ROUND), None),
    "a routine commit with a promise": (state(3, ROUND), vote("C", 3, ROUND)),
    "a routine commit with a proposal": (
        state(2, ROUND, NEXT_ROUND, witness=True),
        vote("C", 2, ROUND, NEXT_ROUND, 2),
    ),
    "nothing of another fleet's lower ballot": (state(1, record("x", lineages=("x",))), None),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_witness_writes(name):
    heard, written = WRITES[name]
    before = vote("C", 2, BASE)
    daemon = Daemon(before)
    assert daemon.hear(heard) == daemon.stored() == (written or before)
    assert daemon.told == [before, *filter(None, [written])]


def test_a_vote_shows_only_once_it_is_on_disk_and_writes_take_turns():
    daemon = Daemon(vote("C", 1, BASE))
    daemon.witness.follow(state(3, BASE))
    daemon.witness.follow(state(4, BASE))
    assert daemon.witness.vote == vote("C", 1, BASE)
    assert len(daemon.role.waiting_work()) == 1
    daemon.role.settle()
    assert [told.promised.attempt for told in daemon.told] == [1, 3, 4]


def test_a_state_heard_while_loading_is_followed_afterwards():
    role = ByHand("coordinator", "C")
    witness = Witness(role, Disk(), lambda: None)
    witness.load()
    witness.follow(state(1, BASE))
    role.settle()
    assert (witness.vote.promised, witness.vote.committed) == (ballot(1), BASE)


def test_it_joins_another_fleet_as_a_new_voter():
    other, old = record("other", lineages=("other",)), vote("C", 1, BASE, RED, 1)
    new = Daemon(old).hear(state(2, other))
    assert new.voter != old.voter and new.voter.name == "coordinator C"
    assert new == Vote(voter=new.voter, promised=ballot(2), committed=other)


def test_after_damage_it_is_a_new_voter():
    disk, old = Daemon(vote("C", 1, BASE)).disk, vote("C").voter
    disk.files[FILE] = disk.files[FILE][:-1]
    new = Daemon(disk=disk).witness.vote
    assert new == Vote(voter=new.voter) and new.voter != old


def test_a_folder_that_cannot_be_read_stops_the_daemon():
    class Locked(Disk):
        def names(self):
            raise PermissionError("locked")

    with pytest.raises(FedbusError, match="Cannot read the state folder: locked"):
        Daemon(disk=Locked())


def test_on_a_full_disk_it_promises_nothing_and_tries_again_after_five_seconds():
    daemon = Daemon(vote("C", 1, BASE))
    daemon.role.now, daemon.disk.full = 100.0, True
    assert daemon.hear(state(2, BASE)).promised == ballot(1)
    daemon.role.now, daemon.disk.full = 104.9, False
    assert daemon.hear(state(2, BASE)).promised == ballot(1)
    daemon.role.now = 105.0
    assert daemon.hear(state(2, BASE)).promised == ballot(2)


def test_a_bug_in_a_write_is_not_taken_for_a_full_disk():
    daemon = Daemon()
    daemon.disk.write = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        daemon.hear(state(1))
