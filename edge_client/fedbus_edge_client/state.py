"""What an agent keeps through a reboot. Call it from `Work` only, since it blocks.

model.onnx, model.npz   the released model, for the application on this device
release                 which release that is
brief                   the job's settings and plan
update                  an update that may not have counted yet
"""

import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import msgpack
import structlog

from fedbus_core.blob import Blob, Buffer
from fedbus_core.brief import Brief
from fedbus_core.errors import FedbusError
from fedbus_core.machine.folder import Folder
from fedbus_core.machine.stored import Damaged, frame, unframe
from fedbus_core.protocol.device import Announcement, Invite
from fedbus_core.release import Release
from fedbus_core.tensors.weights import write_npz
from fedbus_edge_client.kinds.kind import Update

log = structlog.get_logger()
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class SavedState:
    """What was on disk at the start."""

    release: Release | None
    brief: tuple[Blob, Brief] | None
    update: tuple[Invite, Update] | None


class AgentState:
    """Reads and writes the files of an agent's state folder."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def load(self) -> SavedState:
        has_model = any(name.startswith("model.") for name in self._folder.names())
        return SavedState(
            self._read("release", Release.model_validate_json) if has_model else None,
            self._read("brief", lambda data: (Blob.of(data), Brief.decode(data, on_device=True))),
            self._read("update", _decode_update),
        )

    def keep_brief(self, data: Buffer) -> None:
        self._keep("brief", data)

    def keep_update(self, invite: Invite, update: Update) -> None:
        parts = (invite.model_dump(), update.announcement.model_dump(), update.data)
        self._keep("update", msgpack.packb(parts))

    def forget_update(self) -> None:
        with suppress(OSError):
            self._folder.delete("update")

    def install(self, release: Release, brief: Brief, model: Buffer) -> None:
        weights = brief.manifest.unpack(model)
        if brief.plan:
            name, content = "model.onnx", brief.plan.inference_file(weights, release.scores)
        else:
            write_npz(file := io.BytesIO(), weights)
            name, content = "model.npz", file.getvalue()
        self._folder.write(name, content, shared=True)
        self._folder.write("release", *frame(release.model_dump_json().encode()))

    def _keep(self, name: str, content: Buffer) -> None:
        """A device with a full disk can still train."""
        try:
            self._folder.write(name, *frame(content))
        except OSError as error:
            log.warning("cannot write to the state folder", file=name, cause=str(error))

    def _read(self, name: str, decode: Callable[[bytes], T]) -> T | None:
        """None for a file that is absent or cannot be read. A server sends its content again."""
        try:
            content = unframe(name, self._folder.read(name))
            with suppress(FedbusError, ValueError):
                return decode(content)
        except FileNotFoundError:
            return None
        except Damaged:
            pass
        log.warning("a state file is damaged, and is left out", file=name)
        return None


def _decode_update(content: bytes) -> tuple[Invite, Update]:
    invite, announcement, data = msgpack.unpackb(content)
    return Invite.model_validate(invite), Update(Announcement.model_validate(announcement), data)
