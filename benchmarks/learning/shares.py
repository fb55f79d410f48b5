"""The share of the model that slow devices hold under default settings, and what stalls cost.

The real servers, coordinator and agents run on the simulator's clock, since these rounds take
minutes. Each device moves a weight of its own, so the model shows who counted.
"""

from pathlib import Path
from random import Random

import numpy as np

from benchmarks.learning import table
from tests.simulation.test_fair_shares import fleet_of, shares
from tests.simulation.world import quiet

ROUNDS = 30
SECONDS = 3.0  # that a fast device trains for, give or take a fifth
SLOWER = 3, 10, 20  # each is a tenth of the fleet


def slow_groups(devices: int) -> list[str]:
    slowness = np.repeat([1, *SLOWER], [devices * 7 // 10] + [devices // 10] * 3)
    fleet, random = fleet_of(slowness, servers=2), Random(0)
    fleet.seconds = lambda device, round: (
        SECONDS * slowness[int(device[1:])] * random.uniform(0.8, 1.2)
    )
    parts = shares(fleet, ROUNDS)
    return [f"{parts[slowness == times].mean():.0%}" for times in (1, *SLOWER)]


def round_seconds(devices: int, stalling: float, how: str) -> str:
    """From round 2, this share of the devices is stalled, each for ten times its usual time."""
    fleet, random = fleet_of([SECONDS] * devices, servers=2), Random(0)

    ends = []  # when each stall is over

    def seconds(device, round):
        now = fleet.world.now
        ends[:] = [end for end in ends if end > now]
        if round == 1 or len(ends) >= stalling * devices or random.random() >= stalling:
            return SECONDS * random.uniform(0.8, 1.2)
        ends.append(now + 10 * SECONDS)
        if how == "freeze":
            fleet.world.after(1, fleet[device].freeze)
            fleet.world.after(10 * SECONDS, fleet[device].thaw)
        return SECONDS * (10 if how == "trainer" else 1)

    fleet.seconds = seconds
    shares(fleet, ROUNDS)
    times = [line["seconds"] for line in fleet.history()]
    return f"{np.median(times):.0f}, {max(times):.0f}"


def main(scratch: Path) -> None:
    quiet()
    table.header("Devices", "Fast", *(f"{times} times slower" for times in SLOWER))
    for devices in 10, 1000:
        table.row(f"{devices:,}", *slow_groups(devices))
    table.header("Devices", "No stalls", "Trainers stall", "Devices freeze")
    for devices in 10, 100:
        cases = (0, ""), (0.2, "trainer"), (0.2, "freeze")
        table.row(f"{devices:,}", *(round_seconds(devices, *case) for case in cases))
