"""Tells a stale server from a fleet that was restored from a backup.

Both say something older than what the device has seen. A stale server is put right within seconds,
and a restored fleet goes on saying it.
"""

from fedbus_core.machine.role import Role


class RollbackDetector:
    """Notes for how long the same older value has kept coming."""

    def __init__(self, role: Role, seconds: float) -> None:
        self._role, self._seconds = role, seconds
        self._older: object = None
        self._since, self._times = 0.0, 0

    def persists(self, older: object, own: object) -> bool:
        """Call it each time. True once the value has come three times, over the set seconds.

        `own` is the device's value. One that equals it is only late, however often it comes.
        """
        if older != self._older or older == own:
            self._older, self._since, self._times = older, self._role.now, 0
        self._times += 1
        return self._times > 2 and self._role.now - self._since >= self._seconds

    def reset(self) -> None:
        self._older = None
