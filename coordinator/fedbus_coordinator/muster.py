"""Whether enough devices are there to open a round."""

from collections.abc import Collection

from fedbus_coordinator import thresholds
from fedbus_core.messages.control import Report
from fedbus_core.record import JobState
from fedbus_core.role import Role

SETTLE_SECONDS = 2.0  # round 1 opens when the number of devices has stood for this long
ROLLCALL_SECONDS = 3.0  # for a server that has just connected to learn of the devices
RETURN_SECONDS = 20.0  # for devices to come back after an outage
LONGEST_BACK_OFF = 10.0


def devices_by_site(servers: Collection[Report]) -> dict[str, int]:
    """Every server hears all devices on its broker."""
    sites: dict[str, int] = {}
    for server in servers:
        sites[server.view.site] = max(sites.get(server.view.site, 0), server.view.devices)
    return sites


class Muster:
    def __init__(self, role: Role) -> None:
        self.connected = 0
        self._role = role
        self._changed = role.now

    def count(self, servers: Collection[Report]) -> None:
        connected = sum(devices_by_site(servers).values())
        if connected != self.connected:
            self.connected, self._changed = connected, self._role.now

    def obstacle(self, job: JobState, servers: Collection[Report], ended: float) -> str | None:
        """What the next round waits for, if anything. `ended` is when the last one did."""
        settings, previous, connected = job.settings, job.measures, self.connected
        if job.phase == "running":
            wanted = thresholds.updates_wanted(settings, previous, connected)
            needed = thresholds.min_updates(settings, previous, wanted)
            if previous is None:
                needed = max(needed, job.fleet_size or settings.min_devices)
            if connected < needed:
                return (
                    f"devices: {connected} online, {needed} needed. Start more agents, or submit "
                    "the job with a lower round.min_devices or round.min_updates"
                )
        sites = devices_by_site(servers)
        if any(s.view.devices < sites[s.view.site] and s.age < ROLLCALL_SECONDS for s in servers):
            return "a new server to hear from the devices"
        if previous is None:
            if job.fleet_size or self._role.due(self._changed + SETTLE_SECONDS):
                return None
            return f"the number of devices to settle: {connected} online"
        if connected < previous.connected and max(s.age for s in servers) < RETURN_SECONDS:
            return f"devices to come back: {connected} of {previous.connected} online"
        back_off = min(0.1 * 2 ** min(previous.skips, 10), LONGEST_BACK_OFF)
        if previous.skips and not self._role.due(ended + back_off):
            return "a moment, after a skipped round"
        return None
