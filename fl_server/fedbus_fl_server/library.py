"""Answers pulls, from memory or from the state folder."""

from collections.abc import Mapping
from functools import partial

from fedbus_core.blob import Buffer
from fedbus_core.download import LARGEST_WINDOW
from fedbus_core.folder import Folder
from fedbus_core.messages.transfer import Missing, Pull
from fedbus_core.role import Role
from fedbus_core.topics import Peer
from fedbus_core.uplink import Uplink
from fedbus_fl_server.replica import Replica
from fedbus_fl_server.store import blob_file


class Library:
    def __init__(self, role: Role, folder: Folder, replica: Replica, uplink: Uplink) -> None:
        self._role, self._folder, self._replica, self._uplink = role, folder, replica, uplink

    def serve_device(self, device: Peer, pull: Pull) -> None:
        """Nothing uncommitted reaches a device."""
        vote = self._replica.vote
        committed = vote.committed.blobs() if vote and vote.committed else []
        data = self._replica.blobs.get(pull.name)
        if data is not None and any(blob.digest == pull.name for blob in committed):
            self._uplink.send(self._role.inbox(device), pull, data)
        else:
            self._role.tell(device, Missing(name=pull.name))

    def serve(self, peer: Peer, pull: Pull, aggregate: Mapping[str, Buffer]) -> None:
        data = aggregate.get(pull.name, self._replica.blobs.get(pull.name))
        if data is not None:
            self._uplink.send(self._role.inbox(peer), pull, data)
            return
        name = pull.name if pull.name.startswith("history-") else blob_file(pull.name)
        end = max(pull.start, min(pull.end, pull.start + LARGEST_WINDOW))
        read = partial(self._folder.read, name, pull.start, end)

        def send(data: bytes) -> None:
            if data and len(data) == end - pull.start:
                self._uplink.send(self._role.inbox(peer), pull, data, pull.start)
            else:
                self._role.tell(peer, Missing(name=pull.name))

        self._role.work(read, send, lambda _: send(b""))
