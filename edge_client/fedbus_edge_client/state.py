"""What an agent keeps through a reboot. Only work calls it.

model.onnx, model.npz   the released model, for the application on this device
release                 which release that is
brief                   the job's settings and plan
update                  an update that may not have counted yet
"""

import io
from contextlib import suppress
from dataclasses import dataclass

import msgpack
import structlog

from fedbus_core.blob import Blob, Buffer
from fedbus_core.brief import Brief
from fedbus_core.machine.folder import Folder
from fedbus_core.machine.stored import Damaged, frame, unframe
from fedbus_core.protocol.device import Announcement, Invite
from fedbus_core.release import Release
from fedbus_core.tensors.weights import write_npz
from fedbus_edge_client.round.local_update import Outcome

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class SavedState:
    release: Release | None
    brief: tuple[Blob, Brief] | None
    update: tuple[Invite, Outcome] | None


class AgentState:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def recall(self) -> SavedState:
        release, brief, update = map(self._read, ("release", "brief", "update"))
        has_model = any(name.startswith("model.") for name in self._folder.names())
        kept = None
        if update:
            invite, announcement, data = msgpack.unpackb(update)
            outcome = Outcome(Announcement.model_validate(announcement), data)
            kept = Invite.model_validate(invite), outcome
        return SavedState(
            Release.model_validate_json(release) if release and has_model else None,
            (Blob.of(brief), Brief.decode(brief)) if brief else None,
            kept,
        )

    def keep_brief(self, data: Buffer) -> None:
        self._keep("brief", data)

    def keep_update(self, invite: Invite, outcome: Outcome) -> None:
        parts = (invite.model_dump(), outcome.announcement.model_dump(), outcome.update)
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

    def _read(self, name: str) -> bytes | None:
        try:
            return unframe(name, self._folder.read(name))
        except FileNotFoundError:
            return None
        except Damaged:
            log.warning("a state file is damaged, and is left out", file=name)
            return None
