"""A device's answer to a round, or its failure."""

from dataclasses import dataclass

import structlog

from fedbus_core.blob import Buffer
from fedbus_core.errors import DeviceError
from fedbus_core.protocol.device import Announcement, Invite

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Update:
    """A device's answer to a round: its announcement, and the bytes to upload if there are any."""

    announcement: Announcement
    data: Buffer = b""

    @classmethod
    def failed(cls, invite: Invite, failure: str) -> "Update":
        return cls(Announcement(job=invite.job, round=invite.round, failure=failure))

    def carried_to(self, invite: Invite) -> "Update | None":
        """This update as the answer to a later round's invitation, if that still wants it."""
        old = self.announcement
        if invite.oldest is None or not invite.upload or invite.job != old.job:
            return None
        if old.update is None or not invite.oldest <= old.trained <= invite.round:
            return None
        changes = {"round": invite.round, "staleness": invite.round - old.trained}
        return Update(old.model_copy(update=changes), self.data)


def failure_of(error: BaseException, device: str) -> str:
    """Logs the error, and returns its kind. Only that is sent: the text may quote data."""
    if isinstance(error, DeviceError):
        log.error("cannot train", device=device, kind=error.kind, cause=str(error))
        return error.kind
    log.error("the trainer failed", device=device, exc_info=error)
    name = type(error).__name__
    return f"trainer_error:{name}"[:64] if name.isascii() else "trainer_error"
