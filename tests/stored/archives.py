"""Packs a fleet's folders into an archive, and unpacks them for a test.

An archive holds `state/NAME` for each daemon, `fleet` if the fleet is a secure one, and `answers`:
what the release's own commands printed and exported just before it was killed.
"""

import re
import tarfile
from pathlib import Path

HERE = Path(__file__).parent
RELEASES = sorted(folder.name for folder in HERE.glob("[0-9]*"))


def pack(folder, archive):
    """Keeps the modes of files, and leaves out their owner. It never replaces an archive."""

    def without_owner(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(archive, "x:xz") as tar:
        for name in ("answers", "fleet", "state"):
            if (folder / name).exists():
                tar.add(folder / name, name, filter=without_owner)


def unpack(release, name, folder):
    with tarfile.open(HERE / release / f"{name}.tar.xz") as tar:
        tar.extractall(folder, filter="tar")


def change_port(fleet_folder, port):
    """In `fleet.toml` and each `kit.toml`, since the archive's own port may be in use."""
    settings = fleet_folder / "fleet.toml"
    old = re.search(r"^port = (\d+)$", settings.read_text(), re.MULTILINE)[1]
    settings.write_text(settings.read_text().replace(f"port = {old}", f"port = {port}"))
    for kit in fleet_folder.rglob("kit.toml"):
        kit.write_text(kit.read_text().replace(f':{old}"', f':{port}"'))
