"""A daemon's state folder, and the id and the certificate that it keeps there."""

import os
import re
import secrets
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from fedbus.client.connection import ConnectionOptions
from fedbus.daemon.state_folder import StateFolder
from fedbus.fleet.credentials import Credentials, is_of_another_fleet
from fedbus.fleet.revocation.holders import RevokedHolders
from fedbus.fleet.revocation.keeper import Keeper
from fedbus.fleet.settings import HUB
from fedbus.fleet.vouching import check_holders, hub_fingerprint, is_revoked, vouch
from fedbus_broker.security.acl import KEEPERS, site_prefix
from fedbus_broker.shell.shell import run_daemon
from fedbus_broker.shell.throttle import Throttle
from fedbus_core.errors import FedbusError
from fedbus_core.machine.machine import Machine
from fedbus_core.machine.role import Role
from fedbus_core.protocol.topics import check_id

ID_FILE = "id"


class Identity:
    """A daemon's id, state folder and certificate. It runs the daemon's roles with them."""

    def __init__(self, connection: ConnectionOptions, id: str, folder: StateFolder) -> None:
        self.id, self.folder = id, folder
        self.credentials = (
            Credentials(connection, connection.kit, id, folder) if connection.kit else None
        )
        self._connection = connection
        # Without a kit there is no authority, and key holders are taken at their word.
        kit, self._revoked = connection.kit, RevokedHolders(connection.topics)
        self.vouch = partial(vouch, kit) if kit else None
        self.is_revoked = partial(is_revoked, kit, self._revoked.by_site) if kit else None
        self.check_holders = partial(check_holders, kit, self._revoked.by_site) if kit else None

    def serve(self, roles: Sequence[Role], throttle: Throttle | None = None) -> None:
        """Run the roles until the process is told to stop."""
        connection, log, beside = self._connection, roles[0].log, list[Machine]()
        log.info("started", fleet=connection.fleet_name, state=str(self.folder.path))
        if self.credentials:
            self.credentials.obtain()
            connection, user = self.credentials.connection(), self.credentials.user
            beside += [self.credentials.renewer(), self._revoked]
            if roles[0].me.role in KEEPERS:
                beside.append(
                    Keeper(connection.topics, user, self.folder, lambda: shell.start_over())
                )
        shell = connection.shell(roles, beside=beside, throttle=throttle)
        run_daemon(shell)
        log.info("stopped")


@contextmanager
def identity(
    role: str, connection: ConnectionOptions, id: str | None, state: Path | None
) -> Iterator[Identity]:
    """Locks a daemon's state folder for the block, and reads or creates the id in it."""
    if connection.kit and connection.kit.role != "enrolment":
        id = connection.settle("id", id, "")
    if id is not None:
        check_id(id, "an --id")
    with StateFolder(state or default_state(role, connection, id)) as folder:
        try:
            kept = _kept_id(folder)
            if id and kept and id != kept and role != "agent":  # its votes are under the old id
                raise FedbusError(
                    f"{folder.path} is the state folder of {kept!r}. "
                    f"Start with --id {kept}, or give {id!r} its own folder with --state."
                )
            id = id or kept or new_id(connection.kit.site if connection.kit else HUB)
            if id != kept:
                folder.write(ID_FILE, f"{id}\n".encode())
        except OSError as error:
            raise FedbusError(
                f"Cannot keep the id in {folder.path}: {error.strerror}. Check --state."
            ) from None
        yield Identity(connection, id, folder)


def default_state(role: str, connection: ConnectionOptions, id: str | None) -> Path:
    """The state folder to use without --state.

    A server's or coordinator's is named for the fleet's authority too, since most fleets are named
    "default". A new fleet would otherwise hand an earlier one's models to its devices.
    """
    if systemd := os.environ.get("STATE_DIRECTORY"):
        base = Path(systemd.split(":")[0])
    else:
        base = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "fedbus")
    fleet, own = connection.fleet_name, f"{role}-{id}" if id else role
    by_name, kit = base.expanduser() / fleet / own, connection.kit
    if role == "agent" or kit is None or not (authority := hub_fingerprint(kit)):
        return by_name
    by_authority = base.expanduser() / f"{fleet}@{authority}" / own
    # Release 0.1.0 named every folder by the fleet alone, and such a folder stays in use.
    is_inherited = os.path.exists(by_name) and not is_of_another_fleet(by_name, kit)
    return by_name if is_inherited and not os.path.exists(by_authority) else by_authority


def new_id(site: str) -> str:
    """The host name and a random part, since devices that boot from one image share a host name."""
    host = re.sub(r"[^A-Za-z0-9]+", "-", socket.gethostname().partition(".")[0])[:40].strip("-")
    name = ("" if site == HUB else site_prefix(site)) + (host or "host")
    return f"{name[:53]}-{secrets.token_hex(5)}"  # an id has at most 64 letters


def _kept_id(folder: StateFolder) -> str | None:
    if ID_FILE not in folder.names():
        return None
    text = folder.read(ID_FILE, 0, 200).decode("utf-8-sig", "replace").strip()
    return check_id(text, f"the id in {folder.path / ID_FILE}") if text else None
