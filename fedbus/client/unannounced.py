"""The base of the roles that a command plays for a while, and that no fleet keeps track of."""

from fedbus_core.machine.machine import Publish
from fedbus_core.machine.role import Role


class UnannouncedRole(Role):
    """Publishes no status, so it has no last will and says no goodbye."""

    def on_start(self) -> None:
        pass

    def will(self) -> Publish | None:
        return None

    def on_stop(self) -> None:
        self.stopped = True
