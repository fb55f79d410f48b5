import os
import stat
import subprocess
import sys

import numpy as np
import pytest

from fedbus.daemon.state_folder import StateFolder
from fedbus_core.errors import FedbusError


@pytest.fixture
def folder(tmp_path):
    with StateFolder(tmp_path / "new" / "state") as folder:
        yield folder


def test_files_are_written_read_and_deleted(folder):
    numbers = np.arange(3, dtype="<f4")
    folder.write("b", b"a longer old text that goes")
    folder.write("b", b"01", b"", bytearray(b"23"), memoryview(numbers))
    folder.write("a")
    assert folder.names() == ["a", "b"]
    assert folder.read("a") == b""
    assert folder.read("b") == b"0123" + numbers.tobytes()
    assert folder.read("b", 1, 3) == b"12"
    assert folder.read("b", 4, 2**60) == numbers.tobytes()
    assert folder.read("b", 99) == b""
    folder.delete("b")
    folder.delete("b")
    with pytest.raises(FileNotFoundError):
        folder.read("b")


def test_write_at_makes_the_end_of_the_file(folder):
    folder.write_at("log", 0, b"one\n", sync=False)
    folder.write_at("log", 4, b"a torn line", sync=True)
    folder.write_at("log", 4, b"two\n", sync=True)
    assert folder.read("log") == b"one\ntwo\n"


def test_only_the_owner_can_read(folder):
    folder.write("a", b"x")
    assert stat.S_IMODE(folder.path.stat().st_mode) == 0o700
    assert stat.S_IMODE((folder.path / "a").stat().st_mode) == 0o600


def test_the_file_is_on_disk_before_its_name_and_the_name_before_the_return(folder, monkeypatch):
    synced = []
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.append((stat.S_ISDIR(os.fstat(fd).st_mode), folder.names()))
    )
    folder.write("a", b"x")
    assert synced == [(False, []), (True, ["a"])]
    synced.clear()
    for sync in (False, True, True):
        folder.write_at("log", 0, b"x", sync=sync)
    assert [is_folder for is_folder, _ in synced] == [False, False]


def test_a_failed_write_leaves_the_old_file_and_nothing_else(folder, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    folder.write("a", b"old")
    before = sorted(os.listdir(folder.path))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        folder.write("a", b"new")
    assert folder.read("a") == b"old"
    assert sorted(os.listdir(folder.path)) == before


CRASH = """
import os, sys
from fedbus.daemon.state_folder import StateFolder
folder = StateFolder(sys.argv[1])
folder.write("a", b"old")
os.fsync = lambda _: os.kill(os.getpid(), 9)
folder.write("a", b"new")
"""


def test_a_crash_leaves_the_old_file_and_no_lock(tmp_path):
    assert subprocess.run([sys.executable, "-c", CRASH, tmp_path]).returncode == -9
    assert len(os.listdir(tmp_path)) == 3
    with StateFolder(tmp_path) as folder:
        assert folder.read("a") == b"old"
        assert sorted(os.listdir(tmp_path)) == [".lock", "a"]


def test_a_folder_has_one_user_at_a_time(folder):
    with pytest.raises(FedbusError, match=f"{folder.path} is in use by process {os.getpid()}"):
        StateFolder(folder.path)
    folder.close()
    with StateFolder(folder.path) as second:
        with pytest.raises(OSError):
            folder.write("late", b"x")
        assert second.names() == []


def test_a_path_that_is_no_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FedbusError, match="file as a state folder: Not a directory"):
        StateFolder(tmp_path / "file")


@pytest.mark.parametrize("name", ["", "../a", "/a", ".lock"])
def test_a_name_cannot_leave_the_folder(folder, name):
    with pytest.raises(ValueError, match="plain file name"):
        folder.write(name, b"x")


def test_only_a_shared_file_can_be_read_by_the_group(tmp_path):
    with StateFolder(tmp_path) as folder:
        folder.write("key", b"1")
        folder.write("model", b"2", shared=True)
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("key", "model")] == [0o600, 0o640]
