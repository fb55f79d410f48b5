"""What an agent keeps of its job through a reboot. Call it from `Work` only, since it blocks.

brief    the job's settings and plan
update   an update that may not have counted yet
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import msgpack
import structlog

from fedbus_core.blob import Blob, Buffer
from fedbus_core.errors import FedbusError
from fedbus_core.machine.folder import Folder
from fedbus_core.machine.stored import Damaged, frame, unframe
from fedbus_core.protocol.device import Announcement, Invite
from fedbus_edge_client.round.update import Update

if TYPE_CHECKING:
    from fedbus_core.brief import Brief

log = structlog.get_logger()
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class SavedState:
    """What was on disk at the start."""

    brief: tuple[Blob, bytes] | None  # it is decoded when an invitation names it
    update: tuple[Invite, Update] | None


class AgentState:
    """Reads and writes the files of an agent's state folder."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def load(self) -> SavedState:
        brief = read_state_file(self._folder, "brief", lambda data: (Blob.of(data), data))
        return SavedState(brief, read_state_file(self._folder, "update", _decode_update))

    def keep_brief(self, data: Buffer) -> None:
        keep_state_file(self._folder, "brief", data)

    def keep_update(self, invite: Invite, update: Update) -> None:
        parts = (invite.model_dump(), update.announcement.model_dump(), update.data)
        keep_state_file(self._folder, "update", msgpack.packb(parts))

    def forget_update(self) -> None:
        with suppress(OSError):
            self._folder.delete("update")


def keep_state_file(folder: Folder, name: str, content: Buffer) -> None:
    """A device with a full disk can still train."""
    try:
        folder.write(name, *frame(content))
    except OSError as error:
        log.warning("cannot write to the state folder", file=name, cause=str(error))


def read_state_file(folder: Folder, name: str, decode: Callable[[bytes], T]) -> T | None:
    """None for a file that is absent or cannot be read."""
    try:
        content = unframe(name, folder.read(name))
        with suppress(FedbusError, ValueError):
            return decode(content)
    except FileNotFoundError:
        return None
    except Damaged:
        pass
    log.warning("a state file is damaged, and is left out", file=name)
    return None


def decode_brief(data: Buffer) -> Brief:
    from fedbus_core.brief import Brief  # loads numpy, which an idle agent does without

    return Brief.decode(data, on_device=True)


def _decode_update(content: bytes) -> tuple[Invite, Update]:
    invite, announcement, data = msgpack.unpackb(content)
    return Invite.model_validate(invite), Update(Announcement.model_validate(announcement), data)
