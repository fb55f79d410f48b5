"""A device's part in one round: request, download, train, announce, upload."""

from fedbus_core import limits
from fedbus_core.machine.role import Role
from fedbus_core.protocol.device import Invite, Receipt, Request, RoundMessage
from fedbus_core.protocol.topics import Peer
from fedbus_core.protocol.transfer import Pull
from fedbus_core.transfer.sender import PendingSend
from fedbus_edge_client.model_download import ModelDownload
from fedbus_edge_client.round.local_update import Outcome

FIRST_REPEAT = 2.0
LONGEST_REPEAT = 16.0
SMALL_MODEL = 128 * limits.KIB  # cheaper to send to each than to subscribe and unsubscribe
FAST_WINDOW = 2 * limits.MIB  # a link that fills this can keep up with any other


class DeviceRound:
    def __init__(self, role: Role, invite: Invite, server: Peer, supplies: ModelDownload) -> None:
        self.invite, self.server, self.supplies = invite, server, supplies
        self.outcome: Outcome | None = None
        self.allowed: bool | None = None  # by the device's allowance; False while that is asked
        self.began = role.now
        self.requested = False
        self.answered = False  # the server wants nothing more, unless it invites again
        self._role = role
        self._repeat_at, self._pause = 0.0, FIRST_REPEAT

    def is_for(self, invite: Invite) -> bool:
        own = self.invite
        same = self.concerns(invite) and invite.duty == own.duty
        return same and invite.weights == own.weights

    def concerns(self, message: RoundMessage) -> bool:
        return (message.job, message.round) == (self.invite.job, self.invite.round)

    def topic(self, kind: str) -> str:
        return self._role.topics.round(self.invite.round, kind, self.server.id, self._role.me.id)

    def can_share(self) -> bool:
        """Whether to take the model from the server's broadcast."""
        fetch = self.supplies.fetcher.fetches.get(self.supplies.form.digest)
        if self.outcome or self.supplies.model is not None or (fetch and fetch.download.have):
            return False
        if not self.invite.everyone and self.supplies.form.size <= SMALL_MODEL:
            return False
        return self.supplies.fetcher.window.size >= min(self.supplies.form.size, FAST_WINDOW)

    def request(self, shared: bool) -> None:
        pulls = [] if self.outcome else self.supplies.begin(self.server)
        if not self.requested:
            self.began = self._role.now
        invite, self.requested, self.answered = self.invite, True, False
        request = Request(job=invite.job, round=invite.round, pulls=tuple(pulls), shared=shared)
        self._role.publish(self.topic("request"), request)
        self.announce()

    def announce(self, *, with_data: bool = True) -> None:
        if self.outcome is None:
            return
        announcement, update = self.outcome.announcement, self.outcome.update
        if with_data and 0 < len(update) <= self.invite.credit:
            announcement = announcement.model_copy(update={"data": bytes(update)})
        self._role.publish(self.topic("update"), announcement)
        self._pause = FIRST_REPEAT if with_data else min(2 * self._pause, LONGEST_REPEAT)
        self._repeat_at = self._role.now + self._pause
        self._role.wake(self._repeat_at)

    def on_pull(self, pull: Pull) -> None:
        blob = self.outcome.announcement.update if self.outcome else None
        if self.outcome and blob and blob.digest == pull.name:
            for payload in PendingSend.of(pull, self.outcome.update).payloads(self.invite.chunk):
                self._role.publish(self.topic("update"), payload)
            self._repeat_at = self._role.now + LONGEST_REPEAT

    def on_receipt(self, receipt: Receipt) -> bool:
        """Whether it is news."""
        if self.answered or not self.concerns(receipt) or receipt.ballot < self.invite.ballot:
            return False
        self.give_up()
        return True

    def give_up(self) -> None:
        self.answered = True
        self.supplies.fetcher.keep_only(())

    def tick(self) -> None:
        if self.answered or not self.requested:
            return
        self.supplies.fetcher.tick()
        if self.outcome and self._role.due(self._repeat_at):
            self.announce(with_data=False)
