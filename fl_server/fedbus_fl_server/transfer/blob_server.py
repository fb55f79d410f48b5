"""Answers pulls, from memory or from the state folder."""

from collections.abc import Mapping
from contextlib import suppress

from fedbus_core.blob import Buffer
from fedbus_core.machine.folder import Folder
from fedbus_core.machine.role import Role
from fedbus_core.protocol.topics import Peer
from fedbus_core.protocol.transfer import Missing, Pull
from fedbus_core.transfer.download import LARGEST_WINDOW
from fedbus_core.transfer.sender import Sender
from fedbus_fl_server.checkpoints.archive import past_file
from fedbus_fl_server.checkpoints.replica import Replica
from fedbus_fl_server.checkpoints.store import blob_file
from fedbus_fl_server.transfer.sketches import Sketches


class BlobServer:
    """Nothing uncommitted reaches a device or an operator."""

    def __init__(
        self, role: Role, folder: Folder, replica: Replica, sketches: Sketches, uplink: Sender
    ) -> None:
        self._role, self._folder, self._uplink = role, folder, uplink
        self._replica, self._sketches = replica, sketches

    def serve_device(self, device: Peer, pull: Pull) -> None:
        record, data = self._replica.committed, self._sketches.blobs.get(pull.name)
        if record and any(blob.digest == pull.name for blob in record.models()):
            data = self._replica.blobs.get(pull.name)
        if data is None:
            self._role.tell(device, Missing(name=pull.name))
        else:
            self._uplink.send(self._role.inbox(device), pull, data)

    def serve_operator(self, operator: Peer, pull: Pull) -> None:
        if pull.name.startswith("history-") or self._replica.ever_committed(pull.name):
            self.serve(operator, pull, {})
        else:
            self._serve_file(operator, pull, [past_file(pull.name)])

    def serve(self, peer: Peer, pull: Pull, aggregate: Mapping[str, Buffer]) -> None:
        data = aggregate.get(pull.name, self._replica.blobs.get(pull.name))
        if data is not None:
            self._uplink.send(self._role.inbox(peer), pull, data)
        elif pull.name.startswith("history-"):
            self._serve_file(peer, pull, [pull.name])
        else:
            self._serve_file(peer, pull, [blob_file(pull.name), past_file(pull.name)])

    def _serve_file(self, peer: Peer, pull: Pull, names: list[str]) -> None:
        end = max(pull.start, min(pull.end, pull.start + LARGEST_WINDOW))

        def read() -> bytes:
            for name in names:
                with suppress(OSError, OverflowError, ValueError):
                    return self._folder.read(name, pull.start, end)
            return b""

        def send(data: bytes) -> None:
            if data and len(data) == end - pull.start:
                self._uplink.send(self._role.inbox(peer), pull, data, pull.start)
            else:
                self._role.tell(peer, Missing(name=pull.name))

        self._role.work(read, send)
