"""Answers pulls, from memory or from the state folder."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from fedbus_core.blob import Buffer
from fedbus_core.machine.folder import Folder
from fedbus_core.machine.role import Role
from fedbus_core.protocol.operator import JobSettings, SettingsQuery
from fedbus_core.protocol.topics import Peer
from fedbus_core.protocol.transfer import Missing, Pull
from fedbus_core.transfer.download import LARGEST_WINDOW
from fedbus_core.transfer.sender import Sender
from fedbus_fl_server.checkpoints.archive import archive_files
from fedbus_fl_server.checkpoints.replica import Replica
from fedbus_fl_server.checkpoints.store import blob_file
from fedbus_fl_server.transfer.viewing import Viewable, settings_in


class BlobServer:
    """Servers get any blob. Devices and operators get only what has been committed."""

    def __init__(self, role: Role, folder: Folder, replica: Replica, sender: Sender) -> None:
        self._role, self._folder, self._sender = role, folder, sender
        self._replica = replica

    def serve_device(self, device: Peer, pull: Pull, sketches: Mapping[str, Buffer]) -> None:
        record, data = self._replica.committed, sketches.get(pull.name)
        if record and any(blob.digest == pull.name for blob in record.models()):
            data = self._replica.blobs.get(pull.name)
        if data is None:
            self._role.tell(device, Missing(name=pull.name))
        else:
            self._sender.send(self._role.inbox(device), pull, data)

    def serve_operator(self, operator: Peer, pull: Pull) -> None:
        if pull.name.startswith("history-") or self._replica.ever_committed(pull.name):
            self.serve(operator, pull, {})
        else:
            self._serve_file(operator, pull, archive_files(pull.name))

    def serve_viewer(self, viewer: Peer, pull: Pull, viewable: Sequence[Viewable]) -> None:
        if any(pull.name in part.names for part in viewable):
            self.serve(viewer, pull, {})
        else:
            self._role.tell(viewer, Missing(name=pull.name))

    def serve_settings(
        self, peer: Peer, query: SettingsQuery, viewable: Sequence[Viewable]
    ) -> None:
        brief, held = query.brief, self._replica.blobs.get(query.brief)

        def read() -> dict[str, str] | None:
            for name in archive_files(brief):
                with suppress(OSError):
                    return settings_in(held or self._folder.read(name))
            return None

        def send(values: dict[str, str] | None) -> None:
            self._role.tell(peer, JobSettings(brief=brief, values=values))

        if any(brief in part.briefs for part in viewable):
            self._role.work(read, send, lambda _: send(None))
        else:
            send(None)

    def serve_key_holder(self, coordinator: Peer, pull: Pull) -> None:
        """A coordinator gets the committed set of devices, and never a model or its update."""
        job = self._replica.job
        if job and job.masked and pull.name == job.masked.devices.digest:
            self.serve(coordinator, pull, {})
        else:
            self._role.tell(coordinator, Missing(name=pull.name))

    def serve(self, peer: Peer, pull: Pull, aggregate: Mapping[str, Buffer]) -> None:
        data = aggregate.get(pull.name, self._replica.blobs.get(pull.name))
        if data is not None:
            self._sender.send(self._role.inbox(peer), pull, data)
        elif pull.name.startswith("history-"):
            self._serve_file(peer, pull, [pull.name])
        else:
            self._serve_file(peer, pull, [blob_file(pull.name), *archive_files(pull.name)])

    def _serve_file(self, peer: Peer, pull: Pull, names: list[str]) -> None:
        end = max(pull.start, min(pull.end, pull.start + LARGEST_WINDOW))

        def read() -> bytes:
            for name in names:
                with suppress(OSError, OverflowError, ValueError):
                    return self._folder.read(name, pull.start, end)
            return b""

        def send(data: bytes) -> None:
            if data and len(data) == end - pull.start:
                self._sender.send(self._role.inbox(peer), pull, data, pull.start)
            else:
                self._role.tell(peer, Missing(name=pull.name))

        self._role.work(read, send)
