"""The fleet folder's side of the daemons' copies of its revocations, and the broker's hold.

Any folder may be an old copy, which takes revoked keys for valid. So `fleet serve` starts with the
broker *on hold*: no message passes from one member to another. The hold ends when the folder has
read the copies of all its servers and coordinators. A revoked one can show an old copy, so the
first answer is never enough while another could still come.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import structlog

from fedbus.fleet.folder import FleetFolder
from fedbus.fleet.machine import SimpleMachine, decode
from fedbus.fleet.members_db import MembersDb, Revocation
from fedbus.fleet.revocation.holders import RevokedKeys, read_digests
from fedbus.fleet.revocation.keeper import Acknowledgement, Page, Pages, pages
from fedbus.fleet.revocation.signed_list import learn, signed, verified
from fedbus.fleet.settings import HUB
from fedbus_broker.security.acl import KEEPERS, VOUCHING, keep, kept, revoked_holders, user_name
from fedbus_broker.security.certificates import key_digest
from fedbus_core.machine.machine import Publish

log = structlog.get_logger()

GATHER_SECONDS = 5.0  # a daemon that runs tries to connect at least every 4 s
RETRY_SECONDS = 1.0


class Standing(NamedTuple):
    """The outcome of merging the daemons' copies into the folder."""

    copy: bytes  # the folder's signed list
    behind: dict[str, bool]  # by daemon that has shown its copy: whether that lacks something
    awaited: str | None  # what the hold waits for
    is_open: bool  # the hold has ended, and the broker has loaded that
    holders: frozenset[str]  # digests of the revoked keys that could vouch for a key holder


class Copies:
    """Merges the daemons' copies into the folder, and ends the hold."""

    def __init__(self, folder: FleetFolder) -> None:
        self._folder = folder
        self._shown: dict[str, list[Revocation]] = {}  # by user name

    def merge(self, new: Mapping[str, bytes], gathered: bool) -> Standing:
        """With `gathered`, every daemon that runs has had the time to show its copy."""
        folder = self._folder
        self._shown |= {user: verified(folder, copy) for user, copy in new.items()}
        with folder.members_db(write=True) as db:
            for user in new:
                learn(folder, db, self._shown[user])
            keepers = {
                user_name(member.role, member.id)
                for member in db.with_own_rules()
                if member.role in KEEPERS and not member.revoked
            }
            self._shown = {user: own for user, own in self._shown.items() if user in keepers}
            awaited = self._awaited(db, keepers, gathered) if db.on_hold() else None
            if db.on_hold() and not awaited:
                db.end_hold()
                folder.write_rules(db)
            ours, versions = db.revocations(), db.versions()
            behind = {user: own != ours for user, own in self._shown.items()}
            if not all(behind.values()) and versions.kept != versions.written:
                db.note_kept(versions.written)
        holders = (key_digest(own.public_key) for own in ours if own.role in VOUCHING)
        is_open = not awaited and versions.loaded == versions.written
        return Standing(signed(folder, ours), behind, awaited, is_open, frozenset(holders))

    def _awaited(self, db: MembersDb, keepers: set[str], gathered: bool) -> str | None:
        """What the hold still waits for, in words for the log, or None if it may end."""
        absent = sorted(user.partition("@")[0] for user in keepers - self._shown.keys())
        # A backup is known to be old, and may be restored before the daemons are started.
        enough = len(keepers) // 2 + 1 if db.is_backup() else 1
        if (lack := enough - len(self._shown)) <= 0 and (gathered or not absent):
            return None
        what = f"the revocations that {', '.join(absent) or 'servers'} keep. Start {max(lack, 1)}"
        return what + ", or revoke those that are gone for good" * db.is_backup()


class Collector(SimpleMachine):
    """Exchanges lists with the daemons' keepers, and publishes the revoked key holders."""

    def __init__(self, folder: FleetFolder) -> None:
        super().__init__()
        self._topics, self._copies = folder.settings.topics, Copies(folder)
        self._holders_topic = revoked_holders(self._topics, folder.settings.site)
        self._hub_topic = revoked_holders(self._topics, HUB)
        self._published: frozenset[str] = frozenset()  # as the broker has it
        self._pages: dict[str, Pages] = defaultdict(Pages)
        self._new: dict[str, bytes] = {}  # copies that are not merged yet
        self._busy = self._again = False  # a merge is running; another must follow it
        self._gathered_at = math.inf  # by when every running daemon has shown its copy
        self._opened_at = math.inf  # when the hold ended
        self._awaited: str | None = None  # as last logged

    def on_connect(self) -> None:
        self.subscribe(kept(self._topics, "+"), *{self._holders_topic, self._hub_topic})
        self._gathered_at = min(self._gathered_at, self.now + GATHER_SECONDS)
        self.refresh()

    def on_timer(self) -> None:
        self.deadline = math.inf
        self.refresh()

    def on_message(self, topic: str, payload: bytes, retained: bool) -> None:
        if topic in (self._holders_topic, self._hub_topic):
            # A bridge may bring back an older list. And when the hub publishes its own, it may
            # have been on hold, and so have dropped this site's.
            self._published = read_digests(payload) if topic == self._holders_topic else frozenset()
            self.refresh()
            return
        user, page = topic.rpartition("/")[2], decode(payload, Page)
        if page and not retained and (copy := self._pages[user].add(page)) is not None:
            self._new[user] = copy
            self.refresh()

    def refresh(self) -> None:
        """Call it whenever the broker has loaded a change of the folder."""
        if self._busy:
            self._again = True
            return
        new, gathered = self._new, self.due(self._gathered_at)
        self._new, self._busy, self._again = {}, True, False

        def done(standing: Standing) -> None:
            self._busy = False
            self._answer(standing)
            if gathered and standing.awaited and standing.awaited != self._awaited:
                self._awaited = standing.awaited
                log.warning("waiting", what=standing.awaited)
            if self._again:
                self.refresh()

        def failed(error: Exception) -> None:
            log.error("cannot read the daemons' revocations", cause=str(error))
            self._busy, self._new = False, new | self._new
            self.wake(self.now + RETRY_SECONDS)

        self.work(lambda: self._copies.merge(new, gathered), done, failed)

    def _answer(self, standing: Standing) -> None:
        holders, opens = standing.holders, standing.is_open and self._opened_at == math.inf
        if opens:
            self._opened_at = self.now
            log.info("the broker is open to all members")
        if opens or not (standing.awaited or holders <= self._published):
            self._published, message = holders, RevokedKeys(digests=tuple(sorted(holders)))
            self.effects.append(Publish(self._holders_topic, message.encode(), bool(holders)))
        answer = Acknowledgement(open_for=self.now - self._opened_at if standing.is_open else None)
        for user, is_behind in standing.behind.items():
            if user not in self._new:  # or this list would take the place of one that is unread
                payloads = [answer.encode(), *(pages(standing.copy) if is_behind else ())]
                self.effects += (Publish(keep(self._topics, user), own) for own in payloads)
