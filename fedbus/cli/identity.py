"""A daemon's state folder, and the id that it keeps there."""

import os
import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedbus.state_folder import StateFolder
from fedbus_core.errors import FedbusError
from fedbus_core.topics import check_id

ID_FILE = "id"


@contextmanager
def identity(
    role: str, fleet: str, id: str | None, state: Path | None
) -> Iterator[tuple[str, StateFolder]]:
    if id is not None:
        check_id(id, "an --id")
    with StateFolder(state or default_state(role, fleet, id)) as folder:
        try:
            kept = _kept_id(folder)
            if id and kept and id != kept and role != "agent":  # its votes are in that name
                raise FedbusError(
                    f"{folder.path} is the state folder of {kept!r}. "
                    f"Start with --id {kept}, or give {id!r} its own folder with --state."
                )
            id = id or kept or new_id()
            if id != kept:
                folder.write(ID_FILE, f"{id}\n".encode())
        except OSError as error:
            raise FedbusError(
                f"Cannot keep the id in {folder.path}: {error.strerror}. Check --state."
            ) from None
        yield id, folder


def default_state(role: str, fleet: str, id: str | None) -> Path:
    if systemd := os.environ.get("STATE_DIRECTORY"):
        base = Path(systemd.split(":")[0])
    else:
        base = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "fedbus")
    return base / fleet / (f"{role}-{id}" if id else role)


def new_id() -> str:
    """Devices that boot from one image share a host name, so that alone would not do."""
    host = re.sub(r"[^A-Za-z0-9]+", "-", socket.gethostname().partition(".")[0])[:40].strip("-")
    return f"{host or 'host'}-{secrets.token_hex(5)}"


def _kept_id(folder: StateFolder) -> str | None:
    if ID_FILE not in folder.names():
        return None
    text = folder.read(ID_FILE, 0, 200).decode("utf-8-sig", "replace").strip()
    return check_id(text, f"the id in {folder.path / ID_FILE}") if text else None
