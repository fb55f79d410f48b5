import math

import pytest

from fedbus_core.machine.role import Role
from fedbus_core.protocol.device import Status
from fedbus_core.protocol.topics import Peer, Topics
from fedbus_fl_server.devices.roster import Roster


class Silent(Role):
    def on_start(self):
        pass


@pytest.mark.parametrize(
    ("limit", "arrivals", "calls"), [(100, 100, 1), (100, 5, 0), (math.inf, 100, 0)]
)
def test_the_roll_is_called_when_a_broker_may_have_dropped_hellos(limit, arrivals, calls):
    role = Silent(Peer("server", "s"), Topics())
    role.most_messages, roster = limit, Roster(role)

    def count_calls(seconds):
        role.effects.clear()
        for _ in range(seconds):
            role.now += 1
            roster.tick()
        return len(role.effects)

    roster.on_connect()
    assert count_calls(10) == 2  # a subscription that begins late may lose the first
    for number in range(arrivals):
        roster.on_hello(f"d{number}", Status(online=True, session="a"))
    assert count_calls(20) == calls
