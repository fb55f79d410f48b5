"""Writes the keys, kits and broker's files of a fleet folder."""

import os
from collections.abc import Mapping
from pathlib import Path

from fedbus.atomic_file import atomic_write, make_folder, open_folder


def write_private(folder: Path, files: Mapping[str, str | bytes]) -> None:
    """Replaces each file atomically. Only the folder's owner can read them."""
    make_folder(folder, 0o700)
    owner = folder.stat()
    with open_folder(folder) as descriptor:
        for name, content in files.items():
            with atomic_write(descriptor, name, 0o600) as file:
                if os.geteuid() == 0:  # a command under sudo must not lock the broker's user out
                    os.fchown(file.fileno(), owner.st_uid, owner.st_gid)
                file.write(os.fsencode(content))  # a path in the text may not be UTF-8
