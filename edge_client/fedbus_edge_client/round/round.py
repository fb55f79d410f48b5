"""A device's part in one round: request, download, train, announce, upload."""

from enum import Enum, auto

from fedbus_core import limits
from fedbus_core.job_state import TRAIN
from fedbus_core.machine.backoff import backoff
from fedbus_core.machine.role import Role
from fedbus_core.protocol.device import Invite, Receipt, Request, RoundMessage
from fedbus_core.protocol.topics import Peer
from fedbus_core.protocol.transfer import Pull
from fedbus_core.transfer.sender import PendingSend
from fedbus_edge_client.model_download import ModelDownload
from fedbus_edge_client.round.update import Update

FIRST_REPEAT = 2.0
LONGEST_REPEAT = 16.0
SMALL_MODEL = 128 * limits.KIB  # cheaper to send to each than to subscribe and unsubscribe
FAST_WINDOW = 2 * limits.MIB  # a link that fills this can keep up with any other


class DeviceStage(Enum):
    """How far a device has come with its server in a round."""

    INVITED = auto()
    ASKING = auto()  # it checks its owner's limits, such as --only-if
    ALLOWED = auto()
    REQUESTED = auto()  # it downloads, computes, announces and uploads
    ANSWERED = auto()  # the server wants nothing more, unless it invites again


class DeviceRound:
    """One round with one server at a time. After a failover the same update goes to another."""

    def __init__(self, role: Role, invite: Invite, server: Peer, download: ModelDownload) -> None:
        self.invite, self.server, self.download = invite, server, download
        self.stage = DeviceStage.INVITED
        self.update: Update | None = None
        self.wants_next = False  # it has asked for the next round's model, which has yet to come
        self._role = role
        self._repeat_at, self._repeats = 0.0, 0

    @property
    def has_requested(self) -> bool:
        return self.stage in (DeviceStage.REQUESTED, DeviceStage.ANSWERED)

    @property
    def private(self) -> bool:
        return bool(self.download.brief and self.download.brief.job.privacy)

    def is_for(self, invite: Invite) -> bool:
        own = self.invite
        return self._concerns(invite) and (invite.duty, invite.weights) == (own.duty, own.weights)

    def renew(self, invite: Invite, server: Peer) -> None:
        """The same round is offered again, perhaps by another server or on other terms."""
        if invite.masking != self.invite.masking:
            self.update = None  # it is masked again
        self.invite, self.server = invite, server

    def replace_download(self, download: ModelDownload) -> None:
        self.download.close()
        self.download = download

    def reuse(self, update: Update) -> None:
        """Answer with an update that was made before this round began here."""
        self.update = update

    def ask_limits(self) -> None:
        self.stage = DeviceStage.ASKING

    def on_limits(self, allowed: bool) -> None:
        self.stage = DeviceStage.ALLOWED if allowed else DeviceStage.INVITED

    def can_share(self, window: int) -> bool:
        """Whether to take the model from the server's broadcast."""
        size = self.download.form.size
        if self.update or self.download.model_begun:
            return self.invite.everyone and self.download.came_early
        return (self.invite.everyone or size > SMALL_MODEL) and window >= min(size, FAST_WINDOW)

    def request(self, shared: bool, *, metered: bool) -> None:
        """A `metered` device decides for each round whether it can afford the model."""
        pulls = [] if self.update else self.download.begin(self.server)
        invite, self.stage = self.invite, DeviceStage.REQUESTED
        is_sent_whole = invite.duty == TRAIN and not invite.sketch  # trees go by the level
        self.wants_next = shared and invite.everyone and is_sent_whole and not metered
        early = invite.weights.size * self.download.came_early if self.wants_next else None
        request = Request(
            job=invite.job, round=invite.round, pulls=tuple(pulls), shared=shared, early=early
        )
        self._role.publish(self._topic("request"), request)
        self._announce(with_data=True)

    def finish(self, update: Update, *, wanted: bool) -> None:
        """Announce what the device has made. If it is late, the server still learns its time."""
        self.update, self.stage = update, DeviceStage.REQUESTED
        self._announce(with_data=wanted)

    def on_pull(self, pull: Pull) -> None:
        blob = self.update.announcement.update if self.update else None
        if self.update and blob and blob.digest == pull.name:
            for payload in PendingSend.of(pull, self.update.data).payloads(self.invite.chunk):
                self._role.publish(self._topic("update"), payload)
            self._repeat_at = self._role.now + LONGEST_REPEAT

    def on_receipt(self, receipt: Receipt) -> bool:
        """Whether it is this round's, and new."""
        new = self.stage == DeviceStage.REQUESTED and self._concerns(receipt)
        if not new or receipt.ballot < self.invite.ballot:
            return False
        self.give_up()
        return True

    def give_up(self) -> None:
        self.stage = DeviceStage.ANSWERED
        self.download.stop()

    def tick(self) -> None:
        if self.stage == DeviceStage.REQUESTED:
            self.download.tick()
            if self.update and self._role.due(self._repeat_at):
                self._announce(with_data=False)

    def _concerns(self, message: RoundMessage) -> bool:
        return (message.job, message.round) == (self.invite.job, self.invite.round)

    def _topic(self, kind: str) -> str:
        return self._role.topics.round(self.invite.round, kind, self.server.id, self._role.me.id)

    def _announce(self, *, with_data: bool) -> None:
        """A small update goes `with_data`. A mere repeat of the announcement does not."""
        if self.update is None:
            return
        announcement, data = self.update.announcement, self.update.data
        scores = announcement.masked.rest if announcement.masked else announcement.tally
        room = min(self.invite.credit, self.invite.chunk - len(scores or b""))
        if with_data and 0 < len(data) <= room:
            announcement = announcement.model_copy(update={"data": bytes(data)})
        self._role.publish(self._topic("update"), announcement)
        self._repeats = 0 if with_data else self._repeats + 1
        self._repeat_at = self._role.now + backoff(self._repeats, FIRST_REPEAT, LONGEST_REPEAT)
        self._role.wake(self._repeat_at)
