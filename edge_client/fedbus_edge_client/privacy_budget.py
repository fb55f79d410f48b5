"""A device's own count of the privacy that each job has spent.

Servers count too, but a restore from a backup takes their count back. This one is on the device.
"""

import json
from functools import partial
from typing import NamedTuple

from fedbus_core.machine.folder import Folder
from fedbus_core.machine.role import Role
from fedbus_core.machine.stored import frame
from fedbus_core.protocol.device import Invite
from fedbus_edge_client.round.update import Update
from fedbus_edge_client.state import read_state_file

FILE = "privacy"
JOBS_KEPT = 64


class Spent(NamedTuple):
    """One job's account."""

    updates: int = 0  # that servers have taken
    allowed: int | None = None  # the fewest that an invitation has named
    last: str = ""  # the last of them, which counts once however often it is taken


class PrivacyBudget:
    """Counts the updates of private jobs, and says when one has had its last."""

    def __init__(self, role: Role, folder: Folder | None) -> None:
        self._role, self._folder = role, folder
        self._jobs: dict[str, Spent] = {}

    def load(self) -> None:
        """Call it from `Work`, before the first invitation."""
        stored = read_state_file(self._folder, FILE, json.loads) if self._folder else None
        self._jobs = {job: Spent(*account) for job, account in (stored or {}).items()}

    def spent(self, invite: Invite) -> int:
        """How many updates the job has had before the one that answers this invitation."""
        account = self._account(invite)
        return account.updates - (_key(invite, None) == account.last)

    def exhausted(self, invite: Invite, kept: Update | None) -> bool:
        """Whether the device must decline. After a failover its last update may go again."""
        account = self._account(invite)
        if not invite.upload or account.allowed is None or _key(invite, kept) == account.last:
            return False
        return account.updates >= account.allowed

    def spend(self, invite: Invite, update: Update) -> None:
        """A server has taken this update."""
        account, key = self._account(invite), _key(invite, update)
        assert key
        if key != account.last:
            self._store(invite.job, account._replace(updates=account.updates + 1, last=key))

    def note_rollback(self, job: str) -> None:
        """The fleet has gone back in time. If it takes the last update again, that is a new use."""
        if job in self._jobs:
            self._store(job, self._jobs[job]._replace(last=""))

    def _account(self, invite: Invite) -> Spent:
        account = self._jobs.get(invite.job, Spent())
        named = filter(None, (account.allowed, invite.participations))
        return account._replace(allowed=min(named, default=None))

    def _store(self, job: str, account: Spent) -> None:
        self._jobs.pop(job, None)
        self._jobs = dict([*self._jobs.items(), (job, account)][-JOBS_KEPT:])
        if self._folder:
            write = partial(self._folder.write, FILE, *frame(json.dumps(self._jobs).encode()))
            self._role.work(write, failed=self._failed)

    def _failed(self, error: Exception) -> None:
        self._role.log.error("cannot store the privacy count", cause=str(error))


def _key(invite: Invite, update: Update | None) -> str | None:
    if invite.masking:  # however often it is masked anew, one sum takes it once
        return f"sum {invite.masking.sum}"
    if update is None:
        return None
    announcement = update.announcement
    return f"{announcement.trained}/{announcement.update and announcement.update.digest}"
