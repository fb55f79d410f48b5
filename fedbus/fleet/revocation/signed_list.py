"""A fleet folder's revocations as others keep them, so that they outlive a restore of the folder.

Revoked keys only ever grow in number, so two lists merge by union. The authority signs each copy,
since those who keep one must not be able to revoke others.
"""

import hmac
from collections.abc import Iterable

import structlog
from pydantic import TypeAdapter

from fedbus.fleet.folder import FleetFolder
from fedbus.fleet.members_db import MemberEntry, MembersDb, Revocation
from fedbus.fleet.names import owning_site
from fedbus_broker.security.certificates import secret_of

log = structlog.get_logger()

LIST = TypeAdapter(list[Revocation])
PURPOSE = b"fedbus revocations 1\n"


def signed(folder: FleetFolder, revocations: list[Revocation]) -> bytes:
    """The same list always gives the same bytes, so that the leader can tell a repeat."""
    text = LIST.dump_json(revocations)
    return _signature(folder, text) + b" " + text


def verified(folder: FleetFolder, copy: bytes) -> list[Revocation]:
    """The list, or an empty one unless this folder's authority has signed it."""
    signature, _, text = copy.partition(b" ")
    is_own = hmac.compare_digest(signature, _signature(folder, text))
    return LIST.validate_json(text) if is_own else []


def _signature(folder: FleetFolder, text: bytes) -> bytes:
    """An HMAC will do, since only the folder that has signed a list ever checks it."""
    return hmac.digest(secret_of(folder.authority.key), PURPOSE + text, "sha256").hex().encode()


def learn(folder: FleetFolder, db: MembersDb, revocations: Iterable[Revocation]) -> None:
    """Revokes the keys that the folder does not know to be revoked."""
    if learnt := [revoked.id for revoked in revocations if _learn(db, revoked)]:
        for device in db.provisional():
            if device.via in learnt and (kit := db.find(device.via)) and kit.revoked:
                db.revoke(device)
        folder.write_rules(db)
        log.warning("revoked what only the servers knew of", members=learnt)


def _learn(db: MembersDb, revoked: Revocation) -> bool:
    """Stores it, and returns whether it was new. A member that has a newer key stays valid."""
    if not db.note_revocation(revoked):
        return False
    if (entry := db.find(revoked.id)) is None:
        entry = MemberEntry(revoked.id, revoked.role, revoked.public_key, tag=revoked.tag)
        entry.places = 0 if entry.role == "enrolment" else None
        entry.via = owning_site(db, entry.id)
    if entry.public_key == revoked.public_key:
        db.revoke(entry)
    return True
