"""The parts of a server that outlast a round."""

from collections.abc import Callable
from dataclasses import dataclass

from fedbus_core.folder import Folder
from fedbus_core.role import Role
from fedbus_core.uplink import Uplink
from fedbus_fl_server.library import Library
from fedbus_fl_server.roster import Roster
from fedbus_fl_server.sketches import Sketches


@dataclass(frozen=True, slots=True)
class Station:
    role: Role
    folder: Folder
    roster: Roster
    uplink: Uplink
    library: Library
    sketches: Sketches
    changed: Callable[[], None]
