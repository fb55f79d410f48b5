"""Writes synthetic logs of six pumps to data/, and of a seventh to new.csv.

No pump of the six has had both faults, so none could learn the whole task alone.
"""

import argparse
import csv
from pathlib import Path

import numpy as np

ROWS = 1200  # of readings from each pump
HOURS = 1000  # of demand on each pump
BURST = 32  # samples of vibration that the sensor takes at a time
BURSTS = 240  # from each pump

random = np.random.default_rng(0)


def readings(states):
    """Pressure and current follow the flow. Wear heats a pump, and a blockage raises pressure."""
    yield "time", "flow", "pressure", "current", "temperature", "state"
    for minute, state in enumerate(random.choice(states, ROWS)):
        flow = random.uniform(20, 60)
        pressure = 6 - 0.05 * flow + 1.2 * (state == "blocked") + random.normal(0, 0.05)
        current = 4 + 0.1 * flow + 1.5 * (state == "worn") + random.normal(0, 0.1)
        temperature = 30 + 3 * current + 8 * (state == "worn") + random.normal(0, 0.5)
        time = np.datetime64("2026-01-01T00:00") + minute
        yield time, *np.round([flow, pressure, current, temperature], 2), state


def vibration(states):
    """The shaft's own rhythm. Wear adds a whine to it, and a blockage adds knocks."""
    yield "radial", "axial", "state"
    for state in random.choice(states, BURSTS):
        angle = random.uniform(0.3, 0.5) * np.arange(BURST) + random.uniform(0, 2 * np.pi)
        signal = np.stack([np.sin(angle), np.cos(angle)]) + random.normal(0, 0.1, (2, BURST))
        if state == "worn":
            signal[0] += 0.6 * np.sin(6 * angle)
        if state == "blocked":
            signal[1, random.integers(8) :: 8] += 1.5
        yield from ((*sample, state) for sample in signal.T.round(3))


def healthy(states):
    """Readings with no label, from pumps that have never failed."""
    return (row[:-1] for row in readings(["ok"]))


def demand(states):
    """Hourly flow, which follows the day and the week. The logger misses readings, and pauses."""
    yield "time", "flow", "pressure"
    level, peak, drift = random.uniform(30, 50), random.uniform(0, 24), 0.0
    for hour in [*range(HOURS // 2), *range(HOURS // 2 + 100, HOURS)]:
        drift = 0.98 * drift + random.normal(0, 0.2)
        day = 2 * np.pi * (hour - peak) / 24
        flow = level + 8 * np.cos(day) + 3 * np.cos(2 * day) + 2 * np.sin(2 * np.pi * hour / 168)
        flow += drift + random.normal(0, 0.5)
        cells = np.round([flow, 6 - 0.05 * flow + random.normal(0, 0.05)], 2)
        time = np.datetime64("2026-01-01T00:00") + 60 * hour
        yield time, *("" if random.random() < 0.005 else cell for cell in cells)


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)


kinds = {kind.__name__: kind for kind in (readings, vibration, healthy, demand)}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("kind", choices=kinds)
log = kinds[parser.parse_args().kind]
for number in range(1, 7):
    write(Path(f"data/pump-{number}.csv"), log(["ok", "worn" if number % 2 else "blocked"]))
write(Path("new.csv"), (readings if log is healthy else log)(["ok", "worn", "blocked"]))
print("Wrote synthetic data: data/pump-1.csv to data/pump-6.csv, and new.csv.")
