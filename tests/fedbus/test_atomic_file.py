"""Every kind of file that Fedbus stores is synced, renamed, and then its folder is synced."""

import os

import pytest

from fedbus.daemon.state_folder import StateFolder
from fedbus.job.model_files import replacing
from tests.fleet.secure import new_fleet


def state_file(folder):
    with StateFolder(folder) as state:
        state.write("id", b"pump-1")
    return folder / "id"


def model_file(folder):
    with replacing(folder / "model.npz") as file:
        file.write(b"weights")
    return folder / "model.npz"


def kit_key(folder):
    return new_fleet(folder).add("device", "pump-1") / "key.pem"


@pytest.mark.parametrize("write", [state_file, model_file, kit_key])
def test_content_is_synced_before_the_rename_and_the_folder_after(tmp_path, monkeypatch, write):
    steps, rename = [], os.replace

    def replace(old, new, **folders):
        steps.append(("rename", os.stat(old, dir_fd=folders.get("src_dir_fd")).st_ino))
        rename(old, new, **folders)

    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr(os, "fsync", lambda file: steps.append(("sync", os.fstat(file).st_ino)))
    path = write(tmp_path / "new")

    file, folder = path.stat().st_ino, path.parent.stat().st_ino
    threes = zip(steps, steps[1:], steps[2:], strict=False)
    assert (("sync", file), ("rename", file), ("sync", folder)) in threes


def test_a_key_is_private_and_a_model_follows_the_umask(tmp_path):
    before = os.umask(0o022)
    try:
        paths = kit_key(tmp_path / "fleet"), model_file(tmp_path)
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in paths] == [0o600, 0o644]
