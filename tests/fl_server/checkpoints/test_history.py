import pytest

from fedbus_core.blob import Blob
from fedbus_fl_server.checkpoints.history import HistoryFile
from tests.fl_server.checkpoints.rounds import HISTORY_FILE, after_round, history, line
from tests.simulation.disk import Disk

THIRD = after_round(3).job


def opened(content):
    disk = Disk()
    if content is not None:
        disk.write(HISTORY_FILE, content)
    return HistoryFile(disk), disk


def test_lines_are_appended_once_and_the_next_digest_is_foreseen():
    file, disk = opened(None)
    for round in (0, 1, 1, 2, 3, 3):
        assert file.reach(after_round(round).job)
        assert disk.files.get(HISTORY_FILE, b"") == history(round)
        assert file.extended(line(round + 1)) == Blob.of(history(round + 1))


@pytest.mark.parametrize(
    "content",
    [history(2), history(3), history(3)[:-4], history(2) + b'{"round":3,"lost":true}\n'],
    ids=["one line behind", "up to date", "a torn line", "another outcome"],
)
def test_a_file_that_differs_in_the_last_line_is_mended_from_the_record(content):
    file, disk = opened(content)
    assert file.reach(THIRD)
    assert disk.files[HISTORY_FILE] == history(3)


@pytest.mark.parametrize(
    "content",
    [None, history(1), history(3).replace(b"1", b"7")],
    ids=["no file", "two lines behind", "a changed line"],
)
def test_any_other_file_needs_a_peers_copy(content):
    file, disk = opened(content)
    assert not file.reach(THIRD)
    assert disk.files.get(HISTORY_FILE) == content
    assert file.reach(THIRD, history(3))
    assert disk.files[HISTORY_FILE] == history(3)


def test_only_synced_lines_outlast_a_power_cut():
    file, disk = opened(history(1))
    file.reach(after_round(2).job)
    file.sync()
    file.reach(THIRD)
    disk.cut_power()
    assert disk.files[HISTORY_FILE] == history(2)


@pytest.mark.parametrize(("before", "after"), [(2, 3), (1, 1), (4, 4)])
def test_a_line_is_restored_only_at_the_files_end(before, after):
    file, disk = opened(history(before))
    file.restore_line(THIRD)
    assert disk.files[HISTORY_FILE] == history(after)


def test_salvage_keeps_the_whole_lines_and_the_records_own():
    file, disk = opened(history(2)[:-4])
    salvaged = file.salvage(THIRD)
    assert file.reach(salvaged)
    assert disk.files[HISTORY_FILE] == (line(1) + line(3)).encode()
