"""Commits the hub's revocations to the fleet's record, by the folder's own operator.

That takes revoked devices out of the open round, and puts each revocation into the audit trail.
"""

import asyncio
import re
import textwrap
from collections.abc import Iterable
from typing import NoReturn

import structlog

from fedbus.client.client import Client
from fedbus.client.connection import ConnectionOptions
from fedbus.fleet.folder import REVOKER, FleetFolder
from fedbus.fleet.kit import Kit
from fedbus.fleet.members_db import MemberEntry, MembersDb, Revocation
from fedbus.fleet.revocation.signed_list import learn, signed, verified
from fedbus_core.blob import Blob
from fedbus_core.consensus.record import Record
from fedbus_core.errors import FedbusError
from fedbus_core.limits import ID_PATTERN, REVOKED_NAMES_LENGTH
from fedbus_core.protocol.control import State
from fedbus_core.revoked import Revoked

log = structlog.get_logger()

LOOK_SECONDS = 1.0
TRIES = 5  # to tell the servers, while other commands come first


class ServersCopy:
    """The servers' copy of the revocations, which the folder's own operator reads and writes."""

    def __init__(self, folder: FleetFolder, client: Client) -> None:
        self._folder, self._client = folder, client

    @staticmethod
    def connection(folder: FleetFolder) -> ConnectionOptions:
        return ConnectionOptions(folder.settings.local.origin, kit=Kit.read(folder.kit(REVOKER)))

    async def agree(self) -> None:
        """Returns once the servers and the folder have the same revocations."""
        refusals = 0
        while missing := await self._read(await self._client.ready()):
            try:
                await self._client.revoke(*missing)
            except FedbusError:
                if (refusals := refusals + 1) == TRIES or not self._is_settled():
                    raise

    async def keep(self) -> NoReturn:
        """Brings the two to agree, and again whenever either changes."""
        client, agreed = self._client, None
        while True:
            await client.until(lambda: self._is_settled() and client.state and client.state.servers)
            try:
                state = await client.ready()
                founded = state.committed is not None
                written = (await asyncio.to_thread(self._folder.versions)).written
                versions = founded, _blob(state), written
                if versions != agreed:
                    # Without a record, a command would found a fleet on whichever servers run.
                    if await self._read(state) and founded:
                        await self.agree()
                    agreed = versions
            except FedbusError as error:
                log.warning("cannot share the revocations with the servers", cause=str(error))
            await asyncio.sleep(LOOK_SECONDS)

    def _is_settled(self) -> bool:
        return bool(self._client.state and self._client.state.settled)

    async def _read(self, state: State) -> tuple[Revoked, str] | None:
        """Takes in what the servers know. Returns what they should hold, and who is new in it."""
        data = await self._client.fetch(blob) if (blob := _blob(state)) else b""
        if data is None:
            raise FedbusError("No server gives out the list of revocations.")
        theirs = Revoked.decode(data)
        by_name = not theirs.keys and not _has_revoked(state.committed)
        if (ours := await asyncio.to_thread(merge, self._folder, theirs, by_name)) is None:
            return None
        return ours, await asyncio.to_thread(_changes, self._folder, ours, theirs)


def merge(folder: FleetFolder, theirs: Revoked, by_name: bool = False) -> Revoked | None:
    """Adds the servers' revocations to the folder. Returns the union, if theirs is not that.

    With `by_name`, the list is from release 0.1.0, which left only devices' names, unsigned.
    """
    keys = verified(folder, theirs.keys)
    with folder.members_db(write=True) as db:
        learn(folder, db, _by_name(db, theirs.devices) if by_name else keys)
        devices, ours = frozenset(db.revoked_devices()), db.revocations()
    if (devices, ours) == (theirs.devices, keys):
        return None
    return Revoked(devices, signed(folder, ours))


def _changes(folder: FleetFolder, ours: Revoked, theirs: Revoked) -> str:
    """The members in which our list differs from theirs, for the audit trail."""
    now, before = (
        {(own.id, own.public_key) for own in verified(folder, side.keys)} for side in (ours, theirs)
    )
    with folder.members_db() as db:
        names = [
            f"{id} (reissued)" if (entry := db.find(id)) and not entry.revoked else id
            for id in sorted({id for id, _ in now - before})
        ]
    names += (f"({id} counts again)" for id in sorted(theirs.devices - ours.devices))
    return textwrap.shorten(" ".join(names), REVOKED_NAMES_LENGTH, placeholder=" ...")


def _has_revoked(record: Record | None) -> bool:
    """Whether an operator may have replaced the list since 0.1.0, which kept no audit trail."""
    return bool(record and (record.audit or any(act.action == "revoke" for act in record.acts)))


def _by_name(db: MembersDb, ids: Iterable[str]) -> list[Revocation]:
    """The revocations that these devices' names stand for. A reissued device is not meant."""
    entries = [
        db.find(id) or MemberEntry(id, "device") for id in ids if re.fullmatch(ID_PATTERN, id)
    ]
    meant = [entry for entry in entries if entry.role == "device" and not entry.tag]
    return [Revocation(entry.id, "device", entry.public_key, "", "") for entry in meant]


def _blob(state: State) -> Blob | None:
    return state.committed.revoked if state.committed else None
