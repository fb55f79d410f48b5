from contextlib import suppress

import pytest

from fedbus_core.consensus.vote import Vote
from fedbus_fl_server.checkpoints.store import Store
from tests.core.consensus.records import ballot, vote, voter
from tests.fl_server.checkpoints.rounds import (
    HISTORY_FILE,
    after_round,
    blobs,
    history,
    model_file,
)
from tests.simulation.disk import Disk, Killed

NEW = voter("n")


def commit(store, round):
    assert not store.gather(after_round(round), blobs(round), history=True).missing
    store.save(vote("a", 1, after_round(round)))


def stored(rounds, keep=10):
    disk = Disk()
    store = Store(disk, keep)
    store.load(voter("a"))
    for round in range(rounds + 1):
        commit(store, round)
    return store, disk


def checkpoints(disk):
    return [name for name in disk.files if name.startswith("checkpoint-")]


def test_a_new_voter_is_on_disk_before_it_speaks():
    disk = Disk()
    assert Store(disk).load(voter("a")) == Store(disk).load(NEW) == vote("a")


def test_the_newest_vote_is_loaded_by_number_and_spools_are_dropped():
    _, disk = stored(11)
    disk.write("spool-upload", b"half")
    assert Store(disk).load(NEW) == vote("a", 1, after_round(11))
    assert "spool-upload" not in disk.files


@pytest.mark.parametrize("writes", range(12))
def test_a_power_cut_at_any_write_leaves_a_whole_checkpoint(writes):
    store, disk = stored(2, keep=1)
    disk.fuse = writes
    with suppress(Killed):
        commit(store, 3)
        store.prune()
    disk.cut_power()
    disk.fuse, store = None, Store(disk)
    loaded = store.load(NEW)
    round = loaded.committed.serial
    assert loaded == vote("a", 1, after_round(3 if writes >= 3 else 2))
    assert store.gather(loaded.committed, {}, history=True).found == blobs(round)
    assert disk.files[HISTORY_FILE] == history(round)


def test_a_server_that_lost_its_newest_checkpoint_is_a_new_voter_without_a_proposal():
    store, disk = stored(1)
    store.save(vote("a", 2, after_round(1), after_round(2), 2))
    store.save(vote("a", 3, after_round(1), after_round(2), 2))
    newest = checkpoints(disk)[-1]
    disk.files[newest] = damaged = disk.files[newest][:-1]
    expected = Vote(voter=NEW, promised=ballot(2), committed=after_round(1))
    assert Store(disk).load(NEW) == Store(disk).load(voter("x")) == expected
    assert disk.files[f"damaged-{newest}"] == damaged


def test_damage_to_an_older_checkpoint_costs_no_vote():
    _, disk = stored(2)
    older = checkpoints(disk)[-2]
    disk.files[older] = b""
    assert Store(disk).load(NEW) == vote("a", 1, after_round(2))
    assert older not in disk.files and f"damaged-{older}" in disk.files


def test_a_damaged_model_is_missing_and_the_one_before_is_intact():
    _, disk = stored(2)
    disk.files[model_file(2)] = b"model ?"
    store, weights = Store(disk), after_round(2).job.weights
    store.load(NEW)
    assert store.gather(after_round(2), {}, history=True).missing == {weights.digest: weights}
    assert store.intact() == after_round(1)


def test_pruning_keeps_the_last_models_and_a_proposals():
    store, disk = stored(6, keep=3)
    store.gather(after_round(7), blobs(7), history=False)
    store.save(vote("a", 1, after_round(6), after_round(7), 1))
    store.prune()
    assert [round for round in range(8) if model_file(round) in disk.files] == [4, 5, 6, 7]
    assert store.committed == {*blobs(4), *blobs(5), *blobs(6)}
