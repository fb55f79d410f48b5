"""The parts of a server that outlast a round."""

from collections.abc import Callable
from dataclasses import dataclass

from fedbus_core.machine.folder import Folder
from fedbus_core.machine.role import Role
from fedbus_core.transfer.sender import Sender
from fedbus_fl_server.devices.roster import Roster
from fedbus_fl_server.transfer.blob_server import BlobServer
from fedbus_fl_server.transfer.sketches import Sketches


@dataclass(frozen=True, slots=True)
class Station:
    role: Role
    folder: Folder
    roster: Roster
    uplink: Sender
    library: BlobServer
    sketches: Sketches
    changed: Callable[[], None]
